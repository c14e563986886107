"""Requests as real clients send them, beside the real Triton. The load is h2load's and wrk's."""

import json
import os
import random
import re
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import Row, faster
from suites.serving import OURS, TRITON, Running, load, medians, real_triton, running

METHOD = "inference.GRPCInferenceService/ModelInfer"

# So that Triton need not grow its pools while it is timed.
FLAGS = {OURS: [], TRITON: [f"--backend-config=python,shm-default-byte-size={32 << 20}"]}


def over_grpc(server: Running, size: int, count: int) -> float:
    """The median time of a call, one at a time, from a client that only moves bytes."""
    from tritonclient.grpc import service_pb2

    message = service_pb2.ModelInferRequest(model_name="identity")
    message.inputs.add(name="x", datatype="FP32", shape=[size // 4])
    message.raw_input_contents.append(os.urandom(size))
    encoded = message.SerializeToString()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "body").write_bytes(struct.pack(">BI", 0, len(encoded)) + encoded)
        # The size of frame is that of gRPC's C and Python clients.
        command = ["h2load", f"-n{count}", "-dbody", "--log-file=log", "--max-frame-size=4M"]
        command += ["-Hcontent-type: application/grpc", "-Hte: trailers"]
        command.append(f"http://127.0.0.1:{server.grpc_port}/{METHOD}")
        output = subprocess.check_output(command, cwd=folder, text=True)
        times = [int(line.split()[2]) for line in Path(folder, "log").read_text().splitlines()]
    # h2load does not read gRPC's status, but an error has no data.
    (received,) = re.findall(r"\((\d+)\) data", output)
    assert int(received) > count * size, output
    return statistics.median(times[count // 4 :]) / 1e6


def measure(name: str) -> dict[str, float]:
    numbers = random.Random(0)
    floats = [struct.unpack("f", struct.pack("f", numbers.gauss(0, 0.1)))[0] for _ in range(768)]
    tensor = {"name": "x", "datatype": "FP32", "shape": [768], "data": floats}
    body = json.dumps({"inputs": [tensor]}).encode()
    with running(name, flags=FLAGS[name]) as server:
        assert json.loads(server.post(body, {}))["outputs"][0]["data"] == floats
        return {
            "image": over_grpc(server, 3 * 224 * 224 * 4, 600),
            "large": over_grpc(server, 4 << 20, 150),
            "floats": load(server, 16, body)[0],
        }


def rows() -> Iterator[Row]:
    if not (shutil.which("wrk") and shutil.which("h2load")):
        sys.exit("the payloads suite needs wrk and h2load: apt-get install wrk nghttp2-client")
    real_triton.install()
    ours, triton = medians(measure, OURS, TRITON).values()
    for case, key, times, unit in [
        ("gRPC, one 600 KB image at a time, median", "image", 2.5, "s"),
        ("gRPC, 4 MiB, median", "large", 2.5, "s"),
        ("JSON with 768 real floats, concurrency 16", "floats", 3.5, "/s"),
    ]:
        yield Row(case, ours[key], triton[key], TRITON, faster(times), unit)
