"""A model's own metrics. They can crash Triton, so they get a server of their own."""

import os

import pytest
from parity_support import both_serving, page, same
from support.serving import add_model, script


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    add_model(models := tmp_path_factory.mktemp("metrics") / "models", "script")
    with both_serving("metrics", models) as servers:
        yield servers


def test_custom_metrics(both):
    # After a metric's error Triton aborts, unless its worker runs ahead of it.
    for thread in os.listdir(f"/proc/{both.triton.process.pid}/task") if both.triton else []:
        os.sched_setscheduler(int(thread), os.SCHED_IDLE, os.sched_param(0))

    def step(code):
        """One to a request: Triton aborted on all of them in one."""
        request = script(f"found = {code}\nreturn [text(found)]")

        def result(server):
            status, answer = server.ask("script/infer", request)
            return answer["outputs"][0]["data"][0] if status == 200 else status

        return same(both, result)

    for name, more in (("counter", ""), ("gauge", ""), ("histogram", "buckets=[0.5, 2]")):
        kind, labels = f"pb.MetricFamily.{name.upper()}", {"b": "1", "a": 'x"y'}
        code = f"""
            self.{name}s = pb.MetricFamily(name="own_{name}", description="Help", kind={kind})
            self.{name} = self.{name}s.Metric(labels={labels}, {more})
            return [text("")]"""
        same(both, lambda it, code=code: it.run(code))
    right = "counter.increment(2) gauge.set(1.5) gauge.increment(-3) histogram.observe(0.5)"
    assert {step(f"self.{it}") for it in right.split()} == {"None"}
    wrong = "counter.increment(-1) counter.set(1) gauge.observe(1) histogram.value()"
    assert {step(f"self.{it}") for it in wrong.split()} == {500}
    assert [step(f"self.{it}.value()") for it in ("counter", "gauge")] == ["2.0", "-1.5"]
    assert len(same(both, lambda it: page(it, "own_"))) == 10
