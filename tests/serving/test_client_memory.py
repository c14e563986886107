"""Tensors that come and go through a client's shared memory, and classification."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http
from support import MIB, eventually
from support.scheduling import fails, in_region, register, shared_file
from support.serving import script, tensor

REGIONS = "/v2/systemsharedmemory"


@pytest.fixture
def server(scheduled):
    yield scheduled
    assert scheduled.ask(f"{REGIONS}/unregister", b"")[0] == 200
    assert "tensorferry-test" not in Path(f"/proc/{scheduled.process.pid}/maps").read_text()


def error_of(answer):
    return answer[0], answer[1].get("error")


def echo(size, source="r", target="r", offset=0, room=None):
    data = {"name": "UINT8", "datatype": "UINT8", "shape": [size]}
    return {
        "inputs": [data | in_region(source, size, offset)],
        "outputs": [{"name": "out_UINT8", **in_region(target, size if room is None else room)}],
    }


@pytest.mark.parametrize("count", [0, 3, MIB + 1])
def test_tritonclient_sends_and_receives_through_regions(client, protocol, count):
    values = np.arange(count, dtype=np.float32)
    size, strings = values.nbytes, b"\1\0\0\0a\0\0\0\0"
    with (
        shared_file(b"skip" + strings + values.tobytes()) as source,
        shared_file(bytes(size + 8)) as target,
    ):
        client.register_system_shared_memory("in", source.key, 9 + size, offset=4)
        client.register_system_shared_memory("out é", target.key, size + 8)
        inputs = [
            protocol.InferInput("FP32", [count], "FP32"),
            protocol.InferInput("INT8", [1], "INT8"),
            protocol.InferInput("BYTES", [2], "BYTES"),
        ]
        inputs[0].set_shared_memory("in", size, offset=9)
        inputs[1].set_data_from_numpy(np.array([5], np.int8))
        inputs[2].set_shared_memory("in", 9)
        outputs = [protocol.InferRequestedOutput(f"out_{it.name()}") for it in inputs]
        outputs[0].set_shared_memory("out é", size + 4, offset=4)
        result = client.infer("scores", inputs, outputs=outputs)
        assert target.contents() == bytes(4) + values.tobytes() + bytes(4)
        assert result.as_numpy("out_INT8").tolist() == [5]
        assert result.as_numpy("out_BYTES").tolist() == [b"a", b""]


def test_regions_are_listed_until_they_are_unregistered(client, protocol):
    def listed():
        status = client.get_system_shared_memory_status()
        if protocol is tritonclient.http:
            return {it["name"]: (it["key"], it["offset"], it["byte_size"]) for it in status}
        return {it.name: (it.key, it.offset, it.byte_size) for it in status.regions.values()}

    with shared_file(bytes(8)) as file:
        client.register_system_shared_memory("a", file.key, 8)
        client.register_system_shared_memory("b", file.key, 6, offset=2)
        client.unregister_cuda_shared_memory()
        assert listed() == {"a": (file.key, 0, 8), "b": (file.key, 2, 6)}
        client.unregister_system_shared_memory("a")
        assert listed().keys() == {"b"}


def test_a_region_that_cannot_be_is_refused(server, tmp_path):
    (outside := tmp_path / "outside").write_bytes(bytes(8))
    with shared_file(bytes(8)) as file:
        assert register(server, "r", file.key, 8)[0] == 200
        for arguments, phrase in [
            (("r", file.key, 8), "already in manager"),
            (("s", file.key + "-absent", 8), "Unable to open shared memory region"),
            (("s", f"../..{outside}", 8), "a slash only at its start"),
            (("s", file.key, 9), "past the end of its file"),
            (("s", file.key, 2, 2**64 - 1), "past the end of its file"),
            (("s", file.key, -1), "byte_size"),
        ]:
            assert fails(error_of(register(server, *arguments)), 400, phrase)


@pytest.mark.parametrize(
    ("body", "status", "phrase"),
    [
        (echo(8, source="absent"), 404, "Unable to find shared memory region: 'absent'"),
        (echo(8, target="absent"), 404, "Unable to find shared memory region: 'absent'"),
        (echo(9), 400, "Invalid offset + byte size"),
        (echo(4, offset=2**64 - 2), 400, "Invalid offset"),
        (echo(8, room=7), 400, "should be at least 8 bytes"),
        ({"inputs": [echo(8)["inputs"][0] | {"shape": [7]}]}, 400, "byte size mismatch"),
        ({"inputs": [echo(8)["inputs"][0] | {"data": [0] * 8}]}, 400, "must have one of"),
    ],
)
def test_a_range_that_does_not_fit_is_refused_and_nothing_is_written(server, body, status, phrase):
    with shared_file(b"contents") as file:
        register(server, "r", file.key, 8)
        assert fails(error_of(server.ask("scores/infer", body)), status, phrase)
        assert file.contents() == b"contents"


@pytest.mark.parametrize("size", [8, MIB])
def test_neither_the_model_nor_the_client_sees_what_the_other_writes(server, tmp_path, size):
    code = f"""
        data = pb.get_input_tensor_by_name(request, "data").as_numpy()
        data[0] = 9
        pathlib.Path("{tmp_path}/begun").touch()
        wait_for("{tmp_path}/gate")
        return [text(data[:2])]
    """
    body = script(code)
    body["inputs"].append(
        {"name": "data", "datatype": "UINT8", "shape": [size]} | in_region("r", size)
    )
    with shared_file(bytes(size)) as file:
        register(server, "r", file.key, size)
        connection = server.send("/v2/models/script/infer", body)
        eventually((tmp_path / "begun").exists)
        os.pwrite(file.fileno(), b"\1", 1)
        (tmp_path / "gate").touch()
        assert b"[9 0]" in connection.getresponse().read()
        assert file.contents()[:2] == b"\0\1"
        connection.close()


@pytest.mark.parametrize("mishap", ["shrunk", "unregistered", "replaced"])
def test_a_region_that_is_lost_while_the_model_runs_fails_the_request(server, tmp_path, mishap):
    code = f"""
        pathlib.Path("{tmp_path}/begun").touch()
        wait_for("{tmp_path}/gate")
        return [blob(np.ones({MIB}, np.uint8))]
    """
    body = script(code, outputs=[{"name": "blob", **in_region("r", MIB)}])
    with shared_file(bytes(MIB)) as file:
        register(server, "r", file.key, MIB)
        connection = server.send("/v2/models/script/infer", body)
        eventually((tmp_path / "begun").exists)
        if mishap == "shrunk":
            file.truncate(MIB - 1)
        else:
            assert server.ask(f"{REGIONS}/region/r/unregister", b"")[0] == 200
        if mishap == "replaced":
            assert register(server, "r", file.key, MIB)[0] == 200
        (tmp_path / "gate").touch()
        response = connection.getresponse()
        assert response.status == 400 and b"cannot use shared memory region 'r'" in response.read()
        assert not any(file.contents())
        connection.close()


def test_a_file_that_shrinks_in_the_middle_of_copies_does_not_crash_the_server(server):
    size, done = 8 * MIB, threading.Event()

    def flicker():
        while not done.wait(0.001):
            file.truncate(0)
            file.truncate(size)

    with shared_file(bytes(size)) as file:
        (thread := threading.Thread(target=flicker)).start()
        try:
            for _ in range(30):
                server.ask(f"{REGIONS}/unregister", b"")
                register(server, "r", file.key, size)
                assert server.ask("scores/infer", echo(size))[0] in (200, 400, 404)
        finally:
            done.set()
            thread.join()
        assert register(server, "fresh", file.key, size)[0] == 200
        assert server.ask("scores/infer", echo(size, "fresh", "fresh"))[0] == 200


@pytest.mark.parametrize("model", ["batched_scores", "scoring"])
def test_the_highest_classes_come_with_their_labels(client, protocol, model):
    scores = protocol.InferInput("FP32", [2, 5], "FP32")
    scores.set_data_from_numpy(np.array([[0, 2, 2, 1, np.nan], [-1, -2, -3, 4, 5.5]], np.float32))
    outputs = [protocol.InferRequestedOutput("out_FP32", class_count=3)]
    assert client.infer(model, [scores], outputs=outputs).as_numpy("out_FP32").tolist() == [
        [b"2.000000:1:sea lion", b"2.000000:2", b"1.000000:3:dog"],
        [b"5.500000:4", b"4.000000:3:dog", b"-1.000000:0:cat"],
    ]


def test_only_numbers_can_be_classified(server):
    def classes(datatype, data):
        outputs = [{"name": f"out_{datatype}", "parameters": {"classification": 2**40}}]
        inputs = [tensor(datatype, datatype, [len(data)], data)]
        return server.ask("scores/infer", {"inputs": inputs, "outputs": outputs})

    assert classes("INT8", [-1, 3])[1]["outputs"][0]["data"] == ["3:1", "-1:0"]
    assert classes("INT8", [])[1]["outputs"][0]["shape"] == [0]
    assert fails(error_of(classes("BYTES", ["a"])), 400, "unsupported type 'BYTES'")
