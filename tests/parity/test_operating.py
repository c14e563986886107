"""Model control, statistics, metrics, log settings and keys, on us and on the real tritonserver."""

import base64
import json
import re

import grpc
import pytest
from google.protobuf.json_format import MessageToDict
from parity_support import answers, both_serving, page, same
from support import eventually
from support.pipelines import add_ensemble, add_step
from support.serving import (
    ECHO,
    SCRIPTED_CONFIG,
    add_model,
    control,
    echoed,
    script,
    tensor,
)
from tritonclient.grpc import service_pb2
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

KEY = {"admin": "a=b"}
FLAGS = [
    "--model-control-mode=explicit",
    "--load-model=script",
    # After these tests Triton waits all this time for a model that it has already unloaded.
    "--exit-timeout-secs=4",
    "--http-restricted-api=logging,model-config:admin=a=b",
    "--grpc-restricted-protocol=logging,model-config:admin=a=b",
]
REFUSING_ZERO = ECHO.replace(":\n", ":\n    assert requests[0].inputs()[0].as_numpy().all()\n", 1)
CONFIG = {
    "backend": "python",
    "input": [{"name": "code", "data_type": "TYPE_STRING", "dims": [1]}],
    "output": [{"name": "text", "data_type": "TYPE_STRING", "dims": [1]}],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operating")
    for name in ("script", "spare", "fragile"):
        add_model(folder / "models", name)
    add_model(folder / "models", "versions", SCRIPTED_CONFIG, versions=(1, 2))
    batching = 'backend: "python" max_batch_size: 4\n' + echoed("a", "INT32", [1])
    add_model(folder / "models", "counted", batching, REFUSING_ZERO)
    add_step(folder / "models", "step", "return [out(y=x)]")
    add_ensemble(folder / "models", "chain", "step x=x -> y=a", "step x=a -> y=y")
    return folder


@pytest.fixture(scope="module")
def both(folder):
    models = folder / "models"
    with both_serving("operating", models, *FLAGS, ours_too=["--allow-model-upload"]) as servers:
        yield servers


def rows(server, name, **body):
    return [it for it in server.ask("/v2/repository/index", body)[1] if it["name"] == name]


def unload(server, name):
    answer = control(server, "unload", name)
    eventually(lambda: all(it.get("reason") == "unloaded" for it in rows(server, name)))
    return answer


def over_grpc(server, method, request, metadata=()):
    with grpc.insecure_channel(server.grpc) as channel:
        try:
            call = getattr(GRPCInferenceServiceStub(channel), method)
            return MessageToDict(call(request, metadata=metadata))
        except grpc.RpcError as error:
            return error.code(), error.details()


def test_the_life_of_a_model(both):
    def life(server):
        def state():
            listed = rows(server, "versions"), rows(server, "versions", ready=True)
            status = server.ask("versions/infer", script("return [text('')]"))[0]
            return listed, status, server.is_ready("versions"), server.is_ready()

        first = state(), control(server, "load", "versions"), state()
        return first, unload(server, "versions"), state(), control(server, "unload", "absent")

    same(both, life)


def test_the_life_of_an_ensemble(both):
    def states(server):
        return [it.get("state") for name in ("chain", "step") for it in rows(server, name)]

    def after(server, action, name, **parameters):
        answer = control(server, action, name, **parameters)
        eventually(lambda: "UNLOADING" not in states(server))
        request = {"inputs": [tensor("x", "INT32", [1], [1])]}
        return answer, states(server), server.ask("chain/infer", request)[0]

    for it in ("load chain", "unload chain", "load chain", "unload step", "load step"):
        same(both, lambda server, it=it: after(server, *it.split()))
    same(both, lambda it: [unload(it, "chain"), unload(it, "step"), after(it, "load", "chain")])
    last = same(both, lambda it: after(it, "unload", "chain", unload_dependents=True))
    assert last == [[200, None], 2 * ["UNAVAILABLE"], 404]


def test_loading_over_grpc(both):
    def life(server):
        load = service_pb2.RepositoryModelLoadRequest(model_name="spare")
        answers = [over_grpc(server, "RepositoryModelLoad", load)]
        index = over_grpc(server, "RepositoryIndex", service_pb2.RepositoryIndexRequest())
        answers += [it for it in index["models"] if it["name"] == "spare"]
        drop = service_pb2.RepositoryModelUnloadRequest(model_name="spare")
        return answers, over_grpc(server, "RepositoryModelUnload", drop), unload(server, "spare")

    same(both, life)


def test_a_reload_restarts_only_what_changed_and_survives_a_failure(both, folder):
    def reload(server):
        status, answer = control(server, "load", "fragile")
        assert status == 200 or "load failed for model 'fragile'" in answer["error"]
        before, server.pid = getattr(server, "pid", None), server.evaluate("os.getpid()", "fragile")
        return status, server.pid == before

    file = folder / "models/fragile/1/model.py"
    assert same(both, reload) == [200, False]
    # Triton takes the __pycache__ that its first load wrote for a change.
    list(map(reload, both.running))
    assert same(both, reload) == [200, True]
    file.write_text(file.read_text() + "\n")
    assert same(both, reload) == [200, False]
    file.write_text(file.read_text() + "1 / 0\n")
    assert same(both, reload) == [400, True]


def test_a_config_and_files_in_the_request(both, folder):
    source = base64.b64encode((folder / "models/script/1/model.py").read_bytes()).decode()
    config = json.dumps(CONFIG | {"parameters": {"k": {"string_value": "v"}}})

    def load(server, name, **files):
        answer = control(server, "load", name, config=config, **files)
        seen = "[json.loads(self.args['model_config'])['parameters'], self.args['model_version']]"
        return answer, server.evaluate(seen, name)

    same(both, lambda it: (load(it, "spare"), rows(it, "spare"), unload(it, "spare")))
    same(both, lambda it: load(it, "sent", **{"file:3/model.py": source}))
    # On purpose, our index also has a model that is in no repository.
    assert answers(both, lambda it: len(rows(it, "sent"))) == [1, 0]


def test_a_model_that_is_in_no_repository_differs_on_purpose(both):
    found = answers(both, lambda it: control(it, "load", "absent"))
    assert [status for status, _ in found] == [400, 500]
    assert all("failed to poll from model repository" in it["error"] for _, it in found)


def test_control_from_within_a_model(both):
    ready = "pb.is_model_ready('spare'), pb.is_model_ready(model_name='spare', model_version='2')"
    steps = f"[{ready}, pb.load_model(model_name='spare'), {ready}, pb.unload_model('spare')]"
    assert same(both, lambda it: it.evaluate(steps)) == [False, False, None, True, False, None]
    same(both, lambda it: unload(it, "spare"))


def without_times(value):
    if isinstance(value, dict):
        return {
            k: without_times(it) for k, it in value.items() if k not in ("ns", "last_inference")
        }
    return list(map(without_times, value)) if isinstance(value, list) else value


def test_statistics_and_metrics(both):
    def infer(server, *values):
        inputs = [tensor("a", "INT32", [len(values), 1], values)]
        return server.ask("counted/infer", {"inputs": inputs})[0]

    def statistics(server):
        request = service_pb2.ModelStatisticsRequest(name="counted")
        found = server.ask("counted/stats")[1], over_grpc(server, "ModelStatistics", request)
        return without_times(json.loads(json.dumps(found).replace("lastInference", "ns")))

    def metrics(server):
        lines = [it for it in page(server, "nv_inference_") if "counted" in it or "#" in it]
        return [re.sub(r"(duration_us\S+) \d+", r"\1", line) for line in lines]

    same(both, lambda it: [control(it, "load", "counted"), statistics(it)])
    same(both, lambda it: [infer(it, 1), infer(it, 1, 2, 3), infer(it, 1), infer(it, *[1] * 5)])
    # Triton counts a request after it has answered.
    same(both, statistics, settles=True)
    assert same(both, lambda it: infer(it, 0)) == 500
    same(both, metrics, settles=True)
    for path in ("absent/stats", "counted/versions/2/stats"):
        same(both, lambda it, path=path: it.ask(path))
    same(both, lambda it: [line.split()[0] for line in page(it, "nv_cpu_")])


def test_log_settings_and_formats(both):
    for body in (None, {"log_file": "a"}, {"log_error": False, "unknown": 1}, {"log_error": True}):
        same(both, lambda it, body=body: it.ask("/v2/logging", body, KEY))
    metadata = [("triton-grpc-protocol-admin", "a=b")]
    for name in ("ISO8601", "default"):
        request = service_pb2.LogSettingsRequest()
        request.settings["log_format"].string_param = name
        same(both, lambda it, request=request: over_grpc(it, "LogSettings", request, metadata))
        same(both, lambda it, name=name: it.evaluate(f"pb.Logger.log_warn('as {name}')"))

        def layout(server, name=name):
            eventually(lambda: f"as {name}" in server.log)
            head = re.search(rf"^(.*) \d+ \S+:\d+\] .*as {name}", server.log, re.MULTILINE)[1]
            return re.sub(r"\d", "0", head)

        same(both, layout)


@pytest.mark.parametrize("key", [None, "a", "a=b"])
def test_restricted_apis(both, key):
    headers = {"Admin": key} if key else {}
    same(both, lambda it: it.ask("/v2/logging", None, headers))
    same(both, lambda it: [it.ask(path, None, headers)[0] for path in ("script/config", "script")])
    metadata = [("triton-grpc-protocol-admin", key)] if key else []
    same(both, lambda it: over_grpc(it, "LogSettings", service_pb2.LogSettingsRequest(), metadata))
