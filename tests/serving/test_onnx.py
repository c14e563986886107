"""ONNX models, beside ONNX Runtime called directly."""

import os
import signal

import numpy as np
import onnxruntime
import pytest
from support import MIB, eventually
from support.frameworks import (
    BATCH_OF_FOUR,
    add_onnx,
    at_once,
    bytes_read,
    executions,
    floats,
    infer,
    memory,
    port,
    workers,
)
from support.serving import parameter, serving

LINEAR = "(float[n, 3] x) => (float[n, 2] y) { y = MatMul(x, w) }"
W = {"w": floats(3, 2)}
X, Y = port("input", "x", 3), port("output", "y", 2)
BATCH = "max_batch_size: 4\n"

# The first dimension of each is free, and is no batch.
MIXING = {
    "softmax": "y = Softmax <axis = 0> (x)",
    "running_sum": "axis = Constant <value_int = 0> () y = CumSum(x, axis)",
    "quantized": "q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero)",
    "clipped": """most = ReduceMax(x) limit = Constant <value_float = 1e6> ()
        larger = Max(most, limit) ratio = Div(limit, larger) y = Mul(x, ratio)""",
}

REFUSED = {
    "type": (
        BATCH + port("input", "x", 3, "FP64") + Y,
        "'x' is TYPE_FP32 [-1, 3] in the model, but TYPE_FP64",
    ),
    "shape": (
        BATCH + X + port("output", "y", 5),
        "'y' is TYPE_FP32 [-1, 2] in the model, but TYPE_FP32 [-1, 5]",
    ),
    "rank": (X + Y, "max_batch_size adds a first dimension"),
    "name": (
        BATCH + port("input", "z", 3) + Y,
        "has the input 'z', but the model's inputs are 'x'",
    ),
    "optional": (
        BATCH + port("input", "x", 3, more="optional: true") + Y,
        "is optional in the config",
    ),
    "threads": (parameter("intra_op_thread_count", "many"), "intra_op_thread_count is 'many'"),
    "decoupled": ("model_transaction_policy { decoupled: true }", "cannot be decoupled"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("onnx") / "models"
    add_onnx(models, "bare", LINEAR, weights=W)
    add_onnx(models, "by_platform", LINEAR, 'platform: "onnxruntime_onnx"', W)
    add_onnx(models, "by_file", LINEAR, 'default_model_filename: "net.onnx"', W, "net.onnx")
    external = {"save_as_external_data": True, "size_threshold": 0, "location": "data"}
    add_onnx(
        models, "folder", LINEAR, 'backend: "onnxruntime"', W, "model.onnx/model.onnx", **external
    )
    tuned = parameter("intra_op_thread_count", "1") + "optimization { graph { level: -1 } }"
    add_onnx(models, "tuned", LINEAR, 'input { name: "x" }' + tuned, W)
    add_onnx(models, "unbatched", LINEAR, port("input", "x", [-1, 3]), W)
    add_onnx(models, "reshaped", LINEAR, port("input", "x", 3, more="reshape { shape: [1, 3] }"), W)
    add_onnx(models, "batched", LINEAR, BATCH_OF_FOUR, W)
    lookup = "(int64[n] i) => (float[n, 2] y, int64[n] j) { y = Gather(w, i) j = Neg(i) }"
    add_onnx(models, "lookup", lookup, BATCH_OF_FOUR, W)
    add_onnx(models, "wide", "(float[n, m] x) => (float[n, m] y) { y = Neg(x) }", BATCH_OF_FOUR)
    through = "(float[n] x) => (float[n] x, float[n] y) { y = Neg(x) }"
    add_onnx(models, "through", through, port("input", "x", -1))
    twice = """(float[1, m] x) => (float[1, m] y) { s = Shape(x) t = Div(s, s)
        r = Constant <value_ints = [1, 2]> () u = Mul(r, t) y = Tile(x, u) }"""
    add_onnx(models, "misnamed", twice)
    add_onnx(
        models, "strings", "(string[n] a, string b) => (string[n] y) { y = StringConcat(a, b) }"
    )
    add_onnx(models, "total", "(float[n] x) => (float y) { y = ReduceSum <keepdims = 0> (x) }")
    pick = "(int64 i) => (float[2] row, int64 j) { row = Gather(w, i) j = Neg(i) }"
    scalars = port("input", "i", 1, "INT64") + port("output", "j", 1, "INT64")
    add_onnx(models, "pick", pick, scalars + port("output", "row", 2), W)
    for name, body in MIXING.items():
        add_onnx(models, name, f"(float[n, 3] x) => (float[n, 3] y) {{ {body} }}")
    for name, (config, _) in REFUSED.items():
        add_onnx(models, name, LINEAR, config, W)
    file = add_onnx(models, "cut", LINEAR, weights=W)
    file.write_bytes(file.read_bytes()[:-30])
    add_onnx(models, "pointer", LINEAR).write_text("version https://git-lfs.github.com/spec/v1\n")
    add_onnx(models, "absent", LINEAR, 'backend: "onnxruntime"', W, "other.onnx")
    with serving(models, "--exit-on-error=false") as server:
        yield server


@pytest.mark.parametrize("model", ["bare", "by_platform", "by_file", "folder", "tuned"])
def test_any_one_sign_chooses_the_backend_and_the_file_completes_the_config(server, model):
    x, config = floats(2, 3), server.ask(f"{model}/config")[1]
    np.testing.assert_allclose(infer(server, model, x=x)["y"], x @ W["w"], rtol=1e-5)
    assert (config["backend"], config["platform"]) == ("onnxruntime", "onnxruntime_onnx")
    assert config["max_batch_size"] == 4 and "dynamic_batching" in config
    assert server.ask(model)[1]["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    assert "optimization is ignored" not in server.log


def test_dims_that_have_the_first_dimension_turn_batching_off(server):
    assert server.ask("unbatched/config")[1]["max_batch_size"] == 0
    assert infer(server, "unbatched", x=floats(9, 3))["y"].shape == (9, 2)
    assert infer(server, "reshaped", x=floats(3))["y"].shape == (1, 2)


@pytest.mark.parametrize("model", MIXING)
def test_a_model_whose_rows_affect_each_other_is_not_batched(server, model):
    config = server.ask(f"{model}/config")[1]
    assert config["max_batch_size"] == 0 and "dynamic_batching" not in config
    assert infer(server, model, x=floats(9, 3))["y"].shape == (9, 3)


def test_a_batch_is_one_run_and_each_request_gets_its_own_rows(server):
    inputs = floats(1, 3, seed=1), floats(2, 3, seed=2), floats(1, 3, seed=3)
    for x, got in zip(
        inputs, at_once(lambda x: infer(server, "batched", x=x), *inputs), strict=True
    ):
        np.testing.assert_allclose(got["y"], x @ W["w"], rtol=1e-5)
    assert executions(server, "batched") == 1


def test_one_bad_request_fails_no_other_of_its_batch(server):
    ask = lambda i: infer(server, "lookup", ["j"] if i == 1 else None, i=np.array([[i]]))  # noqa: E731
    first, second, bad, last = at_once(ask, 0, 1, 99, 2)
    assert "out of data bounds" in str(bad)
    assert (first["y"] == W["w"][:1]).all() and (last["y"] == W["w"][2:]).all()
    assert list(second) == ["j"] and second["j"].tolist() == [[-1]]


def test_large_outputs_are_written_into_the_arena(server):
    x, before = floats(4, 100_000), server.count("tensorferry_arena_copied_bytes_total")
    assert (infer(server, "wide", x=x)["y"] == -x).all()
    # The server takes a snapshot of an output that the worker is slow to let go of.
    assert server.count("tensorferry_arena_copied_bytes_total") - before in (0, x.nbytes)
    rows = np.split(x, 4)
    for row, got in zip(rows, at_once(lambda it: infer(server, "wide", x=it), *rows), strict=True):
        assert (got["y"] == -row).all()


def test_an_output_is_right_even_if_the_file_misnames_its_size(server):
    x = floats(1, 100_000)
    for _ in range(2):
        assert (infer(server, "misnamed", x=x)["y"] == np.tile(x, 2)).all()


def test_a_large_output_may_be_one_of_the_inputs(server):
    x = floats(100_000)
    got = infer(server, "through", x=x)
    assert (got["x"] == x).all() and (got["y"] == -x).all()


def test_strings_and_scalars(server):
    a, b = np.array(["é".encode(), b""], object), np.array([b"!"], object)
    assert infer(server, "strings", a=a, b=b)["y"].tolist() == ["é!".encode(), b"!"]
    assert infer(server, "total", x=np.ones(5, "float32"))["y"].tolist() == [5]
    got = infer(server, "pick", i=np.array([1]))
    assert got["row"].tolist() == W["w"][1].tolist() and got["j"].tolist() == [-1]
    with pytest.raises(Exception, match="input 'b' is not UTF-8"):
        infer(server, "strings", a=a, b=np.array([b"\xff"], object))


@pytest.mark.parametrize("model", [*REFUSED, "cut", "pointer", "absent"])
def test_a_load_fails_with_the_file_and_the_cause(server, model):
    cause = (
        REFUSED[model][1]
        if model in REFUSED
        else "does not exist"
        if model == "absent"
        else "Protobuf parsing failed"
    )
    reason = server.states()[model]
    assert f"{model}/1/model.onnx" in reason and cause in reason and "At:" not in reason


def test_the_default_batch_size_is_a_backends_setting(repository, serve):
    add_onnx(repository, "bare", LINEAR, weights=W)
    flags = "onnxruntime,default-max-batch-size=7", "default-max-batch-size=9"
    server = serve(*(f"--backend-config={it}" for it in flags))
    assert server.ask("bare/config")[1]["max_batch_size"] == 7


def test_a_missing_framework_gives_the_command_that_installs_it(repository, serve, tmp_path):
    add_onnx(repository, "bare", LINEAR, weights=W)
    (tmp_path / "onnxruntime.py").write_text("raise ModuleNotFoundError(name='onnxruntime')")
    server = serve("--exit-on-error=false", env={"PYTHONPATH": str(tmp_path)})
    assert "pip install 'tensorferry[onnx]'" in server.states()["bare"]


def add_large(repository, name, count, width=2048):
    weights = {f"w{i}": floats(width, width, seed=i) / 45 for i in range(4)}
    body = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(4))
    graph = f"(float[n, {width}] x0) => (float[n, {width}] x4) {{ {body} }}"
    config = f"instance_group {{ kind: KIND_CPU count: {count} }}"
    return add_onnx(repository, name, graph, config, weights)


def test_four_instances_hold_one_copy_of_the_weights_and_leave_no_file(repository, serve, tmp_path):
    file, x = add_large(repository, "large", 4), floats(1, 2048)
    add_large(repository, "small", 4, width=8)
    (temporary := tmp_path / "tmp").mkdir()
    server = serve(env={"TMPDIR": str(temporary)})
    (expected,) = onnxruntime.InferenceSession(file).run(None, {"x0": x})
    for _ in range(8):
        assert (infer(server, "large", x0=x)["x4"] == expected).all()
        infer(server, "small", x0=x[:, :8].copy())
    extra = memory(workers(server, "large")) - memory(workers(server, "small"))
    assert 0.9 * 64 * MIB < extra < 1.3 * 64 * MIB

    before = workers(server, "large")
    os.kill(before[0], signal.SIGKILL)
    eventually(lambda: "is back" in server.log)
    (new,) = set(workers(server, "large")) - set(before)
    assert bytes_read(new) < 32 * MIB
    server.process.kill()
    eventually(lambda: not any(temporary.glob("tensorferry-*")))


def test_with_no_room_for_a_shared_copy_the_model_still_serves(repository, serve):
    add_large(repository, "large", 1, width=512)
    server = serve(env={"TMPDIR": "/proc"})
    assert infer(server, "large", x0=floats(1, 512))["x4"].shape == (1, 512)
    assert "has a copy of the weights of its own" in server.log
