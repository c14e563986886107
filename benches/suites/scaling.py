"""Many models, streams, sequences or tensors, beside the same server with few of them."""

import http.client
import json
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from harness import Row, at_most, median_time, within
from suites.serving import BENCHES, TINY, Running, medians

MODELS = 4
STREAMS = 200
RESPONSES = 50


@contextmanager
def serving(model: str, copies: int, more: str = "") -> Iterator[tuple[Running, int]]:
    """A server of copies of a model, called 0, 1 and so on, and its metrics port. `more` goes
    at the end of each config."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(copies):
            shutil.copytree(BENCHES / "models" / model, Path(folder, str(number)))
            with Path(folder, str(number), "config.pbtxt").open("a") as config:
                config.write(more)
        command = [sys.executable, "-m", "tensorferry", "serve", f"--model-repository={folder}"]
        command += ["--http-port=0", "--metrics-port=0", "--allow-grpc=false", "--log-info=false"]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                lines = (
                    line.split() for line in process.stdout or () if line.startswith("Serving")
                )
                port, metrics_port = (int(next(lines)[3].split(":")[1]) for _ in range(2))
                took = time.perf_counter() - started
                yield Running(process.pid, port, 0, "/v2/models/0/infer", took), metrics_port
            finally:
                process.terminate()


def exchange(port: int, path: str, body: str | None = None) -> float:
    """The median time of one, on a connection that stays open."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:

        def step() -> None:
            connection.request("GET" if body is None else "POST", path, body)
            response = connection.getresponse()
            assert response.status == 200 and response.read()

        return median_time(step)


def with_models(count: str) -> dict[str, float]:
    with serving("identity", int(count)) as (server, metrics_port):
        before = server.cpu_seconds()
        time.sleep(1)
        return {
            "CPU in an idle second": server.cpu_seconds() - before,
            "cold start": server.cold_start,
            "memory (PSS)": server.memory(),
            "a request, median": exchange(server.http_port, server.path, TINY),
            "the index, median": exchange(server.http_port, "/v2/repository/index", ""),
            "a scrape, median": exchange(metrics_port, "/metrics"),
        }


def with_streams(count: str) -> dict[str, float]:
    def sing(server: Running, streams: int) -> dict[str, float]:
        started, before = time.perf_counter(), server.cpu_seconds()
        clients = [
            http.client.HTTPConnection("127.0.0.1", server.http_port) for _ in range(streams)
        ]
        for client in clients:
            client.request("POST", "/v2/models/0/generate_stream", json.dumps({"streams": streams}))
        bodies = [client.getresponse().read() for client in clients]
        figures = {
            "time to end them all": time.perf_counter() - started,
            "server + worker CPU": server.cpu_seconds() - before,
            "memory (PSS)": server.memory(),
        }
        for client, body in zip(clients, bodies, strict=True):
            client.close()
            numbers = [json.loads(event)["number"] for event in body.split(b"data: ")[1:]]
            assert numbers == list(range(RESPONSES))
        return figures

    with serving("chorus", 1) as (server, _):
        sing(server, int(count))
        # As many responses in all for either count, so that neither figure is the noisier.
        runs = [sing(server, int(count)) for _ in range(10 * STREAMS // int(count))]
        return {key: statistics.mean(run[key] for run in runs) for key in runs[0]}


def idle_wakeups() -> float:
    """For each worker: its own threads', and those of the server's threads that wait for it."""

    def count(server: Running) -> int:
        threads = [it for process in server.family() for it in process.glob("task/*/status")]
        return sum(
            int(re.findall(r"\bvoluntary_ctxt\w+:\s+(\d+)", it.read_text())[0]) for it in threads
        )

    def rate(models: int) -> float:
        with serving("identity", models) as (server, _):
            time.sleep(1)
            before = count(server)
            time.sleep(4)
            return (count(server) - before) / 4

    return (rate(1 + MODELS) - rate(1)) / MODELS


def with_sequences(count: str) -> dict[str, float]:
    more = f"""sequence_batching {{ max_sequence_idle_microseconds: 600000000
        oldest {{ max_candidate_sequences: {count} }} }}"""

    def step(number: int, **flags: bool) -> bytes:
        return json.dumps(
            json.loads(TINY) | {"parameters": {"sequence_id": number, **flags}}
        ).encode()

    # Not wrk, which leaves with requests in flight: that cancels their sequences.
    with (
        serving("identity", 1, more) as (server, _),
        closing(http.client.HTTPConnection("127.0.0.1", server.http_port)) as connection,
    ):

        def send(requests: int, **flags: bool) -> None:
            for number in range(requests):
                connection.request("POST", server.path, step(1 + number % int(count), **flags))
                assert b"outputs" in connection.getresponse().read()

        send(int(count), sequence_start=True)
        before = server.cpu_seconds()
        send(10_000)
        return {"CPU": (server.cpu_seconds() - before) / 10_000}


def with_tensors(count: str) -> dict[str, float]:
    numbers = range(int(count))
    inputs = [{"name": f"x{it}", "datatype": "FP32", "shape": [1], "data": [it]} for it in numbers]
    body = json.dumps({"inputs": inputs, "outputs": [{"name": f"y{it}"} for it in numbers]})
    more = f'parameters {{ key: "count" value {{ string_value: "{count}" }} }}'
    with serving("wide", 1, more) as (server, _):
        outputs = json.loads(server.post(body.encode(), {}))["outputs"]
        assert {it["name"]: it["data"] for it in outputs} == {f"y{it}": [it] for it in numbers}
        return {"time": exchange(server.http_port, server.path, body)}


def tenfold(what: str, few: int, measure: Callable[[str], dict[str, float]]) -> Iterator[Row]:
    small, large = medians(measure, str(few), str(10 * few)).values()
    for key in small:
        unit = "MiB" if "PSS" in key else "s"
        case = f"{10 * few:,} {what}: {key}"
        yield Row(case, large[key], small[key], f"{few} {what}", within(10), unit)


def rows() -> Iterator[Row]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    yield from tenfold("models", MODELS, with_models)
    yield from tenfold("streams", STREAMS, with_streams)
    yield Row("wake-ups of an idle worker, each second", idle_wakeups(), target=at_most(3), unit="")
    few, many = (it["CPU"] for it in medians(with_sequences, "100", "10000").values())
    yield Row("10,000 open sequences: a request's CPU", many, few, "100 sequences", within(1.3))
    few, many = (it["time"] for it in medians(with_tensors, "400", "4000").values())
    yield Row("4,000 inputs and outputs: a request, median", many, few, "400 of each", within(12))
