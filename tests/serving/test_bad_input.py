"""What a client can get wrong: each gets a status and its cause, and harms nobody."""

import gzip
import json
import socket
import zlib

import grpc
import pytest
from support import MIB, eventually
from support.scheduling import in_region, register
from support.serving import ECHO, JSON_LENGTH, add_model, binary, echoed, script, tensor
from tritonclient.grpc.service_pb2 import ModelInferRequest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

A, B = tensor("a", "INT32", [1, 2], [1, 2]), tensor("b", "INT32", [1, 1], [3])


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([A], "missing required input(s) ['b']"),
        ([A, A], "input 'a' already exists"),
        ([A, B | {"name": "z"}], "unexpected inference input 'z' for model 'pair'"),
        ([A, B | {"datatype": "FP32"}], "data-type is 'FP32', but model 'pair' expects 'INT32'"),
        ([A, B | {"datatype": "int32"}], "invalid datatype for input b"),
        ([A | {"shape": [2, 1]}, B], "Expected [-1,2], got [2,1]"),
        ([A, B | {"shape": []}], "requires batch dimension"),
        ([A, B | {"shape": [2, 1]}], "batch size does not match"),
        ([A | {"shape": [5, 2]}, B | {"shape": [5, 1]}], "batch-size must be <= 4"),
        ([A, B | {"shape": [1, -1]}], "negative size"),
        ([A, B | {"shape": [1, 2**62]}], "overflows"),
        ([A, B | {"shape": [1, 2**64]}], "expected a 64-bit integer"),
        ([A, B | {"shape": [1, 2**40]}], "has 1 of the 1099511627776 elements"),
        ([A, B | {"data": [1, 2]}], "more than the 1 elements"),
        ([A, B | {"data": [1.5]}], "is 1.5, which is no INT32"),
        ([A, B | {"data": [2**31]}], "is 2147483648, which is no INT32"),
        ([A, B | {"data": ["1"]}], "is a string, which is no INT32"),
        ([A, B | {"data": None}], "must have one of 'data', 'binary_data_size'"),
        ([A, {"name": "b"}], "input 'b' has no 'datatype'"),
    ],
)
def test_a_wrong_input_is_refused_with_the_cause(server, inputs, cause):
    status, answer = server.ask("pair/infer", {"inputs": inputs})
    assert status == 400 and cause in answer["error"]


DEEP = b'{"inputs": [], "x": ' + b"[" * 100_000


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        (b"", {}, "expected an object at byte 0, found the end"),
        (b'{"inputs": [', {}, "found the end"),
        (b'{"inputs": []} x', {}, "expected the end"),
        (b'{"inputs": ["\xff"]}', {}, "invalid utf-8"),
        (b"{}", {}, "no 'inputs'"),
        (DEEP, {}, "nesting depth exceeds the limit of 100"),
        ({"inputs": [], "outputs": [{"name": "z"}]}, {}, "unexpected inference output 'z'"),
        ({"inputs": [], "parameters": {"p": []}}, {}, "parameter 'p' has invalid type"),
        ({"inputs": [], "parameters": {"triton_p": 1}}, {}, "reserved"),
        ({"inputs": [tensor("FP16", "FP16", [1, 1], [1])]}, {}, "FP16 data via JSON"),
        ({"inputs": [tensor("FP32", "FP32", [1, 1], [1e300])]}, {}, "which is no FP32"),
        ({"inputs": [tensor("INT8", "INT8", [0, 2**62, 4], [])]}, {}, "overflows"),
        (*binary("FP32", "FP32", [1, 1], b"ab"), "Expected 4, got 2"),
        (*binary("FP32", "FP32", [1, 1], b"ab", 4), "expecting 2 additional bytes"),
        (*binary("FP32", "FP32", [1, 1], b"abcdef", 4), "unexpected additional input data"),
        (*binary("FP32", "FP32", [1, 1], b"", -4), "not negative"),
        (*binary("UINT8", "UINT8", [1, 2**40], b"", 2**40), "expecting 1099511627776 additional"),
        (*binary("BYTES", "BYTES", [1, 1], b"\xff\xff\xff\xffab"), "string of length 4294967295"),
        (*binary("BYTES", "BYTES", [1, 1], bytes(6)), "incomplete string length"),
        (*binary("BYTES", "BYTES", [1, 1], bytes(40_000)), "expected 1 string elements"),
        (*binary("BYTES", "BYTES", [2**20, 2**20], bytes(8)), "Expected at least"),
        (*binary("BYTES", "BYTES", [1, 1], b"\1\0\0\0\xff"), "not UTF-8"),
        (b"{}", {JSON_LENGTH: "3"}, "more than the whole body"),
        (b"{}", {JSON_LENGTH: "-1"}, "not a size"),
        (b"{}", {JSON_LENGTH: "0"}, "exactly 1 input"),
        (b"{}", {"Content-Encoding": "br"}, "'br' is not supported"),
        (gzip.compress(b'{"inputs": []}')[:-5], {"Content-Encoding": "gzip"}, "not valid gzip"),
        (b"{}", {"Content-Encoding": "deflate"}, "not valid deflate"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_malformed_body_is_refused_with_the_cause(server, body, headers, cause):
    status, answer = server.ask("echo/infer", body, headers)
    assert status == 400 and cause in answer["error"]


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/v2/models/absent/infer", 404),
        ("/v2/models/..%2Fmodels%2Fecho/infer", 404),
        ("/v2/models/../infer", 404),
        ("/v2/models/echo/versions/2/infer", 404),
        ("/v2/models/echo/versions/x/infer", 404),
        ("/v2/models/echo/config", 405),
        ("/elsewhere", 404),
    ],
)
def test_a_wrong_path_is_answered_even_while_a_large_body_is_still_coming(server, path, status):
    assert server.ask(path, bytes(8 * MIB))[0] == status


def test_shared_memory_is_refused_unless_it_is_allowed(server):
    outputs = [{"name": "out_a", **in_region("r", 8)}]
    for answer in (
        server.ask("pair/infer", {"inputs": [A, B], "outputs": outputs}),
        register(server, "r", "/absent", 8),
    ):
        assert answer[0] == 501 and "--allow-client-shm" in answer[1]["error"]


def test_a_body_that_ends_early_is_refused(server):
    body, headers = binary("UINT8", "UINT8", [1, MIB], bytes(MIB))
    connection = server.send(
        "/v2/models/echo/infer", body[:-9], headers | {"Content-Length": len(body)}
    )
    connection.sock.shutdown(socket.SHUT_WR)
    response = connection.getresponse()
    assert response.status == 400 and b"truncated" in response.read()


def grpc_request(datatype, shape, *raw, **contents):
    request = ModelInferRequest(model_name="echo", raw_input_contents=raw)
    request.inputs.add(name=datatype, datatype=datatype, shape=shape, contents=contents)
    return request


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (grpc_request("FP32", [1, 1], b"ab"), "Expected 4, got 2"),
        (grpc_request("FP32", [1, 1]), "Expected 4, got 0"),
        (grpc_request("FP32", [1, 1], b"abcd", b"abcd"), "1 inputs but 2 raw_input_contents"),
        (grpc_request("FP32", [1, 1], b"abcd", fp32_contents=[1]), "must not be specified"),
        (grpc_request("FP32", [1, -1], b""), "negative size"),
        (grpc_request("FP32", [2**32, 2**32], b""), "overflows"),
        (grpc_request("INT8", [1, 1], int_contents=[300]), "300, which is no INT8"),
        (grpc_request("BYTES", [1, 1], b"\x09\0\0\0ab"), "string of length 9"),
        (ModelInferRequest(model_name="echo", inputs=[{}] * 5000), "at most 4096"),
        (grpc_request("INT8", [1] * 70_000), "at most 65536"),
        (ModelInferRequest(model_name="echo", model_version="x"), "invalid model version"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_wrong_grpc_request_is_refused_and_its_stream_goes_on(stub, message, cause):
    with pytest.raises(grpc.RpcError, match=cause) as raised:
        stub.ModelInfer(message)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    refusal, answer = stub.ModelStreamInfer(iter([message, grpc_request("INT8", [1, 1], b"a")]))
    assert cause in refusal.error_message and answer.infer_response.raw_output_contents == [b"a"]


def test_the_size_limits_hold_before_and_after_decompression(repository, serve):
    add_model(repository, "echo", echoed("UINT8", "UINT8", [-1, -1]), ECHO)
    server = serve(f"--http-max-input-size={40 * MIB}", f"--grpc-max-input-size={MIB}")
    before = server.memory("VmHWM")
    body, headers = binary("UINT8", "UINT8", [1, 41 * MIB], bytes(41 * MIB))
    deflated = zlib.compress(body, 1), headers | {"Content-Encoding": "deflate"}
    for request in [(body, headers), (iter([body]), headers), deflated]:
        status, answer = server.ask("echo/infer", *request)
        assert status == 400 and "--http-max-input-size" in answer["error"]
    with grpc.insecure_channel(server.grpc) as channel:
        for compression in (grpc.Compression.NoCompression, grpc.Compression.Gzip):
            request = grpc_request("UINT8", [1, 2 * MIB], bytes(2 * MIB))
            with pytest.raises(grpc.RpcError, match=f"limit.* {MIB} bytes"):
                GRPCInferenceServiceStub(channel).ModelInfer(request, compression=compression)
        # Each is under the limit as it travels, and far over it decoded.
        for request in (
            grpc_request("INT64", [1, 200_000], int64_contents=[0] * 200_000),
            grpc_request("BYTES", [1, 40_000], bytes_contents=[b""] * 40_000),
        ):
            with pytest.raises(grpc.RpcError, match=f"typed contents .* {MIB} bytes"):
                GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert server.memory("VmHWM") - before < 40 * MIB


def test_a_full_arena_fails_only_what_does_not_fit(repository, serve):
    add_model(repository, "script")
    server = serve(f"--arena-size={16 * MIB}")
    request = binary("data", "UINT8", [20 * MIB], bytes(20 * MIB), **script("pass"))
    too_much = script(f"return [blob(np.zeros({20 * MIB}, np.uint8))]")
    for status, answer in (
        server.ask("script/infer", *request),
        server.ask("script/infer", too_much),
    ):
        assert status == 503 and "--arena-size" in answer["error"]
    assert server.run("return [text('fine')]") == "fine"


def test_a_full_queue_refuses_more(repository, serve, tmp_path):
    add_model(repository, "script")
    server, started, gate = (
        serve("--max-queued-requests=3"),
        tmp_path / "started",
        tmp_path / "gate",
    )
    slow = script(f"open('{started}', 'w').close(); wait_for('{gate}'); return [text('')]")
    connections = [server.send("/v2/models/script/infer", slow)]
    eventually(started.exists)
    connections += [server.send("/v2/models/script/infer", slow) for _ in range(5)]
    eventually(lambda: server.count("nv_inference_request_failure", reason="REJECTED") == 2)
    gate.touch()
    assert sorted(it.getresponse().status for it in connections) == [200] * 4 + [503] * 2


def test_text_stays_text_in_logs_events_and_labels(repository, serve):
    add_model(repository, 'a"b\\')
    server, text = serve(), "x\nE 2030 forged\x1b[2J\n\ndata: {}"
    code = f"pb.Logger.log_warn({text!r}); return [text({text!r})]"
    assert server.stream(code, "a%22b%5C") == [text]
    assert r"x\nE 2030 forged\u{1b}[2J\n\ndata: {}" in server.log
    assert server.count("nv_inference_request_success", model=json.dumps('a"b\\')[1:-1]) == 1
