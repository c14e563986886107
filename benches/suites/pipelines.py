"""Calls between models, and an ensemble of three workers, beside the real Triton."""

import http.client
import json
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from multiprocessing.shared_memory import SharedMemory
from typing import Any
from urllib.request import urlopen

from harness import Row, at_most, faster, median_time
from suites.serving import OURS, TRITON, medians, real_triton, running

LARGE = 16 << 20
MODELS = "caller", "identity_2", "identity_3", "chain"
FLAGS = {
    OURS: ["--allow-client-shm"],
    # So that Triton need not grow its pools while it is timed.
    TRITON: [f"--backend-config=python,shm-default-byte-size={4 * LARGE}"],
}


def post(connection: http.client.HTTPConnection, path: str, body: object) -> Any:
    connection.request("POST", f"/v2/{path}", json.dumps(body).encode())
    response = connection.getresponse()
    answer = response.read()
    assert response.status == 200, answer
    return json.loads(answer or "null")


@contextmanager
def region(connection: http.client.HTTPConnection, name: str) -> Iterator[memoryview]:
    memory = SharedMemory(create=True, size=LARGE)
    try:
        where = {"key": f"/{memory.name}", "offset": 0, "byte_size": LARGE}
        post(connection, f"systemsharedmemory/region/{name}/register", where)
        yield memory.buf
    finally:
        memory.unlink()
        memory.close()


def in_region(name: str) -> dict[str, object]:
    parameters = {"shared_memory_region": name, "shared_memory_byte_size": LARGE}
    return {"name": name, "parameters": parameters}


def measure(name: str) -> dict[str, float]:
    with (
        running(name, *MODELS, flags=FLAGS[name]) as server,
        closing(http.client.HTTPConnection("127.0.0.1", server.http_port, 60)) as connection,
        region(connection, "x") as x,
        region(connection, "y") as y,
    ):

        def call(elements: int, count: int) -> float:
            body = {"elements": elements, "count": count}
            return float(post(connection, "models/caller/generate", body)["seconds"])

        def through(model: str) -> None:
            inputs = [in_region("x") | {"datatype": "FP32", "shape": [LARGE // 4]}]
            post(
                connection, f"models/{model}/infer", {"inputs": inputs, "outputs": [in_region("y")]}
            )

        def copied_by(model: str) -> float:
            def total() -> float:
                with urlopen(f"http://127.0.0.1:{server.metrics_port}/metrics") as page:
                    (figure,) = re.findall(rb"(?m)^\w+_copied_bytes_total (\S+)", page.read())
                return float(figure)

            before = total()
            for _ in range(10):
                through(model)
            return (total() - before) / 10

        x[:] = os.urandom(LARGE)
        figures = {
            "tiny": call(4, 3000),
            "large": call(LARGE // 4, 50),
            "ensemble": median_time(lambda: through("chain"), seconds=0.75),
        }
        assert bytes(y) == bytes(x)
        if name == OURS:
            figures["copied"] = copied_by("chain") - copied_by("identity")
        return figures


def rows() -> Iterator[Row]:
    real_triton.install()
    figures = medians(measure, OURS, TRITON)
    for case, key, times in [
        ("call between models, 16 MiB", "large", 8),
        ("call between models, 16 B", "tiny", 4),
        ("three-step ensemble, 16 MiB by shared memory", "ensemble", 8),
    ]:
        yield Row(case, figures[OURS][key], figures[TRITON][key], TRITON, faster(times))
    copied = figures[OURS]["copied"]
    yield Row("bytes it copies beyond what one step does", copied, target=at_most(0), unit="B")
