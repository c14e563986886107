"""What a model's `execute` may do, and what its clients then see."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import MIB, eventually
from support.serving import JSON_LENGTH, SCRIPTED_CONFIG, add_model, binary, script

BINARY = {"parameters": {"binary_data_output": True}}


def blob(server, code, data=b""):
    request = binary("data", "UINT8", [len(data)], data, **script(code), **BINARY)
    response = server.fetch("/v2/models/script/infer", *request)
    assert response.status == 200, response.data
    return response.data[int(response.getheader(JSON_LENGTH)) :]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("1 / 0", "'script_0', message: ZeroDivisionError: division by zero\n\nAt:\n  <string>(2)"),
        ("await asyncio.sleep(0); raise asyncio.CancelledError", "CancelledError"),
        ("return (text(''),)", "Expected a list in the execute return, found type"),
        ("return []", "Number of InferenceResponse objects do not match"),
        ("return [1]", "Expected an 'InferenceResponse' object"),
        ("return [None]", "dropped the request's response sender"),
        ("return None", "dropped the request's response sender"),
        ("return [blob(np.array([1j]))]", "NumPy dtype is not supported"),
        ("request.get_response_sender().send(flags=FINAL)", "before sending a response"),
    ],
)
def test_a_models_mistake_fails_its_request_with_the_cause(server, code, cause):
    status, answer = server.ask("script/infer", script(code))
    assert status == 500 and cause in answer["error"]


@pytest.mark.parametrize("dtype", ["U", ">U2", "T"])
def test_numpys_own_text_is_sent_as_utf8(server, dtype):
    if dtype == "T" and not hasattr(np.dtypes, "StringDType"):
        pytest.skip("NumPy 1 has no StringDType")
    code = f"return [pb.InferenceResponse([pb.Tensor('text', np.array(['é', 'bc'], '{dtype}'))])]"
    assert server.output(code) == ["é", "bc"]


def test_generate_gives_a_model_lists_and_objects_among_its_parameters(server):
    nested = {"stop": ["\n", "é"], "format": {"type": None, "of": [1.5, {}]}}
    body = {"code": "return [text(request.parameters())]", "tools": [], "top_k": None}
    body["parameters"] = nested | {"seed": None, "data": None, "n": 1}
    status, answer = server.ask("script/generate", body)
    assert status == 200 and json.loads(answer["text"]) == {"tools": [], **nested, "n": 1}


def test_no_line_end_of_unicode_cuts_an_event(server):
    sent = "é\u2028\u2029\x85\x1c\f"
    code = f"request.get_response_sender().send(text({sent!r}), FINAL)"
    body = server.fetch("/v2/models/stream/generate_stream", {"code": code}).data.decode()
    event, _ = body.splitlines()
    assert json.loads(event.removeprefix("data: "))["text"] == sent


def test_families_of_one_name_have_one_kind_and_the_first_description(server):
    server.run("""
        self.first = pb.MetricFamily("twice", "the first", pb.MetricFamily.COUNTER)
        return [text("")]""")
    code = 'pb.MetricFamily("twice", "", pb.MetricFamily.GAUGE)'
    assert "different type" in server.ask("stream/generate", {"code": code})[1]["error"]
    server.run("""
        self.second = pb.MetricFamily("twice", "the second", pb.MetricFamily.COUNTER).Metric()
        return [text("")]""")
    assert b"# HELP twice the first\n" in server.fetch("/metrics", address=server.metrics).data
    server.run("del self.first, self.second; return [text('')]")
    assert server.run(f"{code}; return [text('free')]") == "free"


def test_the_worker_looks_to_a_model_as_tritons_does(server):
    arguments = server.evaluate("self.args")
    folder = arguments.pop("model_repository")
    assert json.loads(arguments.pop("model_config")) == server.ask("script/config")[1]
    assert arguments == {
        "model_instance_kind": "CPU",
        "model_instance_name": "script_0",
        "model_instance_device_id": "0",
        "model_version": "1",
        "model_name": "script",
    }
    seen = "[__name__, pb.get_model_dir(), threading.current_thread().name, sys.argv]"
    assert server.evaluate(seen) == ["1.model", f"{folder}/1", "MainThread", [""]]


def test_an_async_execute_keeps_one_loop(server):
    code = "await asyncio.sleep(0); return [text(id(asyncio.get_running_loop()))]"
    assert server.run(code) == server.run(code)


def test_a_task_that_an_async_execute_leaves_behind_goes_on(repository, serve):
    add_model(repository, "script")
    server = serve()
    later = """
        async def answer(sender):
            await asyncio.sleep(0.01)
            sender.send(text(id(asyncio.get_running_loop())), FINAL)
        self.task = asyncio.create_task(answer(request.get_response_sender()))
    """
    now = "await asyncio.sleep(0); return [text(id(asyncio.get_running_loop()))]"
    assert server.run(now) == server.run(later) == server.run(now) == server.run(later)
    assert "ZeroDivisionError" in server.ask("script/infer", script("await (1 / 0)"))[1]["error"]


def test_a_sender_may_answer_after_execute_has_returned_but_only_once(server):
    late = """
        sender = request.get_response_sender()
        def answer():
            sender.send(text("late"))
            try:
                sender.send(text("again"))
            except pb.TritonModelException as error:
                self.refusal = str(error)
            sender.send(flags=FINAL)
        self.thread = threading.Timer(0.02, answer)
        self.thread.start()
    """
    assert server.run(late) == "late"
    assert "more than one response" in server.run("self.thread.join(); return [text(self.refusal)]")


def test_outputs_that_are_not_as_declared_pass_with_one_warning(repository, serve):
    add_model(repository, "script")
    server = serve()
    code = "return [pb.InferenceResponse([pb.Tensor(it, np.array(1.5)) for it in ('blob', 'z')])]"
    for _ in range(3):
        outputs = server.ask("script/infer", script(code))[1]["outputs"]
        assert outputs == [{"name": "blob", "datatype": "FP64", "shape": [], "data": [1.5]}]
    assert [server.log.count(f"output '{name}'") for name in ("blob", "z", "text")] == [1, 1, 1]


@pytest.mark.parametrize("rows", [3, 3000])
@pytest.mark.parametrize(
    "view", ["a.T", "a[1:]", "a[::-1, ::2]", "a.astype('>u2')", "a[1, 2, ...]"]
)
@pytest.mark.parametrize("wrap", ["pb.Tensor", "pb.Tensor.from_dlpack"])
def test_an_output_in_any_layout_arrives_in_row_major_order(server, rows, view, wrap):
    import numpy as np

    data = os.urandom(rows * 16)
    expected = eval(view, {"a": np.frombuffer(data, np.uint16).reshape(rows, 8)})
    code = f"""
        a = pb.get_input_tensor_by_name(request, "data").as_numpy().view(np.uint16).reshape(-1, 8)
        wrap = {wrap} if ({view}).dtype.isnative else pb.Tensor
        return [pb.InferenceResponse([wrap("blob", {view})])]
    """
    assert blob(server, code, data) == expected.astype("<u2").tobytes()


def test_a_large_input_that_comes_back_is_not_copied(server):
    copied = "__import__('tensorferry').default_arena().stats().copied_bytes"
    live = copied.replace("copied", "live")
    code = "return [blob(pb.get_input_tensor_by_name(request, 'data').as_numpy())]"

    def comes_back_uncopied():
        before, data = server.evaluate(copied), os.urandom(4 * MIB)
        assert blob(server, code, data) == data
        return server.evaluate(copied) == before

    # The server takes a snapshot of an output that the worker is slow to let go of.
    eventually(comes_back_uncopied)
    eventually(lambda: server.evaluate(live) == 0)


@pytest.mark.parametrize(
    "source", ["request.inputs()[0].as_numpy()", f"np.zeros({32 * MIB}, 'u1')"]
)
def test_what_a_model_writes_after_answering_does_not_reach_the_client(server, source):
    code = f"self.kept = {source}; return [blob(self.kept)]"
    request = binary("data", "UINT8", [32 * MIB], bytes(32 * MIB), **script(code), **BINARY)
    response = server.send("/v2/models/script/infer", *request).getresponse()
    server.run("self.kept[:] = 1; del self.kept; return [text('')]")
    assert response.read()[int(response.getheader(JSON_LENGTH)) :] == bytes(32 * MIB)


def test_a_tensor_that_the_model_made_in_the_arena_can_be_sent_again_and_again(server):
    code = f"""
        import tensorferry as ferry
        if not hasattr(self, "table"):
            self.table = ferry.share(np.full({MIB}, 7, np.uint8))
        return [blob(self.table)]
    """
    assert blob(server, code) == blob(server, code) == b"\7" * MIB
    server.run("del self.table; return [text('')]")


def test_a_200_mb_request_is_served_and_its_memory_goes_back(repository, serve):
    add_model(repository, "script")
    server, data = serve(), bytes(range(200)) * 1_000_000
    assert blob(server, "return [blob(request.inputs()[0].as_numpy())]", data) == data
    eventually(lambda: server.memory() < 100 * MIB)


def test_the_request_of_a_client_that_left_while_queued_never_starts(server, tmp_path):
    started, gate, ran = (tmp_path / it for it in ("started", "gate", "ran"))

    def cancelled():
        return server.count("nv_inference_request_failure", model="script", reason="CANCELED")

    before = cancelled()
    watch = f"""
        open('{started}', 'w').close()
        while not request.is_cancelled():
            time.sleep(0.005)
        open('{gate}', 'w').close()
        return [text('')]
    """
    running = server.send("/v2/models/script/infer", script(watch))
    eventually(started.exists)
    queued = server.send("/v2/models/script/infer", script(f"open('{ran}', 'w').close()"))
    # Connections are served in turn, so by this answer the server has the request.
    assert server.is_ready()
    queued.close()
    eventually(lambda: cancelled() == before + 1)
    running.close()
    assert server.run(f"return [text(os.path.exists('{gate}'))]") == "True"
    assert not ran.exists()


BATCHED = """
def execute(self, requests):
    shapes = [request.inputs()[0].shape() for request in requests]
    return [pb.InferenceResponse([pb.Tensor("shapes", np.array(shapes))]) for _ in requests]
"""


def batches(repository, serve, settings, shapes):
    ports = 'input { name: "x" data_type: TYPE_INT8 dims: -1 }'
    ports += 'output { name: "shapes" data_type: TYPE_INT64 dims: 2 }'
    add_model(repository, "batched", f"max_batch_size: 8 {ports} {settings}", BATCHED)
    server = serve()

    def ask(shape):
        request = binary("x", "INT8", shape, bytes(shape[0] * shape[1]))
        flat = server.ask("batched/infer", *request)[1]["outputs"][0]["data"]
        return list(zip(flat[::2], flat[1::2], strict=True))

    with ThreadPoolExecutor(len(shapes)) as pool:
        return server, list(pool.map(ask, shapes))


def test_dynamic_batching_waits_for_a_preferred_size(repository, serve):
    settings = (
        "dynamic_batching { preferred_batch_size: [6] max_queue_delay_microseconds: 60000000 }"
    )
    server, seen = batches(repository, serve, settings, [(2, 1)] * 6)
    assert seen == [[(2, 1)] * 3] * 6
    counters = ("exec_count", "request_success", "count")
    assert [server.count(f"nv_inference_{it}") for it in counters] == [2, 6, 12]


def test_a_batch_goes_when_its_delay_is_over_and_never_mixes_shapes(repository, serve):
    shapes = [(1, 1), (1, 2)] * 3
    _, seen = batches(
        repository, serve, "dynamic_batching { max_queue_delay_microseconds: 50000 }", shapes
    )
    assert [set(batch) for batch in seen] == [{shape} for shape in shapes]


def test_without_dynamic_batching_each_call_has_one_request(repository, serve):
    assert batches(repository, serve, "", [(1, 1)] * 6)[1] == [[(1, 1)]] * 6


def test_instances_work_side_by_side(repository, serve, tmp_path):
    add_model(
        repository, "script", SCRIPTED_CONFIG + "instance_group [{ count: 2 kind: KIND_CPU }]"
    )
    server = serve()
    meet = f"""
        name = self.args["model_instance_name"]
        open('{tmp_path}/' + name, 'w').close()
        wait_for('{tmp_path}/script_0_0'), wait_for('{tmp_path}/script_0_1')
        return [text(name)]
    """
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(server.run, [meet] * 2)) == ["script_0_0", "script_0_1"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_model_may_start_processes_of_its_own(server, method):
    code = f"""
        import multiprocessing
        with multiprocessing.get_context("{method}").Pool(1) as pool:
            return [text(pool.apply(pb.numpy_to_triton_type, [np.int8]))]
    """
    assert server.run(code) == "6"
