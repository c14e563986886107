"""Model repositories made on the spot, and real servers on them."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

from support import TIMEOUT, eventually

JSON_LENGTH = "Inference-Header-Content-Length"

PRELUDE = """\
import asyncio, json, os, pathlib, sys, threading, time
import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def text(value):
    return pb.InferenceResponse([pb.Tensor("text", np.array([str(value)], dtype=object))])

def blob(array):
    return pb.InferenceResponse([pb.Tensor("blob", array)])

def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.005)

class TritonPythonModel:
"""

# A model that runs the code in each request, so that a test can show what its model does.
SCRIPTED_CONFIG = """
backend: "python"
input [
  { name: "code", data_type: TYPE_STRING, dims: [1] },
  { name: "data", data_type: TYPE_UINT8, dims: [-1], optional: true }
]
output [
  { name: "text", data_type: TYPE_STRING, dims: [1] },
  { name: "blob", data_type: TYPE_UINT8, dims: [-1] }
]
"""
DECOUPLED = "model_transaction_policy { decoupled: True }\n"
SCRIPTED = """
def initialize(self, args):
    self.args = args

def compile(self, request):
    code = pb.get_input_tensor_by_name(request, "code").as_numpy()[0].decode()
    head = "async def" if "await " in code else "def"
    exec(f"{head} run(self, request):\\n  " + code.replace("\\n", "\\n  "), globals(), found := {})
    return found["run"]

def execute(self, requests):
    return self.compile(requests[0])(self, requests[0])
"""
SCRIPTED_ASYNC = SCRIPTED.replace("def execute", "async def execute").replace(
    "return self.compile", "return await self.compile"
)

# Code for a scripted model. What either takes is in `self.kept`.
KEEP_INPUTS = "self.kept = [*getattr(self, 'kept', []), request.inputs()]\nreturn [text('')]"
FILL_ARENA = """
import tensorferry as ferry
ferry.default_arena()._set_tenant(None)  # like a program that embeds the server, which has no share
self.kept = []
for shift in range(28, 0, -1):
    try:
        while True:
            self.kept.append(ferry.empty(1 << shift, "uint8"))
    except ferry.ArenaFullError:
        pass
return [text('')]
"""

DATATYPES = (
    "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 BYTES BF16".split()
)

# Gives each input back, as `out_NAME`.
ECHO = """
def execute(self, requests):
    def echo(tensor):
        if tensor.name().startswith("BF16"):
            return pb.Tensor.from_dlpack("out_" + tensor.name(), tensor.to_dlpack())
        return pb.Tensor("out_" + tensor.name(), tensor.as_numpy())
    return [pb.InferenceResponse([echo(it) for it in request.inputs()]) for request in requests]
"""


def echoed(name, datatype, dims, more=""):
    """The config of one input of the echoing model, and of its output."""
    port = f"data_type: TYPE_{datatype.replace('BYTES', 'STRING')} dims: {dims}"
    return f'input {{ name: "{name}" {port} {more} }} output {{ name: "out_{name}" {port} }}\n'


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


def add_model(repository, name, config=SCRIPTED_CONFIG, code=SCRIPTED, versions=(1,)):
    folder = Path(repository, name)
    for version in versions:
        (folder / str(version)).mkdir(parents=True)
        source = PRELUDE + textwrap.indent(textwrap.dedent(code), "    ")
        (folder / str(version) / "model.py").write_text(source)
    if config is not None:
        (folder / "config.pbtxt").write_bytes(config.encode())
    return folder


def add_common_models(repository):
    add_model(repository, "script")
    add_model(repository, "stream", SCRIPTED_CONFIG + DECOUPLED)
    add_model(repository, "async_stream", SCRIPTED_CONFIG + DECOUPLED, SCRIPTED_ASYNC)
    every_type = "".join(echoed(it, it, [-1, -1], "optional: true") for it in DATATYPES)
    add_model(repository, "echo", 'backend: "python"\n' + every_type, ECHO)
    pair = echoed("a", "INT32", [2]) + echoed("b", "INT32", [-1])
    add_model(repository, "pair", 'backend: "python" max_batch_size: 4\n' + pair, ECHO)


def tensor(name, datatype, shape, data):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


def script(code, **more):
    return {"inputs": [tensor("code", "BYTES", [1], [textwrap.dedent(code)])], **more}


def binary(name, datatype, shape, data, size=None, **more):
    """The body and the headers of a request with one binary input."""
    parameters = {"binary_data_size": len(data) if size is None else size}
    described = {"name": name, "datatype": datatype, "shape": shape, "parameters": parameters}
    head = json.dumps({**more, "inputs": [described, *more.get("inputs", [])]}).encode()
    return head + data, {JSON_LENGTH: str(len(head))}


class Endpoint:
    """The ports of a server, ours or Triton."""

    def __init__(self, http, grpc, metrics):
        self.http, self.grpc, self.metrics = http, grpc, metrics

    def send(self, path, body=None, headers=None, address=None):
        """The connection, with the response not yet read."""
        connection = http.client.HTTPConnection(address or self.http, timeout=TIMEOUT)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        return connection

    def connect(self, address=None):
        """A bare socket, to the HTTP port unless another is given."""
        host, port = (address or self.http).rsplit(":", 1)
        return socket.create_connection((host, int(port)), TIMEOUT)

    def fetch(self, *request, **options):
        """The response, with its body read into `data`."""
        with contextlib.closing(self.send(*request, **options)) as connection:
            response = connection.getresponse()
            response.data = response.read()
            return response

    def ask(self, path, *request):
        """The status, and the JSON if there is any."""
        response = self.fetch(path if path.startswith("/") else f"/v2/models/{path}", *request)
        return response.status, json.loads(response.data or "null")

    def output(self, code, model="script", *inputs, **more):
        """The elements of the first output that a scripted model answers with."""
        request = script(code, **more)
        request["inputs"] += inputs
        status, answer = self.ask(f"{model}/infer", request)
        assert status == 200, answer
        return answer["outputs"][0]["data"]

    def run(self, code, model="script", **more):
        """The text that a scripted model answers with."""
        return self.output(code, model, **more)[0]

    def evaluate(self, expression, model="script", **more):
        return json.loads(self.run(f"return [text(json.dumps({expression}))]", model, **more))

    def open_stream(self, code, model="stream"):
        return self.send(f"/v2/models/{model}/generate_stream", {"code": textwrap.dedent(code)})

    def stream(self, code, model="stream"):
        with contextlib.closing(self.open_stream(code, model)) as connection:
            return list(events(connection.getresponse()))

    def is_ready(self, model=None):
        return self.ask(f"{model}/ready" if model else "/v2/health/ready")[0] == 200

    def count(self, metric, **labels):
        lines = self.fetch("/metrics", address=self.metrics).data.decode().splitlines()
        lines = [line for line in lines if re.match(metric + "[{ ]", line)]
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        return sum(int(line.split()[-1]) for line in lines if all(it in line for it in wanted))


def events(response):
    """The text of each server-sent event, or its error as an exception object."""
    for line in response:
        if line.strip():
            event = json.loads(line.removeprefix(b"data: "))
            yield RuntimeError(event["error"]) if "error" in event else event.get("text", event)


def control(server, action, name, **parameters):
    return server.ask(f"/v2/repository/models/{name}/{action}", {"parameters": parameters})


def until_cancelled(folder):
    """Code for a scripted model, which leaves the files `begun`, with its pid, and `cancelled`."""
    return (
        f"pathlib.Path('{folder}/begun').write_text(str(os.getpid()))\n"
        "while not request.is_cancelled(): time.sleep(0.005)\n"
        f"pathlib.Path('{folder}/cancelled').touch()\n"
    )


def serve_command(repository, *flags):
    ports = [f"--{service}-port=0" for service in ("http", "grpc", "metrics")]
    command = [sys.executable, "-m", "tensorferry", "serve", f"--model-repository={repository}"]
    return [*command, *ports, "--drain-delay-secs=0", *flags]


class Server(Endpoint):
    """`tensorferry serve`, once it serves."""

    def __init__(self, command, log, env=None):
        self._log = Path(log)
        with self._log.open("w") as output:
            environment = os.environ | (env or {})
            self.process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        try:
            eventually(lambda: "Serving metrics" in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        super().__init__(*re.findall(r"^Serving \w+ on (\S+)", self.log, re.MULTILINE))

    @property
    def log(self):
        return self._log.read_text()

    def states(self):
        """Each model's reason for being unavailable, or None."""
        return {it["name"]: it.get("reason") for it in self.ask("/v2/repository/index", b"")[1]}

    def children(self):
        return children(self.process.pid)

    def memory(self, measure="VmRSS"):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.search(rf"{measure}:\s+(\d+)", status)[1])

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(TIMEOUT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert "panicked" not in self.log


@contextlib.contextmanager
def serving(models, *flags, env=None):
    """A server for several tests, which must end well. Its log lies beside `models`."""
    with Server(serve_command(models, *flags), models.parent / "log", env) as server:
        yield server
        assert server.stop() == 0


def children(pid):
    found = []
    for listing in Path(f"/proc/{pid}").glob("task/*/children"):
        # That thread may have ended since.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            found += map(int, listing.read_text().split())
    return found
