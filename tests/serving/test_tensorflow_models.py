"""SavedModels, beside TensorFlow's own results."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.frameworks import (
    BATCH_OF_FOUR,
    at_once,
    executions,
    floats,
    infer,
    port,
    version_folder,
)
from support.serving import parameter, serving

# In a process of its own, since TensorFlow's threads would make every later fork unsafe.
SAVE = """
import sys, numpy as np, tensorflow as tf
rows, model = tf.TensorSpec([None, 3]), tf.Module()
model.w = tf.Variable(np.arange(6, dtype="float32").reshape(3, 2))
linear = tf.function(lambda x, a: {"y": tf.matmul(x - a, model.w)})
linear = linear.get_concrete_function(rows, rows)
shout = tf.function(lambda words: {"y": tf.strings.upper(words)})
shout = shout.get_concrete_function(tf.TensorSpec([None], tf.string, "the-words"))
tf.saved_model.save(model, sys.argv[1], {"serving_default": linear, "shout": shout})
"""
W = np.arange(6, dtype="float32").reshape(3, 2)
CONFIGS = {
    "bare": None,
    "batched": 'platform: "tensorflow_savedmodel"\n' + BATCH_OF_FOUR,
    "shout": parameter("TF_SIGNATURE_DEF", "shout"),
    "wrong": port("input", "x", [-1, 3], "INT32"),
    "cut": None,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("tensorflow")
    subprocess.run([sys.executable, "-c", SAVE, root / "saved"], check=True, capture_output=True)
    for name, config in CONFIGS.items():
        shutil.copytree(
            root / "saved", version_folder(root / "models", name, config) / "model.savedmodel"
        )
    (weights,) = (root / "models/cut").rglob("variables.data*")
    weights.write_bytes(weights.read_bytes()[:10])
    with serving(root / "models", "--model-control-mode=on-demand") as server:
        yield server


def test_a_folder_with_only_the_model_serves(server):
    x, a = floats(2, 3), floats(2, 3, seed=1)
    np.testing.assert_allclose(infer(server, "bare", x=x, a=a)["y"], (x - a) @ W, rtol=1e-5)
    config = server.ask("bare/config")[1]
    assert (config["backend"], config["max_batch_size"]) == ("tensorflow", 4)


def test_a_batch_is_one_run(server):
    inputs, a = [floats(1, 3, seed=it) for it in range(4)], np.zeros((1, 3), "float32")
    for x, got in zip(
        inputs, at_once(lambda x: infer(server, "batched", x=x, a=a), *inputs), strict=True
    ):
        np.testing.assert_allclose(got["y"], x @ W, rtol=1e-5)
    assert executions(server, "batched") == 1


def test_another_signature_with_strings(server):
    words = np.array([[b"a\0"], [b"bc"]], object)
    assert infer(server, "shout", **{"the-words": words})["y"].tolist() == [[b"A\0"], [b"BC"]]


@pytest.mark.parametrize(("model", "cause"), [("wrong", "but TYPE_INT32"), ("cut", "Error")])
def test_a_load_fails_with_the_file_and_the_cause(server, model, cause):
    error = server.ask(f"{model}/config")[1]["error"]
    assert f"{model}/1/model.savedmodel: " in error and cause in error
