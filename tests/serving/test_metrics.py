"""Statistics, the page that Prometheus scrapes, a model's own metrics, and the log's settings."""

import math
import re
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import MIB, eventually
from support.serving import (
    DECOUPLED,
    ECHO,
    SCRIPTED,
    SCRIPTED_CONFIG,
    add_model,
    binary,
    echoed,
    script,
    serving,
    tensor,
)
from tritonclient.utils import InferenceServerException

import triton_python_backend_utils as pb

BATCHED = """
max_batch_size: 4
dynamic_batching { preferred_batch_size: 4 max_queue_delay_microseconds: 60000000 }
"""
FAMILY = "pb.MetricFamily('{}', 'Help', pb.MetricFamily.{})"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("metrics") / "models"
    for name in ("script", "other", "timed", "mortal"):
        add_model(models, name, SCRIPTED_CONFIG)
    add_model(models, "batched", BATCHED + echoed("a", "INT32", [1]), ECHO)
    impatient = "dynamic_batching { default_queue_policy { default_timeout_microseconds: 500000 } }"
    config = "max_batch_size: 1 " + impatient + SCRIPTED_CONFIG
    add_model(models, "impatient", config, SCRIPTED.replace("as_numpy()[0]", "as_numpy()[0, 0]"))
    with serving(models) as server:
        yield server


def scrape(server, prefix, **labels):
    """As Prometheus reads it. Each sample's value, by its name and its other labels' values."""
    page = server.fetch("/metrics", address=server.metrics).data.decode()
    return {
        " ".join([it.name, *(it.labels[key] for key in it.labels if key not in labels)]): it.value
        for family in text_string_to_metric_families(page)
        for it in family.samples
        if it.name.startswith(prefix) and it.labels.items() >= labels.items()
    }


def statistics(server, model):
    (found,) = server.ask(f"{model}/stats")[1]["model_stats"]
    return found


def test_a_batch_is_one_execution_of_several_requests(server):
    requests = [{"inputs": [tensor("a", "INT32", [size, 1], [0] * size)]} for size in (1, 3)]
    connections = [server.send("/v2/models/batched/infer", it) for it in requests]
    assert [it.getresponse().status for it in connections] == [200, 200]
    found = statistics(server, "batched/versions/1")
    assert (found["inference_count"], found["execution_count"]) == (4, 1)
    assert [(it["batch_size"], it["compute_infer"]["count"]) for it in found["batch_stats"]] == [
        (4, 1)
    ]
    counts = {key: it["count"] for key, it in found["inference_stats"].items()}
    assert [counts[it] for it in ("success", "fail", "queue", "compute_infer")] == [2, 0, 2, 2]
    assert abs(found["last_inference"] / 1000 - time.time()) < 60


def test_waiting_and_computing_are_timed_apart(server, tmp_path):
    code = f"open('{tmp_path}/busy', 'w'); wait_for('{tmp_path}/gate'); return [text('')]"
    first = server.send("/v2/models/timed/infer", script(code))
    eventually((tmp_path / "busy").exists)
    second = server.send("/v2/models/timed/infer", script("time.sleep(0.2); return [text('')]"))
    eventually(lambda: server.count("nv_inference_pending_request_count", model="timed") == 1)
    time.sleep(0.1)
    (tmp_path / "gate").touch()
    assert [it.getresponse().status for it in (first, second)] == [200, 200]
    ns = {key: it["ns"] for key, it in statistics(server, "timed")["inference_stats"].items()}
    assert ns["queue"] >= 0.1e9 and ns["compute_infer"] >= 0.2e9
    assert ns["queue"] + ns["compute_infer"] <= ns["success"]
    for key, metric in (("success", "request"), ("queue", "queue"), ("compute_infer",) * 2):
        assert server.count(f"nv_inference_{metric}_duration_us", model="timed") == ns[key] // 1000
    assert server.count("nv_inference_pending_request_count", model="timed") == 0


def test_a_request_that_waited_too_long_is_not_the_models_failure(server, tmp_path):
    code = f"open('{tmp_path}/busy', 'w'); wait_for('{tmp_path}/gate'); return [text('')]"
    request = {"inputs": [tensor("code", "BYTES", [1, 1], [code])]}
    first = server.send("/v2/models/impatient/infer", request)
    eventually((tmp_path / "busy").exists)
    assert server.ask("impatient/infer", request)[0] == 503
    (tmp_path / "gate").touch()
    assert first.getresponse().status == 200
    failures = scrape(server, "nv_inference_request_failure", model="impatient", version="1")
    assert {key.split()[1]: it for key, it in failures.items() if it} == {"REJECTED": 1}


def test_clients_read_statistics(client, protocol):
    options = {"as_json": True} if "grpc" in protocol.__name__ else {}
    found = client.get_inference_statistics(**options)["model_stats"]
    assert [it["name"] for it in found] == "batched impatient mortal other script timed".split()
    for model in (("absent",), ("script", "2")):
        with pytest.raises(InferenceServerException, match="is not available"):
            client.get_inference_statistics(*model)


def test_the_arenas_gauges_follow_tensors_and_copies(server):
    before = scrape(server, "tensorferry_")
    code = script("self.kept = request; return [blob(np.ones(2**21, np.uint8))]")
    request = binary(
        "data", "UINT8", [MIB], bytes(MIB), **code, parameters={"binary_data_output": True}
    )
    assert server.fetch("/v2/models/script/infer", *request).status == 200

    def change(name):
        return scrape(server, name)[name] - before[name]

    # The server takes a snapshot of an output that the worker is slow to let go of.
    assert change("tensorferry_copied_bytes_total") in (2 * MIB, 4 * MIB)
    eventually(lambda: change("tensorferry_arena_live_bytes") == MIB)
    server.run("del self.kept; return [text('')]")
    eventually(lambda: change("tensorferry_arena_live_bytes") == 0)
    machine = scrape(server, "nv_cpu_")
    assert 0 <= machine["nv_cpu_utilization"] <= 1
    assert 0 < machine["nv_cpu_memory_used_bytes"] < machine["nv_cpu_memory_total_bytes"]


def test_a_death_is_counted_and_takes_the_workers_metrics_with_it(server):
    server.evaluate(f"setattr(self, 'it', {FAMILY.format('lives', 'GAUGE')}.Metric())", "mortal")
    assert scrape(server, "lives") == {"lives": 0}
    assert server.ask("mortal/infer", script("os._exit(1)"))[0] == 503
    eventually(server.is_ready)
    assert server.count("tensorferry_worker_restarts_total", model="mortal") == 1
    assert server.count("nv_inference_request_failure", model="mortal", reason="BACKEND") == 1
    assert scrape(server, "lives") == {}


def test_workers_share_a_series_while_any_keeps_it(server):
    label = 'a"\\\n} é'
    create = f"self.it = {FAMILY.format('seen_total', 'COUNTER')}.Metric({{'k': {label!r}}})"
    code = f"{create}; self.it.increment(np.float32(1.5)); return [text(self.it.value())]"
    assert [server.run(code, model) for model in ("script", "other")] == ["1.5", "3.0"]
    for model in ("script", "other"):
        assert scrape(server, "seen", k=label) == {"seen_total": 3}
        server.run("del self.it; return [text('')]", model)
    assert scrape(server, "seen") == {}


def test_gauges_and_histograms(server):
    code = f"""
        self.gauge = {FAMILY.format("level", "GAUGE")}.Metric(labels={{}})
        self.gauge.set(float("-inf"))
        self.histogram = {FAMILY.format("sizes", "HISTOGRAM")}.Metric({{}}, [1, 2.5, np.inf])
        for value in (1, 2, 3): self.histogram.observe(value)
        return [text(self.gauge.value())]"""
    assert server.run(code) == "-inf"
    assert scrape(server, "level") == {"level": -math.inf}
    buckets = {"sizes_bucket 1": 1, "sizes_bucket 2.5": 2, "sizes_bucket +Inf": 3}
    assert scrape(server, "sizes") == buckets | {"sizes_sum": 6, "sizes_count": 3}


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (FAMILY.format("a b", "GAUGE"), "Invalid metric name"),
        (FAMILY.format("nv_inference_count", "GAUGE"), "the server's own"),
        (FAMILY.format("a", "GAUGE") + ".Metric({'1': 'x'})", "Invalid label name"),
        (FAMILY.format("a", "COUNTER") + ".Metric().increment(np.nan)", "monotonically"),
        (FAMILY.format("a", "HISTOGRAM") + ".Metric({}, [2, 1])", "strictly sorted"),
        (f"it = {FAMILY.format('a', 'GAUGE')}.Metric(); {FAMILY.format('a', 'COUNTER')}", "type"),
        (
            f"it = {FAMILY.format('b', 'HISTOGRAM')}.Metric({{}}, [1]); "
            + FAMILY.format("b_count", "GAUGE"),
            "histogram 'b'",
        ),
    ],
)
def test_a_metric_that_would_spoil_the_page_is_refused(server, code, cause):
    status, answer = server.ask("script/infer", script(code))
    assert status == 500 and "TritonModelException" in answer["error"] and cause in answer["error"]


def test_a_metric_works_with_no_server():
    metric = pb.MetricFamily("alone", "Help", pb.MetricFamily.GAUGE).Metric(labels={"k": "v"})
    metric.set(2)
    metric.increment(-0.5)
    assert metric.value() == 1.5


def test_log_settings_change_while_the_server_runs(server, client):
    def logged(level):
        word = f"{level}{time.monotonic_ns()}"
        server.evaluate(f"pb.Logger.log_{level}('{word}')")
        return "".join(line for line in server.log.splitlines() if word in line)

    assert re.match(r"W\d{4} \d\d:\d\d:\d\d\.\d{6} \d+ \S+:\d+\] \[script_0\] ", logged("warn"))
    assert not logged("verbose")
    before = client.get_log_settings()
    for wrong in ({"log_format": "xml"}, {"log_file": "elsewhere"}):
        with pytest.raises(InferenceServerException, match=r"log.f"):
            client.update_log_settings({"log_info": False} | wrong)
    assert client.get_log_settings() == before
    client.update_log_settings(
        {"log_verbose_level": 1, "log_warning": False, "log_format": "ISO8601"}
    )
    assert re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ I \d+ ", logged("verbose"))
    assert not logged("warn")
    client.update_log_settings(
        {"log_verbose_level": 0, "log_warning": True, "log_format": "default"}
    )
    assert client.get_log_settings() == before


def test_histograms_and_summaries_describe_the_times_that_requests_took(repository, serve):
    buckets = """model_metrics { metric_control { histogram_options { buckets: [40, 60000] }
        metric_identifier { family: "nv_inference_first_response_histogram_ms" } } }"""
    add_model(repository, "script")
    add_model(repository, "stream", SCRIPTED_CONFIG + DECOUPLED + buckets)
    settings = ["histogram_latencies=true", "summary_latencies=true", "counter_latencies=false"]
    settings.append("summary_quantiles=0.5:0.05,1:0.01")
    server = serve(*(f"--metrics-config={it}" for it in settings))
    for seconds in (0.05, 0.05, 0.3):
        server.run(f"time.sleep({seconds}); return [text('')]")
    send = "request.get_response_sender().send"
    server.stream(f"time.sleep(0.05); {send}(text('')); {send}(text(''), FINAL)")
    found = scrape(server, "", model="script", version="1")
    for name in ("request", "compute"):
        counts = [
            found[f"tensorferry_{name}_duration_seconds_bucket {it}"]
            for it in ("0.025", "60", "+Inf")
        ]
        assert counts == [0, 3, 3] and found[f"tensorferry_{name}_duration_seconds_sum"] > 0.4
    median, most = (found[f"nv_inference_request_summary_us {it}"] for it in ("0.5", "1"))
    assert 49_000 < median < most and most > 297_000
    assert found["nv_inference_queue_summary_us_count"] == 3
    assert "nv_inference_request_duration_us" not in found
    first = scrape(server, "nv_inference_first_response", model="stream", version="1")
    assert [it for name, it in first.items() if "bucket" in name] == [0, 1, 1]
