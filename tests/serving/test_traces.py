"""Traces, as a collector reads them by OTLP's own schema."""

import contextlib
import http.server
import json
import socket
import threading

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support import eventually
from support.serving import Server, add_model, script, serve_command, serving
from tritonclient.utils import InferenceServerException

CHAIN = """platform: "ensemble"
input { name: "code" data_type: TYPE_STRING dims: 1 }
output { name: "text" data_type: TYPE_STRING dims: 1 }
ensemble_scheduling { step { model_name: "outer" model_version: -1
  input_map { key: "code" value: "code" } output_map { key: "text" value: "text" } } }
"""
CONTEXT = "return [text(request.trace().get_context())]"
CALL = f"""
code = pb.Tensor("code", np.array([{CONTEXT!r}], dtype=object))
call = pb.InferenceRequest(inputs=[code], requested_output_names=["text"], model_name="script" MORE)
return [call.exec()]
"""
PARENT = "00f067aa0ba902b7"


def header(number, flags="01"):
    return {"traceparent": f"00-{number:032x}-{PARENT}-{flags}", "tracestate": "a=b"}


class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.resource = {
                it.key: it.value.string_value for it in batch.resource.attributes
            }
            self.server.spans += [span for scope in batch.scope_spans for span in scope.spans]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def collector():
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as it:
        it.spans = []
        threading.Thread(target=it.serve_forever, args=(0.01,)).start()
        yield it
        it.shutdown()


def flags(port, *more):
    settings = [
        "mode=opentelemetry",
        "level=TIMESTAMPS",
        f"opentelemetry,url=127.0.0.1:{port}/v1/traces",
    ]
    return [f"--trace-config={it}" for it in (*settings, *more)]


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    models = tmp_path_factory.mktemp("traces") / "models"
    for name in ("script", "outer", "sampled"):
        add_model(models, name)
    add_model(models, "chain", CHAIN)
    more = ["rate=0", "opentelemetry,bsp_schedule_delay=10", "opentelemetry,resource=team=a=b"]
    with serving(models, *flags(collector.server_port, *more)) as server:
        yield server


def trace(collector, number, count):
    def spans():
        return {it.name: it for it in collector.spans if int.from_bytes(it.trace_id) == number}

    eventually(lambda: len(spans()) == count)
    return spans()


@pytest.mark.parametrize(("number", "more"), [(1, ""), (2, ", trace=request.trace()")])
def test_a_callers_trace_goes_on_through_an_ensemble_and_a_call(server, collector, number, more):
    _, answer = server.ask(
        "chain/infer", script(CALL.replace(" MORE", more), id="r"), header(number)
    )
    spans = trace(collector, number, 3)
    chain, outer, inner = spans["chain"], spans["outer"], spans["script"]
    parents = [it.parent_span_id for it in (chain, outer, inner)]
    assert parents == [bytes.fromhex(PARENT), chain.span_id, outer.span_id]
    context = {"traceparent": f"00-{number:032x}-{inner.span_id.hex()}-01", "tracestate": "a=b"}
    assert json.loads(answer["outputs"][0]["data"][0]) == context
    attributes = {it.key: it.value.string_value for it in outer.attributes}
    assert attributes == {"model_name": "outer", "model_version": "1", "request_id": "r"}
    (begun,) = outer.events
    assert outer.start_time_unix_nano <= begun.time_unix_nano <= inner.start_time_unix_nano
    assert {"service.name": "tensorferry", "team": "a=b"}.items() <= collector.resource.items()


def test_a_failure_over_grpc_is_an_error_in_its_span(server, collector):
    code = tritonclient.grpc.InferInput("code", [1], "BYTES")
    code.set_data_from_numpy(np.array(["1 / 0"], dtype=object))
    client = tritonclient.grpc.InferenceServerClient(server.grpc)
    with client, pytest.raises(InferenceServerException):
        client.infer("script", [code], headers=header(3))
    status = trace(collector, 3, 1)["script"].status
    assert status.code == status.STATUS_CODE_ERROR and "ZeroDivisionError" in status.message


def test_nothing_is_recorded_without_a_parent_that_is_sampled(server, collector):
    def context(headers):
        return server.ask("script/infer", script(CONTEXT), headers)[1]["outputs"][0]["data"][0]

    assert context({}) == context({"traceparent": "nonsense"}) == "None"
    assert json.loads(context(header(4, "00")))["traceparent"].endswith("-00")
    context(header(5))
    trace(collector, 5, 1)
    assert trace(collector, 4, 0) == {}


def test_a_models_settings_override_the_servers_until_they_are_cleared(server, collector):
    with tritonclient.http.InferenceServerClient(server.http) as client:
        settings = client.update_trace_settings("sampled", {"trace_rate": "3", "trace_count": "2"})
        assert (settings["trace_level"], settings["trace_rate"]) == (["TIMESTAMPS"], "3")
        traced = [server.run(CONTEXT, "sampled") != "None" for _ in range(10)]
        assert [index for index, it in enumerate(traced) if it] == [2, 5]
        eventually(
            lambda: (
                [it.parent_span_id for it in collector.spans if it.name == "sampled"] == [b""] * 2
            )
        )
        assert client.get_trace_settings("sampled")["trace_count"] == "0"
        for wrong in ({"trace_rate": "-1"}, {"trace_level": ["TENSORS"]}, {"trace_file": "/x"}):
            with pytest.raises(InferenceServerException):
                client.update_trace_settings("sampled", wrong)
        with pytest.raises(InferenceServerException, match="unknown model"):
            client.get_trace_settings("absent")
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        cleared = client.update_trace_settings("sampled", {"trace_rate": None, "trace_count": None})
        assert cleared == client.get_trace_settings()
        assert cleared.settings["trace_rate"].value == ["0"]


def test_the_last_spans_are_sent_when_the_server_stops(tmp_path, collector):
    add_model(tmp_path / "models", "script")
    with serving(
        tmp_path / "models",
        *flags(collector.server_port, "opentelemetry,bsp_schedule_delay=600000"),
    ) as server:
        server.ask("script/infer", script(CONTEXT), header(6))
    assert any(int.from_bytes(it.trace_id) == 6 for it in collector.spans)


@pytest.mark.parametrize("listens", [True, False], ids=["silent", "absent"])
def test_requests_go_on_without_a_collector(tmp_path, listens):
    add_model(tmp_path / "models", "script")
    small = ["rate=1", "opentelemetry,bsp_max_queue_size=4", "opentelemetry,bsp_schedule_delay=1"]
    with socket.socket() as collector, contextlib.ExitStack() as stack:
        collector.bind(("127.0.0.1", 0))
        if listens:
            collector.listen()
        command = serve_command(tmp_path / "models", *flags(collector.getsockname()[1], *small))
        server = stack.enter_context(Server(command, tmp_path / "log"))
        # If each waited for the export's ten seconds, the test would time out.
        assert all(server.run(CONTEXT) != "None" for _ in range(100))
        eventually(lambda: listens or "traces were not exported" in server.log)
        assert server.stop() == 0
