"""The real tritonclient, over HTTP and gRPC, sync and asyncio."""

import asyncio
import json
import queue
import textwrap

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
import tritonclient.http.aio
from google.protobuf import descriptor_pb2
from support import TIMEOUT
from support.serving import DATATYPES, JSON_LENGTH, script, tensor
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from tensorferry import _native


def sample(datatype, shape):
    count = int(np.prod(shape))
    if datatype == "BYTES":
        strings = [b"", 'é\n"\\'.encode(), b"\0x\0"]
        return np.array([strings[it % 3] for it in range(count)], object).reshape(shape)
    if datatype == "BOOL":
        return (np.arange(count) % 3 == 0).reshape(shape)
    dtype = np.dtype(ml_dtypes.bfloat16 if datatype == "BF16" else triton_to_np_dtype(datatype))
    limits = np.iinfo(dtype) if dtype.kind in "iu" else ml_dtypes.finfo(dtype)
    values = np.array([limits.min, limits.max, 1, 0.1, 77], object).astype(dtype)
    return np.resize(values, shape)


def given(protocol, name, datatype, array, **options):
    described = protocol.InferInput(name, list(array.shape), datatype)
    return described.set_data_from_numpy(array, **options)


def code(protocol, text):
    return given(protocol, "code", "BYTES", np.array([text], object))


def as_dict(answer):
    if isinstance(answer, dict):
        return answer
    from google.protobuf.json_format import MessageToDict

    return MessageToDict(answer, preserving_proto_field_name=True)


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (0, 3), (200, 100)], ids=str)
def test_every_datatype_comes_back_unchanged(client, protocol, shape):
    arrays = {datatype: sample(datatype, shape) for datatype in DATATYPES}
    result = client.infer("echo", [given(protocol, it, it, array) for it, array in arrays.items()])
    for datatype, array in arrays.items():
        echo = result.as_numpy(f"out_{datatype}")
        assert (echo.shape, echo.tolist()) == (shape, array.tolist()), datatype
        assert as_dict(result.get_output(f"out_{datatype}"))["datatype"] == datatype


@pytest.mark.parametrize("datatype", sorted({*DATATYPES} - {"FP16", "BF16"}))
def test_json_carries_the_extremes_of_a_datatype_exactly(server, datatype):
    array, http = sample(datatype, (2, 3)), tritonclient.http
    output = http.InferRequestedOutput(f"out_{datatype}", binary_data=False)
    with http.InferenceServerClient(server.http) as client:
        inputs = [given(http, datatype, datatype, array, binary_data=False)]
        echo = client.infer("echo", inputs, outputs=[output]).as_numpy(f"out_{datatype}")
    if datatype == "BYTES":
        echo = np.array([it.encode() for it in echo.flat], object).reshape(echo.shape)
    assert echo.tolist() == array.tolist()


def test_json_carries_nan_and_infinity_as_python_writes_them(server):
    values = [float("nan"), float("inf"), -float("inf"), -0.0]
    _, answer = server.ask("echo/infer", {"inputs": [tensor("FP32", "FP32", [1, 4], [values])]})
    assert json.dumps(answer["outputs"][0]["data"]) == json.dumps(values)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_requests_and_responses_may_be_compressed(client, protocol, algorithm):
    array = sample("FP32", (300, 100))
    sides = ("request_", "response_") if protocol is tritonclient.http else ("",)
    options = {f"{side}compression_algorithm": algorithm for side in sides}
    result = client.infer("echo", [given(protocol, "FP32", "FP32", array)], **options)
    assert np.array_equal(result.as_numpy("out_FP32"), array)


@pytest.mark.parametrize(
    ("offer", "chosen"),
    [("br, gzip, deflate", "gzip"), ("gzip;q=0.5, deflate", "deflate"), ("gzip;q=0", None)],
)
def test_a_response_has_the_encoding_that_the_client_prefers(server, offer, chosen):
    response = server.fetch("/v2/models/echo/infer", {"inputs": []}, {"Accept-Encoding": offer})
    assert response.getheader("Content-Encoding") == chosen


def test_only_the_outputs_asked_for_come_back(client, protocol):
    inputs = [given(protocol, it, "INT32", np.ones((1, 2), np.int32)) for it in "ab"]
    result = client.infer("pair", inputs, outputs=[protocol.InferRequestedOutput("out_b")])
    assert [it["name"] for it in as_dict(result.get_response())["outputs"]] == ["out_b"]


def test_a_model_sees_what_the_request_carries(client, protocol):
    seen = """(request.request_id(), request.correlation_id(), request.flags(), request.timeout(),
        json.loads(request.parameters()), sorted(request.requested_output_names()),
        pb.get_input_tensor_by_name(request, "data"))"""
    parameters = {"word": 'é"\n', "number": -3, "flag": True, "share": 0.5}
    result = client.infer(
        "script",
        [code(protocol, f"return [text(json.dumps({seen}))]")],
        request_id="r\n1",
        sequence_id="s",
        sequence_end=True,
        timeout=5_000_000,
        parameters=parameters,
    )
    expected = ["r\n1", "s", 2, 5_000_000, parameters, ["blob", "text"], None]
    assert json.loads(result.as_numpy("text")[0]) == expected
    assert as_dict(result.get_response())["id"] == "r\n1"


def test_a_response_carries_its_parameters(client, protocol):
    made = "return [pb.InferenceResponse(parameters={'a': True, 'b': 2**63, 'c': 'x'})]"
    parameters = as_dict(client.infer("script", [code(protocol, made)]).get_response())[
        "parameters"
    ]
    typed = {
        "a": {"bool_param": True},
        "b": {"uint64_param": str(2**63)},
        "c": {"string_param": "x"},
    }
    assert parameters == (
        typed if protocol is tritonclient.grpc else {"a": True, "b": 2**63, "c": "x"}
    )


def test_generate_has_a_responses_parameters_beside_its_outputs(server):
    made = """
        parameters = {"tokens": 3, "text": "taken", "model_name": "taken"}
        return [pb.InferenceResponse(text("a").output_tensors(), parameters=parameters)]
    """
    expected = {"model_name": "script", "model_version": "1", "tokens": 3, "text": "a"}
    response = server.fetch("/v2/models/script/generate", {"code": textwrap.dedent(made)})
    assert json.loads(response.data, object_pairs_hook=list) == list(expected.items())


def test_health_metadata_and_config_describe_the_server(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("pair") and client.is_model_ready("pair", "1")
    assert not client.is_model_ready("pair", "2") and not client.is_model_ready("absent")
    assert as_dict(client.get_server_metadata())["name"] == "tensorferry"
    metadata = as_dict(client.get_model_metadata("pair"))
    assert (metadata["versions"], metadata["platform"]) == (["1"], "python")
    assert [int(it) for it in metadata["inputs"][0]["shape"]] == [-1, 2]
    config = as_dict(client.get_model_config("pair"))
    assert config.get("config", config)["max_batch_size"] == 4


@pytest.mark.parametrize(
    ("name", "http", "grpc"),
    [
        ("UNKNOWN", 400, "UNKNOWN"),
        ("INTERNAL", 500, "INTERNAL"),
        ("NOT_FOUND", 404, "NOT_FOUND"),
        ("INVALID_ARG", 400, "INVALID_ARGUMENT"),
        ("UNAVAILABLE", 503, "UNAVAILABLE"),
        ("UNSUPPORTED", 501, "UNIMPLEMENTED"),
        ("ALREADY_EXISTS", 400, "ALREADY_EXISTS"),
        ("CANCELLED", 400, "CANCELLED"),
    ],
)
def test_an_errors_code_decides_the_status(client, protocol, name, http, grpc):
    error = f"pb.TritonError('é\\r\\nX: 100%', pb.TritonError.{name})"
    made = f"return [pb.InferenceResponse(text('overridden').output_tensors(), {error})]"
    with pytest.raises(InferenceServerException) as raised:
        client.infer("script", [code(protocol, made)])
    assert raised.value.status() in (str(http), f"StatusCode.{grpc}")
    assert raised.value.message() == "é\r\nX: 100%"


def test_a_long_error_still_reaches_the_client(client, protocol):
    with pytest.raises(InferenceServerException, match="ValueError: ééé"):
        client.infer("script", [code(protocol, "raise ValueError('é' * 100_000)")])


def test_a_decoupled_model_refuses_a_plain_request(client, protocol):
    with pytest.raises(InferenceServerException, match="decoupled transaction policy") as raised:
        client.infer("stream", [code(protocol, "pass")])
    assert raised.value.status() in ("501", "StatusCode.UNIMPLEMENTED")


def test_tracing_cannot_be_turned_on_without_a_collector(client):
    with pytest.raises(InferenceServerException, match="mode=opentelemetry"):
        client.update_trace_settings("pair", {"trace_level": ["TIMESTAMPS"]})


@pytest.mark.parametrize("name", ["http", "grpc"])
def test_asyncio_clients_each_get_their_own_answer(server, name):
    aio = getattr(tritonclient, name).aio

    async def main():
        async with aio.InferenceServerClient(getattr(server, name)) as client:
            assert await client.is_model_ready("echo")
            arrays = [np.full((1, 100 * it), it, np.int64) for it in range(100)]
            calls = [client.infer("echo", [given(aio, "INT64", "INT64", it)]) for it in arrays]
            for array, result in zip(arrays, await asyncio.gather(*calls), strict=True):
                assert np.array_equal(result.as_numpy("out_INT64"), array)

    asyncio.run(main())


THREE = "s = request.get_response_sender(); [s.send(text(it)) for it in 'abc']; s.send(flags=FINAL)"


def test_a_grpc_stream_calls_back_with_each_response(server):
    results, grpc = queue.Queue(), tritonclient.grpc
    with grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: results.put(error or result))
        client.async_stream_infer("stream", [code(grpc, THREE)], enable_empty_final_response=True)
        *words, end = [results.get(timeout=TIMEOUT) for _ in range(4)]
    assert [it.as_numpy("text")[0] for it in words] == [b"a", b"b", b"c"]
    assert end.get_response().parameters["triton_final_response"].bool_param


def test_an_asyncio_grpc_stream_yields_each_response(server):
    aio = tritonclient.grpc.aio

    async def requests():
        yield {"model_name": "stream", "inputs": [code(aio, THREE)]}

    async def main():
        async with aio.InferenceServerClient(server.grpc) as client:
            return [it.as_numpy("text")[0] async for it, _ in client.stream_infer(requests())]

    assert asyncio.run(main()) == [b"a", b"b", b"c"]


def test_typed_grpc_contents_are_taken_too(stub):
    request = service_pb2.ModelInferRequest(model_name="echo")
    request.inputs.add(name="INT8", datatype="INT8", shape=[1, 2]).contents.int_contents[:] = [
        -1,
        2,
    ]
    assert stub.ModelInfer(request).raw_output_contents == [b"\xff\x02"]


def test_generate_takes_and_gives_flat_json(server):
    status, answer = server.ask("pair/generate", {"id": "7", "a": [1, 2], "parameters": {"b": 3}})
    origin = {"id": "7", "model_name": "pair", "model_version": "1"}
    assert (status, answer) == (200, origin | {"out_a": [1, 2], "out_b": 3})
    request = {"code": "return [text(request.parameters())]", "x": 1, "parameters": {"y": "z"}}
    assert json.loads(server.ask("script/generate", request)[1]["text"]) == {"x": 1, "y": "z"}


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n") + "\r\n",
        lambda text: text.replace("{", '{"parameters": null, "unknown": [{}],', 2),
    ],
)
def test_json_as_people_save_it_gives_the_same_answer(server, saved):
    text = json.dumps(script("return [text('é')]"), indent=2)
    assert server.ask("script/infer", saved(text).encode()) == server.ask("script/infer", text)


def test_a_body_may_come_in_chunks_of_any_size(server):
    data = bytes(range(256)) * 100
    described = {"name": "UINT8", "datatype": "UINT8", "shape": [1, len(data)]}
    inputs = [described | {"parameters": {"binary_data_size": len(data)}}]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    chunks = ((head + data)[at : at + 37] for at in range(0, len(head + data), 37))
    response = server.fetch("/v2/models/echo/infer", chunks, {JSON_LENGTH: str(len(head))})
    assert response.data[int(response.getheader(JSON_LENGTH)) :] == data


def facts(file):
    """Every name, number and type of a proto file."""

    def of_enums(scope, enums):
        return [(scope, enum.name, it.name, it.number) for enum in enums for it in enum.value]

    def of_message(scope, message):
        scope = f"{scope}.{message.name}"
        yield from [(scope,), *of_enums(scope, message.enum_type)]
        for it in message.field:
            oneof = it.HasField("oneof_index") and message.oneof_decl[it.oneof_index].name
            yield scope, it.name, it.number, it.label, it.type, it.type_name, oneof
        for nested in message.nested_type:
            yield from of_message(scope, nested)

    found = {fact for message in file.message_type for fact in of_message(file.package, message)}
    methods = {
        (
            service.name,
            it.name,
            it.input_type,
            it.output_type,
            it.client_streaming,
            it.server_streaming,
        )
        for service in file.service
        for it in service.method
    }
    return found | methods | {*of_enums(file.package, file.enum_type)}


@pytest.mark.parametrize("module", [model_config_pb2, service_pb2])
def test_our_schema_is_tritonclients_field_by_field(module):
    theirs = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    files = descriptor_pb2.FileDescriptorSet.FromString(_native.serving_schema()).file
    (ours,) = [file for file in files if file.name == theirs.name]
    assert len(facts(theirs)) > 150
    assert facts(ours) == facts(theirs)
