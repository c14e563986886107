"""The same requests to us and to the real tritonserver.

Statuses and results must be equal. Error texts differ in detail, so each case names the phrase
that both must have. Where we differ on purpose, both answers are stated.
"""

import gzip

import grpc
import pytest
from google.protobuf.json_format import MessageToDict
from parity_support import agree, answers, both_serving, same, shared_fields
from support.grpc import scripted, summary
from support.serving import (
    DATATYPES,
    ECHO,
    JSON_LENGTH,
    SCRIPTED_CONFIG,
    add_common_models,
    add_model,
    binary,
    echoed,
    script,
    tensor,
)
from tritonclient.grpc import service_pb2
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

COMPLETING = """
@staticmethod
def auto_complete_config(config):
    config.add_input({"name": "a", "data_type": "TYPE_INT32", "dims": [2], "optional": True})
    config.add_output({"name": "out_a", "data_type": "TYPE_INT32", "dims": [2]})
    config.set_max_batch_size(4)
    config.set_dynamic_batching()
    return config
"""
TUNED = """
max_batch_size: 8 version_policy { latest { num_versions: 2 } }
dynamic_batching { max_queue_delay_microseconds: 100 preferred_batch_size: [2, 4] }
instance_group [{ count: 2 kind: KIND_CPU }, { name: "other" }]
parameters { key: "k" value { string_value: "v" } }
"""
RESHAPED = """
backend: "python"
input { name: "a" data_type: TYPE_INT32 dims: [-1, 4] reshape { shape: [-1, 2, 2] } }
output { name: "out_a" data_type: TYPE_INT32 dims: [-1, 1, 4] reshape { shape: [-1, 1, 2, 2] } }
"""
MODELS = ["script", "stream", "echo", "pair", "completed", "tuned", "reshaped"]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parity")
    add_common_models(models := folder / "models")
    add_model(models, "completed", None, COMPLETING + ECHO)
    add_model(
        models, "tuned", 'backend: "python"' + TUNED + echoed("a", "INT32", [2]), ECHO, (1, 2, 3)
    )
    add_model(models, "reshaped", RESHAPED, ECHO.replace("as_numpy()", "as_numpy()[:, None]"))
    add_model(models, "grouped", SCRIPTED_CONFIG + "instance_group { kind: KIND_CPU }")
    stale = 'platform: "custom" version_policy { specific { versions: [1, 2] } }'
    add_model(models, "stale", SCRIPTED_CONFIG + stale)
    add_model(models, "broken", code="def initialize(self, _): 1 / 0\ndef execute(self, _): pass")
    with both_serving("inference", models, "--exit-on-error=false") as servers:
        yield servers


@pytest.mark.parametrize("route", ["", "/ready"])
@pytest.mark.parametrize("model", [*MODELS, "tuned/versions/2"])
def test_metadata_and_readiness(both, model, route):
    agree(both, model + route)


@pytest.mark.parametrize("model", MODELS)
def test_configs(both, model):
    ours, theirs = answers(both, lambda it: it.ask(f"{model}/config")[1])
    assert shared_fields(ours, theirs) == theirs and ours.keys() == theirs.keys()


@pytest.mark.parametrize(
    ("path", "phrase"),
    [
        ("/v2/health/live", None),
        ("/v2/health/ready", None),
        ("/v2/", "Not Found"),
        ("pair/infer", "Method Not Allowed"),
        ("pair/versions/x/ready", "Not Found"),
        ("absent", "Request for unknown model: 'absent' is not found"),
        ("absent/config", "Request for unknown model"),
        ("absent/ready", "Model version not ready"),
        ("broken", "'broken' has no available versions"),
        ("broken/ready", "Model version not ready"),
        ("stale/ready", None),
        ("stale/versions/2/ready", "Model version not ready"),
        ("tuned/versions/1", "'tuned' version 1 is not found"),
    ],
)
def test_paths(both, path, phrase):
    agree(both, path, phrase=phrase)


A, B = tensor("a", "INT32", [1, 2], [1, 2]), tensor("b", "INT32", [1, 1], [[3]])
BINARY = {"parameters": {"binary_data_output": True}}


@pytest.mark.parametrize(
    ("model", "body", "phrase"),
    [
        ("pair", {"inputs": [A, B], "id": 'é"'}, None),
        ("pair", {"inputs": [A, B], **BINARY}, None),
        ("pair", {"inputs": [A, B], "outputs": [{"name": "out_b"}]}, None),
        (
            "pair",
            {"inputs": [A, B], "outputs": [{"name": "out_a", "parameters": {"binary_data": True}}]},
            None,
        ),
        ("pair", {"inputs": [A, B], "outputs": [{"name": "z"}]}, "unexpected inference output 'z'"),
        ("pair", {"inputs": [A]}, "expected 2 inputs but got 1 inputs for model 'pair'"),
        ("pair", {"inputs": [A, A]}, "input 'a' already exists in request"),
        ("pair", {"inputs": [A, B | {"name": "z"}]}, "unexpected inference input 'z' for model"),
        ("pair", {"inputs": [A, B | {"datatype": "FP32"}]}, "data-type is 'FP32', but model"),
        ("pair", {"inputs": [A, B | {"datatype": "X"}]}, "invalid datatype for input b"),
        ("pair", {"inputs": [A | {"shape": [1, 1, 2]}, B]}, "Expected [-1,2], got [1,1,2]"),
        (
            "pair",
            {"inputs": [A, tensor("b", "INT32", [2, 1], [1, 2])]},
            "batch size does not match",
        ),
        ("tuned", {"inputs": [tensor("a", "INT32", [9, 2], [1] * 18)]}, "batch-size must be <= 8"),
        ("pair", {"inputs": [A, B], "parameters": {"p": []}}, "parameter 'p' has invalid type"),
        ("pair", {"inputs": [A, B], "parameters": {"triton_p": 1}}, "reserved for Triton usage"),
        ("tuned", {"inputs": [A]}, None),
        ("tuned/versions/2", {"inputs": [A]}, None),
        ("completed", {"inputs": [A]}, None),
        ("reshaped", {"inputs": [tensor("a", "INT32", [3, 4], list(range(12)))]}, None),
        ("echo", {"inputs": []}, None),
        ("echo", {"inputs": [tensor("FP32", "FP32", [1, 4], [0.1, 1, 1e20, float("nan")])]}, None),
        ("echo", {"inputs": [tensor("UINT64", "UINT64", [1, 1], [2**64 - 1])]}, None),
        ("echo", {"inputs": [tensor("BOOL", "BOOL", [1, 2], [True, False])]}, None),
        ("echo", {"inputs": [tensor("BYTES", "BYTES", [2, 1], [["é\n"], [""]])]}, None),
        ("echo", {"inputs": [tensor("INT8", "INT8", [0, 3], [])]}, None),
        ("echo", {"inputs": [tensor("FP16", "FP16", [1, 1], [1])]}, "FP16 data via JSON is not"),
        ("absent", {"inputs": []}, "Request for unknown model"),
        ("stream", script("pass"), "doesn't support models with decoupled transaction policy"),
    ],
)
def test_json_requests(both, model, body, phrase):
    agree(both, f"{model}/infer", body, phrase=phrase)


@pytest.mark.parametrize("count", [2, 40_000])
@pytest.mark.parametrize("datatype", DATATYPES)
def test_binary_requests(both, datatype, count):
    size = int("".join(filter(str.isdigit, datatype)) or 8) // 8
    element = b"\2\0\0\0\xff\0" if datatype == "BYTES" else bytes(range(1, size + 1))
    agree(both, "echo/infer", *binary(datatype, datatype, [1, count], element * count, **BINARY))


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (("FP32", "FP32", [1, 1], b"ab"), "input byte size mismatch for input 'FP32'"),
        (("FP32", "FP32", [1, 1], b"ab", 4), "expecting 2 additional bytes"),
        (("FP32", "FP32", [1, 1], b"abcdef", 4), "unexpected additional input data"),
        (("FP16", "FP16", [1, 1], b"ab"), "sending FP16 data via JSON is not supported"),
        (("BYTES", "BYTES", [1, 1], b"\5\0\0\0ab"), "incomplete string data"),
    ],
)
def test_wrong_binary_requests(both, arguments, phrase):
    agree(both, "echo/infer", *binary(*arguments), phrase=phrase)


def test_raw_and_compressed_bodies(both):
    agree(both, "reshaped/infer", bytes(range(32)), {JSON_LENGTH: "0"})
    body, headers = binary("INT8", "INT8", [1, 3], b"abc", **BINARY)
    headers |= {"Content-Encoding": "gzip", "Accept-Encoding": "gzip"}
    agree(both, "echo/infer", gzip.compress(body), headers)


def shown(expression):
    return f"return [text(repr({expression}))]"


CODES = "UNKNOWN INTERNAL NOT_FOUND INVALID_ARG UNAVAILABLE UNSUPPORTED ALREADY_EXISTS".split()
SENDER = "s = request.get_response_sender(); "
SCRIPTS = [
    (
        shown(
            "{k: v.replace(TMP, '') for k, v in sorted(self.args.items()) if k != 'model_config'}"
        ),
        None,
    ),
    (
        shown("(__name__, pb.get_model_dir().replace(TMP, ''), threading.current_thread().name)"),
        None,
    ),
    (
        shown(
            "(request.request_id(), request.correlation_id(), request.flags(), request.timeout())"
        ),
        None,
    ),
    (
        shown(
            "(request.parameters(), sorted(request.requested_output_names()), "
            "request.is_cancelled())"
        ),
        None,
    ),
    (
        shown(
            "[(t.shape(), t.is_cpu(), t.as_numpy().dtype, t.as_numpy() is t.as_numpy()) "
            "for t in request.inputs()]"
        ),
        None,
    ),
    (
        shown(
            "[int(pb.TritonError.CANCELLED), int(pb.Logger.VERBOSE), "
            "int(pb.TRITONSERVER_MEMORY_CPU)]"
        ),
        None,
    ),
    (shown("[np.dtype(pb.triton_to_numpy_type(it)).name for it in range(1, 14)]"), None),
    (shown("[pb.numpy_to_triton_type(np.dtype(it).type) for it in '?BHILbhilefdO']"), None),
    (shown("sys.argv"), None),
    (shown("[pb.serialize_byte_tensor(np.array(it, object)) for it in ([], ['é', b'', 1])]"), None),
    (shown("pb.deserialize_bytes_tensor(b'\\1\\0\\0\\0a').tolist()"), None),
    (
        "mixed = np.array([None, 1.5, 'é', b'a'], object); "
        "return [pb.InferenceResponse([pb.Tensor('text', mixed)])]",
        None,
    ),
    ("return [pb.InferenceResponse([pb.Tensor('text', np.array([b'a', b'abc']))])]", None),
    ("return [pb.InferenceResponse([pb.Tensor('undeclared', np.ones(1))])]", None),
    ("return [blob(np.array(1.5))]", None),
    ("return [blob(np.arange(6).reshape(2, 3).T)]", None),
    ("a = np.zeros(2, np.uint8); r = blob(a); a[0] = 1; return [r]", None),
    (SENDER + "s.send(text('a'), FINAL)", None),
    (SENDER + "threading.Timer(0.05, s.send, [text('a'), FINAL]).start()", None),
    ("return [blob(np.array([1j]))]", "NumPy dtype is not supported."),
    ("1 / 0", "Failed to process the request(s) for model 'script_0', message: ZeroDivisionError"),
    ("raise pb.TritonModelException('no')", "TritonModelException: no\n\nAt:\n"),
    ("return (text(''),)", "Expected a list in the execute return, found type '<class 'tuple'>'."),
    ("return []", "Number of InferenceResponse objects do not match"),
    ("return [1]", "Expected an 'InferenceResponse' object in the execute function return list"),
    *(
        (f"return [pb.InferenceResponse(error=pb.TritonError('e', pb.TritonError.{it}))]", "e")
        for it in CODES
    ),
]


def knowing_its_folder(both, code):
    return f"TMP = {str(both.folder)!r}\n{code}"


@pytest.mark.parametrize(("code", "phrase"), SCRIPTS)
def test_what_a_model_sees_and_does(both, code, phrase):
    parameters = {"word": "é", "n": 1, "yes": True, "sequence_id": 5, "sequence_start": True}
    request = script(knowing_its_folder(both, code), id="7", parameters=parameters)
    agree(both, "script/infer", request, phrase=phrase)


def test_the_name_of_an_instance_in_a_group(both):
    agree(both, "grouped/infer", script(shown("self.args['model_instance_name']")))


ERROR = "pb.InferenceResponse(error=pb.TritonError('oops', pb.TritonError.NOT_FOUND))"
STREAMS = [
    ("s.send(flags=FINAL)", None),
    ("s.send(text('a'), FINAL)", None),
    ("s.send(text('a')); s.send(text('b')); s.send(flags=FINAL)", None),
    (f"s.send(text('a')); s.send({ERROR}); s.send(text('b'), FINAL)", "oops"),
    (f"s.send({ERROR}, FINAL)", "oops"),
    ("s.send(text('a')); 1 / 0", "ZeroDivisionError"),
    ("return []", "is using the decoupled mode and the execute function must return None"),
]


@pytest.mark.parametrize(("code", "phrase"), STREAMS)
def test_generate_stream(both, code, phrase):
    agree(both, "stream/generate_stream", {"code": SENDER + code}, phrase=phrase)


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
@pytest.mark.parametrize(
    ("model", "body", "phrase"),
    [
        ("pair", {"a": [1, 2], "parameters": {"b": [3, 4]}, "id": "7"}, None),
        ("pair", {"a": [1, 2]}, "expected 2 inputs but got 1"),
        ("pair", {"a": [1, 2, 3], "b": 1}, "can not convert input 'a' to tensor"),
        ("echo", {"BYTES": "é", "FP32": [1, 2.5], "BOOL": True, "INT8": []}, None),
        ("script", {"code": shown("json.loads(request.parameters())"), "x": 1}, None),
        ("script", {"code": "1 / 0"}, "ZeroDivisionError"),
        ("stream", {"code": SENDER + "s.send(text('a'), FINAL)"}, None),
        ("absent", {}, "Request for unknown model"),
    ],
)
def test_generate(both, route, model, body, phrase):
    agree(both, f"{model}/{route}", body, phrase=phrase)


def over_grpc(both, call, phrase=None):
    def one(server):
        with grpc.insecure_channel(server.grpc) as channel:
            try:
                return call(GRPCInferenceServiceStub(channel))
            except grpc.RpcError as error:
                assert phrase is not None and phrase in error.details()
                return error.code(), phrase

    same(both, one)


@pytest.mark.parametrize(("code", "phrase"), SCRIPTS)
def test_grpc_inference(both, code, phrase):
    request = scripted(knowing_its_folder(both, code), "script", "7")
    over_grpc(both, lambda it: MessageToDict(it.ModelInfer(request)), phrase)


@pytest.mark.parametrize("method", ["ModelReady", "ModelMetadata", "ModelConfig"])
@pytest.mark.parametrize("model", [*MODELS, "broken", "absent"])
def test_grpc_descriptions(both, method, model):
    request = getattr(service_pb2, f"{method}Request")(name=model)
    over_grpc(both, lambda it: MessageToDict(getattr(it, method)(request)), "unknown model")


@pytest.mark.parametrize(
    ("code", "phrase", "mode"),
    [
        (code, phrase, mode)
        for code, phrase in STREAMS
        for mode in ("plain", "empty final", "grpc error")
        # Triton can crash when a model sends on after an error has ended the stream.
        if mode != "grpc error" or f"{ERROR});" not in code
    ],
)
def test_grpc_streams(both, code, phrase, mode):
    request = scripted(
        SENDER + code, id="7", triton_enable_empty_final_response=mode == "empty final"
    )
    metadata = [("triton_grpc_error", "true")] * (mode == "grpc error")

    def call(stub):
        messages = map(summary, stub.ModelStreamInfer(iter([request]), metadata=metadata))
        return [
            (id, phrase if phrase and phrase in text else text, end)
            for id, text, end in ((id, text or "", end) for id, text, end in messages)
        ]

    over_grpc(both, call, phrase)


@pytest.mark.parametrize(
    ("path", "body", "ours", "theirs"),
    [
        ("pair/infer", b"{", 400, 500),
        ("pair/infer", {"inputs": [A, B | {"data": []}]}, 400, 500),
        ("pair/infer", {"inputs": [A, B | {"shape": [1, -1]}]}, 400, 500),
        ("echo/infer", {"inputs": [tensor("INT8", "INT8", [1, 1], [300])]}, 400, 200),
        ("stream/generate", {"code": SENDER + "s.send(flags=FINAL)"}, 400, 200),
    ],
)
def test_where_we_differ_on_purpose(both, path, body, ours, theirs):
    assert answers(both, lambda it: it.ask(path, body)[0]) == [ours, theirs]
