"""The response cache."""

import numpy as np
import pytest
from support import MIB, TIMEOUT, eventually
from support.serving import add_model, control, serving, tensor

import tensorferry as ferry

CONFIG = """
response_cache { enable: true }
input [
  { name: "a" data_type: TYPE_UINT8 dims: [-1, -1] optional: true },
  { name: "b" data_type: TYPE_UINT8 dims: [-1, -1] optional: true }
]
output [
  { name: "calls" data_type: TYPE_INT64 dims: 1 },
  { name: "copy" data_type: TYPE_UINT8 dims: [-1, -1] }
]
"""
COUNTING = """
calls = 0

def execute(self, requests):
    self.calls += 1
    given = requests[0].inputs()[0].as_numpy()
    assert given.flat[0] != 255
    outputs = [pb.Tensor("calls", np.array([self.calls])), pb.Tensor("copy", given.copy())]
    # The key must be of the input as it came.
    given[:] = 0
    return [pb.InferenceResponse(outputs, parameters={"by": "counting"})]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("cache") / "models"
    add_model(models, "two", CONFIG + "version_policy { all {} }", COUNTING, (1, 2))
    for name in ("one", "counted", "reloaded"):
        add_model(models, name, CONFIG, COUNTING)
    add_model(models, "stateful", CONFIG + "sequence_batching {}", COUNTING)
    flags = [f"--cache-config=local,size={MIB}", "--model-control-mode=explicit", "--load-model=*"]
    with serving(models, *flags) as server:
        server.models = models
        yield server


def calls(server, model, *inputs, **more):
    status, answer = server.ask(f"{model}/infer", {"inputs": inputs, **more})
    assert status == 200, answer
    return answer["outputs"][0]["data"][0]


def row(name, *values, shape=None):
    return tensor(name, "UINT8", shape or [1, len(values)], values)


def test_the_key_covers_all_that_a_response_can_depend_on(server):
    requests = [
        ([row("a", 1, 2)], {}),
        ([row("a", 1, 3)], {}),
        ([row("b", 1, 2)], {}),
        ([row("a", 1, 2, shape=[2, 1])], {}),
        ([row("a", 1, 2), row("b", 3)], {}),
        ([row("a", 1), row("b", 2, 3)], {}),
        ([row("a", 1, 2)], {"parameters": {"p": 1, "q": 2}}),
        ([row("a", 1, 2)], {"parameters": {"p": "1", "q": 2}}),
        ([row("a", 1, 2)], {"outputs": [{"name": "calls"}]}),
    ]
    for model in ("one", "two/versions/1", "two/versions/2") * 2:
        found = [calls(server, model, *inputs, **more) for inputs, more in requests]
        assert found == list(range(1, 10))
    assert calls(server, "one", row("b", 3), row("a", 1, 2), id="other") == 5
    assert calls(server, "one", row("a", 1, 2), parameters={"q": 2, "p": 1}) == 7


def test_hits_and_misses_are_counted_and_errors_are_not_kept(server):
    answers = [
        server.ask("counted/infer", {"inputs": [row("a", it)]}) for it in (1, 1, 1, 255, 255)
    ]
    assert answers[0] == answers[2] and answers[0][1]["parameters"] == {"by": "counting"}
    (stats,) = server.ask("counted/stats")[1]["model_stats"]
    counts = {name: it["count"] for name, it in stats["inference_stats"].items()}
    assert [counts[it] for it in ("success", "cache_hit", "cache_miss", "fail")] == [3, 2, 1, 2]
    assert (stats["inference_count"], stats["execution_count"]) == (1, 3)
    assert server.count("nv_cache_num_hits_per_model", model="counted") == 2


def test_a_load_empties_the_models_part_of_it(server):
    assert [calls(server, "reloaded", row("a", 1)) for _ in range(2)] == [1, 1]
    control(server, "load", "reloaded")
    assert [calls(server, "reloaded", row("a", 1)) for _ in range(2)] == [2, 2]
    entries, file = server.count("nv_cache_num_entries"), server.models / "reloaded/1/model.py"
    file.write_text(file.read_text().replace("calls = 0", "calls = 10"))
    control(server, "load", "reloaded")
    eventually(lambda: server.count("nv_cache_num_entries") == entries - 1)
    assert calls(server, "reloaded", row("a", 1)) == 11


def test_loading_a_step_empties_its_ensembles_part(server):
    chain = """platform: "ensemble" response_cache { enable: true }
        input { name: "a" data_type: TYPE_UINT8 dims: [-1, -1] }
        output { name: "calls" data_type: TYPE_INT64 dims: 1 }
        ensemble_scheduling { step { model_name: "step" model_version: -1
          input_map { key: "a" value: "a" } output_map { key: "calls" value: "calls" } } }"""
    add_model(server.models, "step", CONFIG, COUNTING)
    add_model(server.models, "chain", chain)
    for loaded, expected in (("chain", 1), ("step", 2)):
        control(server, "load", loaded)
        assert [calls(server, "chain", row("a", 1)) for _ in range(2)] == [expected] * 2


def test_a_model_with_state_is_not_cached(server):
    both = {"parameters": {"sequence_id": 1, "sequence_start": True, "sequence_end": True}}
    assert [calls(server, "stateful", row("a", 1), **both) for _ in range(2)] == [1, 2]
    assert "response_cache of 'stateful' is ignored" in server.log


def test_it_keeps_to_its_size_and_no_reader_can_change_it(tmp_path):
    add_model(tmp_path, "one", CONFIG, COUNTING)
    with ferry.Server(tmp_path, cache_config=f"local,size={MIB}") as server:

        def ask(value, size=300_000):
            answer = server.infer("one", {"a": np.full((1, size), value, "uint8")}).wait(TIMEOUT)
            assert (answer["copy"] == value).all()
            answer["copy"][:] = 0
            return answer["calls"][0]

        assert [ask(it) for it in (1, 2, 3, 1, 4, 1, 3, 4, 2)] == [1, 2, 3, 1, 4, 1, 3, 4, 5]
        assert [ask(9, 2 * MIB), ask(9, 2 * MIB), ask(2)] == [6, 7, 5]
