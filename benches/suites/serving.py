"""`tensorferry serve` beside the real Triton and mosec, with one worker each. The load is wrk's."""

import http.client
import http.server
import json
import os
import shutil
import signal
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import Row, faster, within

BENCHES = Path(__file__).parents[1]
sys.path.append(str(BENCHES.parent / "testing"))

import real_triton  # noqa: E402

OURS, TRITON, MOSEC = "tensorferry", "Triton 2.51", "mosec"
ROUNDS = 3
SECONDS = 2
JSON_LENGTH = "Inference-Header-Content-Length"

VALUES = [1.0, 2.0, 3.0, 4.0]
TINY = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [4], "data": VALUES}]})

WRK_SCRIPT = """
wrk.method = "POST"
function init(args)
  wrk.body = io.open(args[1], "rb"):read("*a")
end
%s
function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(failed, summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e6)
end
"""


# Without this function, wrk sends one request that it has prepared, which is faster.
IN_TURN = """
local bodies, sent = {}, 0
function init(args)
  for line in io.lines(args[1]) do table.insert(bodies, line) end
end
function request()
  sent = sent + 1
  return wrk.format(nil, nil, nil, bodies[sent % #bodies + 1])
end
"""


@dataclass
class Running:
    pid: int
    http_port: int
    grpc_port: int
    path: str
    cold_start: float = 0
    metrics_port: int = 0

    def post(self, body: bytes, headers: dict[str, str]) -> bytes:
        connection = http.client.HTTPConnection("127.0.0.1", self.http_port, timeout=30)
        try:
            connection.request("POST", self.path, body, headers)
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(response.read())
            return response.read()
        finally:
            connection.close()

    def family(self) -> list[Path]:
        """The /proc folders of the server and all its descendants."""
        found = [Path(f"/proc/{self.pid}")]
        for process in found:
            for children in process.glob("task/*/children"):
                # A thread may end meanwhile.
                with suppress(FileNotFoundError, ProcessLookupError):
                    found += [Path(f"/proc/{pid}") for pid in children.read_text().split()]
        return found

    def memory(self) -> float:
        rollups = [(process / "smaps_rollup").read_text().split() for process in self.family()]
        return sum(int(words[words.index("Pss:") + 1]) for words in rollups) / 1024

    def cpu_seconds(self) -> float:
        """To the nanosecond, and with the threads that have ended."""
        # The clock that clock_getcpuclockid(3) gives for a pid, which Python does not wrap.
        return sum(time.clock_gettime(~int(it.name) << 3 | 2) for it in self.family())


@contextmanager
def running(name: str, *models: str, flags: Sequence[str] = ()) -> Iterator[Running]:
    """A server that has given one right answer."""
    ports = real_triton.free_ports(3)
    flags = [
        "--model-control-mode=explicit",
        *(f"--load-model={it}" for it in ("identity", *models)),
        *flags,
    ]
    options: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    commands = {
        OURS: ["-m", "tensorferry", "serve", f"--model-repository={BENCHES / 'models'}", *flags],
        MOSEC: [str(BENCHES / "mosec_identity.py"), "--address=127.0.0.1", f"--port={ports[0]}"],
    }
    commands[OURS] += real_triton.loopback_flags(ports)
    commands[MOSEC] += ["--log-level=error"]
    started = time.perf_counter()
    if name == TRITON:
        process = real_triton.start(BENCHES / "models", ports, *flags, **options)
    else:
        process = subprocess.Popen([sys.executable, *commands[name]], **options)
    path = "/inference" if name == MOSEC else "/v2/models/identity/infer"
    server = Running(process.pid, ports[0], ports[1], path, metrics_port=ports[2])
    try:
        answer = None
        while answer is None:
            if process.poll() is not None or time.perf_counter() - started > 60:
                raise RuntimeError(f"{name} did not start")
            with suppress(ConnectionError):
                answer = json.loads(server.post(TINY.encode(), {}))
            server.cold_start = time.perf_counter() - started
            time.sleep(0.002)
        assert answer["inputs" if name == MOSEC else "outputs"][0]["data"] == VALUES
        yield server
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait()


def load(
    server: Running,
    connections: int,
    body: bytes | list[bytes],
    timed_seconds: int = SECONDS,
    **headers: str,
) -> tuple[float, float]:
    """Requests a second and the median latency, after a warm-up. Several bodies, each of one line,
    are sent in turn."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.lua").write_text(WRK_SCRIPT % (IN_TURN * isinstance(body, list)))
        Path(folder, "body").write_bytes(b"\n".join(body) if isinstance(body, list) else body)
        command = ["wrk", "-t1", f"-c{connections}", "-sscript.lua"]
        command += [f"-H{name}: {value}" for name, value in headers.items()]
        for seconds in (1, timed_seconds):
            rest = [f"-d{seconds}", f"http://127.0.0.1:{server.http_port}{server.path}", "body"]
            output = subprocess.check_output(command + rest, cwd=folder, text=True)
    failed, rate, latency = map(float, output.splitlines()[-1].split())
    assert failed == 0, output
    return rate, latency


def over_http(name: str) -> dict[str, float]:
    with running(name) as server:
        time.sleep(0.5)
        figures = {"cold start": server.cold_start, "memory": server.memory()}
        figures["latency"] = load(server, 1, TINY.encode())[1]
        figures["rate"] = load(server, 16, TINY.encode())[0]
        if name != MOSEC:
            data = os.urandom(4 << 20)
            tensor = {"name": "x", "datatype": "FP32", "shape": [len(data) // 4]}
            inputs = [tensor | {"parameters": {"binary_data_size": len(data)}}]
            head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
            body, headers = head.encode() + data, {JSON_LENGTH: str(len(head))}
            assert server.post(body, headers).endswith(data)
            figures["large"] = load(server, 1, body, **headers)[1]
        return figures


def over_a_stream(name: str) -> dict[str, float]:
    # Imported late: this process must not share NumPy's pages while memory is measured.
    import grpc
    from tritonclient.grpc import service_pb2, service_pb2_grpc

    def cpu_a_response(server: Running, count: int, pause: float) -> float:
        request = service_pb2.ModelInferRequest(model_name="counter")
        request.inputs.add(name="count", datatype="INT32", shape=[1])
        request.inputs.add(name="pause", datatype="FP32", shape=[1])
        request.raw_input_contents.extend([struct.pack("<i", count), struct.pack("<f", pause)])
        with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            before = server.cpu_seconds()
            responses = stub.ModelStreamInfer(iter([request]))
            numbers = [it.infer_response.raw_output_contents[0] for it in responses]
            used = server.cpu_seconds() - before
        assert numbers == [struct.pack("<i", number) for number in range(count)]
        return used / count

    with running(name, "counter") as server:
        cpu_a_response(server, 1000, 0)
        return {
            "burst": cpu_a_response(server, 10000, 0),
            "paced": cpu_a_response(server, 500, 1e-3),
        }


class Collector(http.server.BaseHTTPRequestHandler):
    received = 0

    def do_POST(self) -> None:
        Collector.received += len(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response_only(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


def observed_row() -> Row:
    """The difference is small beside this machine's drift, so the two take many short turns."""
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        url = f"opentelemetry,url=127.0.0.1:{collector.server_port}/v1/traces"
        flags = ["mode=opentelemetry", "level=TIMESTAMPS", "rate=100", url]
        flags = [
            "--metrics-config=histogram_latencies=true",
            *(f"--trace-config={it}" for it in flags),
        ]
        with running(OURS, flags=flags) as observed, running(OURS) as plain:
            turns = [
                [load(it, 16, TINY.encode(), 1)[0] for it in (observed, plain)] for _ in range(7)
            ]
        collector.shutdown()
    assert Collector.received
    observed, plain = sorted(turns, key=lambda rates: rates[0] / rates[1])[len(turns) // 2]
    return Row(
        "tiny JSON with histograms, and 1% traced", observed, plain, "neither", within(1.05), "/s"
    )


def medians(measure: Callable[[str], dict[str, float]], *names: str) -> dict[str, dict[str, float]]:
    """The servers take turns, so that drift hits all alike."""
    rounds = [{name: measure(name) for name in names} for _ in range(ROUNDS)]
    return {
        name: {key: statistics.median(it[name][key] for it in rounds) for key in rounds[0][name]}
        for name in names
    }


def rows() -> Iterator[Row]:
    if shutil.which("wrk") is None:
        sys.exit("the serving suite needs wrk: apt-get install wrk")
    real_triton.install()
    figures = medians(over_http, OURS, TRITON, MOSEC)

    def row(case: str, key: str, peer: str, *rest: Any) -> Row:
        return Row(case, figures[OURS][key], figures[peer][key], peer, *rest)

    yield row("tiny JSON, concurrency 16", "rate", TRITON, faster(4), "/s")
    yield row("tiny JSON, concurrency 16", "rate", MOSEC, faster(1), "/s")
    yield row("tiny JSON, concurrency 1, median", "latency", TRITON, faster(2))
    yield row("tiny JSON, concurrency 1, median", "latency", MOSEC)
    yield row("4 MiB binary over HTTP, median", "large", TRITON, faster(2.5))
    yield row("cold start to the first answer", "cold start", TRITON, within(1))
    yield row("idle memory (PSS), all processes", "memory", TRITON, within(1), "MiB")
    yield observed_row()
    figures = medians(over_a_stream, OURS, TRITON)
    yield row("gRPC stream, server + worker CPU a response", "burst", TRITON, faster(5))
    yield row("the same, with 1 ms between responses", "paced", TRITON)
