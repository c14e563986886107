"""Requests as real clients send them, beside the real Triton."""

import json
import os
import random
import shutil
import socket
import struct
import sys
from collections.abc import Iterator

from grpc_client import Client
from harness import Row, faster, median_time, partner
from suites.serving import OURS, TRITON, Running, load, medians, real_triton, running

METHOD = "/inference.GRPCInferenceService/ModelInfer"
IMAGE = 3 * 224 * 224 * 4

# So that Triton need not grow its pools while it is timed.
FLAGS = {OURS: [], TRITON: [f"--backend-config=python,shm-default-byte-size={32 << 20}"]}


def over_grpc(server: Running, size: int) -> float:
    """The median time of a call, one at a time."""
    from tritonclient.grpc import service_pb2

    message = service_pb2.ModelInferRequest(model_name="identity")
    message.inputs.add(name="x", datatype="FP32", shape=[size // 4])
    message.raw_input_contents.append(os.urandom(size))
    encoded = message.SerializeToString()
    body = memoryview(struct.pack(">BI", 0, len(encoded)) + encoded)
    client = Client(server.grpc_port, METHOD, 2 * size)

    def step() -> None:
        assert len(client.call(body)) > size

    with client.socket:
        taken = median_time(step, seconds=0.75)
        answer = service_pb2.ModelInferResponse.FromString(client.call(body)[5:].tobytes())
    assert answer.raw_output_contents == message.raw_input_contents
    return taken


def bare_echo(size: int) -> float:
    """The same bytes there and back over loopback, with no protocol and no model."""
    buffer = memoryview(bytearray(size))

    def echo(listener: socket.socket) -> None:
        connection, _ = listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while connection.recv_into(buffer, size, socket.MSG_WAITALL):
            connection.sendall(buffer)

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        partner(echo, listener),
        socket.create_connection(listener.getsockname()) as client,
    ):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return median_time(
            lambda: client.sendall(buffer) or client.recv_into(buffer, size, socket.MSG_WAITALL)
        )


def measure(name: str) -> dict[str, float]:
    numbers = random.Random(0)
    floats = [struct.unpack("f", struct.pack("f", numbers.gauss(0, 0.1)))[0] for _ in range(768)]
    tensor = {"name": "x", "datatype": "FP32", "shape": [768], "data": floats}
    body = json.dumps({"inputs": [tensor]}).encode()
    with running(name, flags=FLAGS[name]) as server:
        assert json.loads(server.post(body, {}))["outputs"][0]["data"] == floats
        return {
            "image": over_grpc(server, IMAGE),
            "image echo": bare_echo(IMAGE),
            "large": over_grpc(server, 4 << 20),
            "large echo": bare_echo(4 << 20),
            "floats": load(server, 16, body)[0],
        }


def rows() -> Iterator[Row]:
    if shutil.which("wrk") is None:
        sys.exit("the payloads suite needs wrk: apt-get install wrk")
    real_triton.install()
    ours, triton = medians(measure, OURS, TRITON).values()
    for case, key, times, unit in [
        ("gRPC, one 600 KB image at a time, median", "image", 2.5, "s"),
        ("gRPC, 4 MiB, median", "large", 2.5, "s"),
        ("JSON with 768 real floats, concurrency 16", "floats", 3.5, "/s"),
    ]:
        yield Row(case, ours[key], triton[key], TRITON, faster(times), unit)
        if echo := ours.get(f"{key} echo"):
            yield Row(case, ours[key], echo, "a bare TCP echo")
