"""Priorities, timeouts, the order of responses, ragged batches and warm-up."""

import os
import select
import signal

import pytest
from support import eventually
from support.pipelines import add_step
from support.scheduling import PORTS, WITNESS, Line, answer, fails
from support.serving import add_model


@pytest.fixture
def line(scheduled, tmp_path):
    return lambda model: Line(scheduled, model, tmp_path)


def order_of(connections):
    batches = max((answer(it)["batches"] for it in connections), key=len)
    return [request["id"] for batch in batches for request in batch][-len(connections) :]


def test_the_lowest_priority_number_goes_first_and_an_unknown_one_is_the_default(line):
    ranked = line("ranked")
    with ranked.held("busy") as busy:
        priorities = {"low": 4, "default": 0, "unknown": 9, "high": 1, "high too": 1}
        waiting = [ranked.queue(id, priority=it) for id, it in priorities.items()]
    assert order_of([busy, *waiting]) == ["busy", "high", "high too", "default", "unknown", "low"]


def test_each_priority_has_its_own_queue_size(line):
    ranked = line("ranked")
    with ranked.held("busy") as busy:
        waiting = [ranked.queue("low", priority=4)]
        assert fails(ranked.ask(priority=4), 503, "Exceeds maximum queue size")
        waiting.append(ranked.queue("default"))
    assert order_of([busy, *waiting]) == ["busy", "default", "low"]


def test_a_request_that_times_out_is_rejected_or_delayed_while_the_model_is_busy(scheduled, line):
    def rejected():
        return scheduled.count("nv_inference_request_failure", model="ranked", reason="REJECTED")

    ranked, before = line("ranked"), rejected()
    with ranked.held("busy") as busy:
        waiting = [ranked.queue("late", priority=3, timeout=1), ranked.queue("next", priority=3)]
        assert fails(ranked.ask("rejected", timeout=1000), 503, "Request timeout expired")
    assert order_of([busy, *waiting]) == ["busy", "next", "late"]
    assert rejected() == before + 1


def test_with_preserve_ordering_a_response_waits_for_those_begun_before_it(scheduled, line):
    ordered = line("ordered")
    before = scheduled.count("nv_inference_exec_count", model="ordered")
    with ordered.held("slow") as slow:
        quick = ordered.send("quick")
        eventually(lambda: scheduled.count("nv_inference_exec_count", model="ordered") > before)
        assert not select.select([quick.sock], [], [], 0.1)[0]
    assert [answer(it)["id"] for it in (quick, slow)] == ["quick", "slow"]


def test_ragged_inputs_share_a_batch_and_it_is_counted_with_its_size(scheduled, line):
    ragged = line("ragged")
    with ragged.held() as busy:
        waiting = [ragged.queue(data=[1] * length) for length in (1, 2)]
    answer(busy)
    for seen in map(answer, waiting):
        assert [it["data"] for it in seen["batch"]] == ["uint8 [[1]]", "uint8 [[1, 1]]"]
    (stats,) = scheduled.ask("ragged/stats")[1]["model_stats"]
    sizes = {it["batch_size"]: it["compute_infer"]["count"] for it in stats["batch_stats"]}
    assert sizes == {1: 1, 2: 1}
    times = [stats["inference_stats"][it] for it in ("queue", "compute_infer")]
    assert all(it["count"] == 3 and it["ns"] > 0 for it in times)


def test_every_worker_is_warmed_up_and_no_statistic_counts_it(scheduled, line):
    warm = line("warm")

    def before_the_first_client():
        return [[it["data"] for it in batch] for batch in warm.ask()["batches"][:-1]]

    expected = [["uint8 [[0, 0, 0]]"] * 2] * 2 + [["uint8 [[7, 9]]"]]
    assert before_the_first_client() == expected
    assert scheduled.count("nv_inference_exec_count", model="warm") == 1
    with warm.held() as busy:
        os.kill(busy.pid, signal.SIGKILL)
        assert fails(answer(busy), 503, "SIGKILL")
    eventually(lambda: scheduled.is_ready("warm"))
    assert before_the_first_client() == expected


def sample(data, dims="[1]"):
    value = f"data_type: TYPE_STRING dims: {dims} {data}"
    return (
        f'model_warmup {{ name: "s" batch_size: 1 inputs {{ key: "gate" value {{ {value} }} }} }}'
    )


def test_a_warm_up_may_call_a_model_that_loads_after_it(repository, serve):
    call = "pb.InferenceRequest('', 0, request.inputs(), [], 'second').exec()"
    sample = """model_warmup { name: "zero" batch_size: 1
        inputs { key: "x" value { data_type: TYPE_INT32 dims: [1] zero_data: true } } }"""
    add_step(repository, "first", f"return [{call}]", more=sample)
    add_step(repository, "second", "return [out(y=x)]")
    server = serve("--model-load-thread-count=1")
    assert server.count("nv_inference_request_success", model="second") == 1


def test_settings_that_cannot_work_make_a_model_unavailable(repository, serve):
    control = 'sequence_batching { control_input { name: "%s" control { %s } } }'
    labelled = 'output { name: "o" data_type: TYPE_FP32 dims: [1] label_filename: "%s" }'
    configs = {
        "no_default": ("dynamic_batching { priority_levels: 2 }", "default_priority_level must"),
        "one_value": (control % ("S", "int32_false_true: [1]"), "must have two values"),
        "taken": (control % ("gate", "int32_false_true: [0, 1]"), "no other input has"),
        "no_labels": (labelled % "absent.txt", "absent.txt: No such file"),
        "far_labels": (labelled % "../taken/config.pbtxt", "not inside the model's folder"),
        "far_sample": (sample('input_data_file: "../config.pbtxt"'), "not inside the model's"),
        "no_sample": (sample('input_data_file: "absent"'), "warmup/absent: No such file"),
        "misshapen": (sample("zero_data: true", "[2]"), "unexpected shape for input 'gate'"),
    }
    for name, (config, _) in configs.items():
        add_model(repository, name, PORTS + config, WITNESS)
    add_model(repository, "raises", PORTS + sample("zero_data: true"), "def execute(*_): 1 / 0")
    states = serve("--exit-on-error=false").states()
    assert "warmup sample 's'" in states["raises"] and "ZeroDivisionError" in states["raises"]
    for name, (_, cause) in configs.items():
        assert cause in states[name]
