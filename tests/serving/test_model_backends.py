"""Python-based backends, and a sequence's state under any backend."""

import json
import textwrap

import numpy as np
import pytest
import torch
from support.frameworks import add_onnx, add_script, at_once, infer, port, version_folder
from support.serving import PRELUDE, SCRIPTED, SCRIPTED_CONFIG, add_model, control, serving


def add_backend(folder, name, file="model.py"):
    (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / name / file).write_text(PRELUDE + textwrap.indent(SCRIPTED, "    "))


def test_a_python_based_backend_serves_each_model_that_names_it(repository, serve, tmp_path):
    add_backend(backends := tmp_path / "backends", "mine")
    add_backend(backends, "mine", "other.py")
    add_backend(backends, "onnxruntime")
    (backends / "mine/beside.py").write_text("value = 7")
    config = SCRIPTED_CONFIG.replace('"python"', '"mine"')
    first = version_folder(repository, "first", config)
    version_folder(repository, "second", config + 'runtime: "other.py"')
    add_onnx(repository, "built_in", "(float[1] x) => (float[1] y) { y = Neg(x) }")
    server = serve(f"--backend-directory={backends}", "--backend-config=mine,key=a=b")
    assert server.evaluate("[pb.get_model_dir(), __import__('beside').value]", "first") == [
        str(first),
        7,
    ]
    assert json.loads(server.evaluate("self.args['backend_config']", "first")) == {"key": "a=b"}
    assert server.evaluate("__file__", "second") == str(backends / "mine/other.py")
    assert server.ask("first")[1]["platform"] == "mine"
    assert infer(server, "built_in", x=np.ones(1, "float32"))["y"] == -1


def test_a_backend_that_we_lack_is_refused_by_name_with_what_to_do(repository, serve):
    (version_folder(repository, "engine") / "model.plan").touch()
    version_folder(repository, "llm", 'backend: "vllm"')
    version_folder(repository, "mixed", 'backend: "pytorch" platform: "onnxruntime_onnx"')
    add_model(repository, "script")
    server = serve("--exit-on-error=false", "--model-control-mode=explicit", "--load-model=*")
    states = server.states()
    assert "backend 'tensorrt' is not supported; serve the model's ONNX export" in states["engine"]
    assert "'vllm' is not supported" in states["llm"] and "/vllm/model.py" in states["llm"]
    assert "belongs to backend 'onnxruntime'" in states["mixed"] and states["script"] is None
    for field in ("backend", "runtime"):
        answer = control(
            server, "load", "script", config=json.dumps({field: "../script/1/model.py"})
        )
        assert "is a path" in answer[1]["error"]


def state(name="total", output="next", dims=1, more=""):
    fields = (
        f'input_name: "{name}" output_name: "{output}" data_type: TYPE_FP32 dims: {dims} {more}'
    )
    idle = "max_sequence_idle_microseconds: 60000000"
    return f"max_batch_size: 4 sequence_batching {{ {idle} state {{ {fields} }} }}\n"


def initial(dims, data="zero_data: true"):
    return f"initial_state {{ data_type: TYPE_FP32 dims: {dims} {data} }}"


class Sum(torch.nn.Module):
    def forward(self, x, total):
        return total + x, total + x


SUM = """(float[n, 1] x, float[n, 1] total) => (float[n, 1] y, float[n, 1] next)
    { y = Add(x, total) next = Identity(y) }"""
HISTORY = """(float[n, 1] x, float[n, t] total) => (float[n, u] next)
    { next = Concat <axis = 1> (total, x) }"""
PYTHON_SUM = """
def execute(self, requests):
    return [self.answer(request) for request in requests]

def answer(self, request):
    x, total = (pb.get_input_tensor_by_name(request, it).as_numpy() for it in ("x", "total"))
    total += x
    if x.item() == 13:
        return pb.InferenceResponse(error=pb.TritonError("unlucky"))
    following = total.astype("float64") if x.item() == 64 else total
    return pb.InferenceResponse([pb.Tensor("y", total[:, :1]), pb.Tensor("next", following)])
"""
WARMUP = """model_warmup { name: "w" batch_size: 1
    inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 random_data: true } } }"""
X, Y = port("input", "x", 1), port("output", "y", 1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("state") / "models"
    add_model(models, "python", state() + X + Y, PYTHON_SUM)
    add_onnx(models, "onnx", SUM, state(dims=-1) + X + Y)
    add_script(models, "pytorch", Sum(), state(output="next__1") + X + port("output", "y__0", 1))
    add_onnx(
        models, "history", HISTORY, state(dims=-1, more=initial(0)) + X + port("output", "next", -1)
    )
    for name, count in (("from_file", 10_000), ("short_file", 9_999)):
        config = state(dims=10_000, more=initial(10_000, 'data_file: "start"')) + X + Y + WARMUP
        (folder := add_model(models, name, config, PYTHON_SUM) / "initial_state").mkdir()
        np.full(count, 100, "float32").tofile(folder / "start")
    add_model(models, "misfit", state(dims=2, more=initial(3)) + X + Y, PYTHON_SUM)
    with serving(models, "--exit-on-error=false") as server:
        yield server


def step(server, model, sequence, x, start=False, outputs=None):
    options = {"sequence_id": sequence, "sequence_start": start}
    (value,) = infer(server, model, outputs, options, x=np.full((1, 1), x, "float32")).values()
    return value[0].tolist()


@pytest.mark.parametrize("model", ["python", "onnx", "pytorch"])
def test_each_sequence_has_a_state_of_its_own_that_its_client_does_not_see(server, model):
    def totals(sequence):
        return [step(server, model, sequence, sequence, start=it == 0)[0] for it in range(5)]

    assert at_once(totals, 1, 2, 3) == [
        [sequence * it for it in range(1, 6)] for sequence in (1, 2, 3)
    ]
    assert step(server, model, 2, 7, start=True) == [7]
    assert "is dropped" not in server.log


def test_a_state_may_grow_and_be_an_output_too(server):
    def history(sequence):
        return [step(server, "history", sequence, it, it == 0) for it in range(3 * sequence)][-1]

    assert at_once(history, 1, 2, 3) == [list(range(3 * it)) for it in (1, 2, 3)]


def test_a_failed_request_leaves_the_state_as_it_was(server):
    assert step(server, "from_file", 1, 1, start=True, outputs=["y"]) == [101]
    for x, cause in ((13, "unlucky"), (64, "state output 'next' is FP64")):
        with pytest.raises(Exception, match=cause):
            step(server, "from_file", 1, x)
    assert step(server, "from_file", 1, 1) == [102]
    assert step(server, "from_file", 2, 5, start=True) == [105]


def test_an_initial_state_that_does_not_fit_fails_the_load(server):
    states = server.states()
    assert "initial_state/start" in states["short_file"] and "got 39996" in states["short_file"]
    assert "config.pbtxt:1: state 'total' has dims [2]" in states["misfit"]
