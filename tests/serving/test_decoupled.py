"""Models that stream: any number of responses, from anywhere, at the pace of each client."""

import queue
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from support import MIB, eventually
from support.grpc import scripted, summary
from support.serving import DECOUPLED, SCRIPTED_CONFIG, add_model, events

SENDER = "sender = request.get_response_sender()\n"
ERROR = "pb.InferenceResponse(error=pb.TritonError('oops', pb.TritonError.NOT_FOUND))"


def code(text):
    return SENDER + textwrap.dedent(text)


def converse(stub, *requests, **options):
    return [summary(it) for it in stub.ModelStreamInfer(iter(requests), **options)]


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_any_number_of_responses_arrive_in_order(server, stub, count):
    many = code(f"for it in range({count}): sender.send(text(it))\nsender.send(flags=FINAL)")
    words = [str(it) for it in range(count)]
    assert server.stream(many) == words
    responses = [("", word, False) for word in words]
    assert converse(stub, scripted(many)) == responses
    with_end = scripted(many, triton_enable_empty_final_response=True)
    assert converse(stub, with_end) == [*responses, ("", None, True)]


def test_the_last_response_may_carry_the_final_flag(stub):
    request = scripted(
        code("sender.send(text('a'), FINAL)"), triton_enable_empty_final_response=True
    )
    assert converse(stub, request) == [("", "a", True)]


def test_generate_wants_exactly_one_response(server):
    def generate(count):
        many = code(f"[sender.send(text('a')) for _ in range({count})]; sender.send(flags=FINAL)")
        return server.ask("stream/generate", {"code": many})

    assert generate(1)[1]["text"] == "a"
    for status, answer in (generate(0), generate(2)):
        assert status == 400 and "exactly 1 response" in answer["error"]


def test_requests_are_answered_out_of_order_after_execute_has_returned(stub):
    first = code("self.first = sender")
    second = code("""
        def answer():
            sender.send(text("second"), FINAL)
            time.sleep(0.05)
            self.__dict__.pop("first").send(text("first"), FINAL)
        threading.Thread(target=answer).start()
    """)
    answers = converse(stub, scripted(first, id="1"), scripted(second, id="2"))
    assert sorted(answers) == [("1", "first", True), ("2", "second", True)]


def test_many_threads_may_share_one_sender(server):
    shared = code("""
        def talk(name):
            for it in range(2000):
                sender.send(text(f"{name} {it}"))
        threads = [threading.Thread(target=talk, args=[name]) for name in "abcd"]
        [it.start() for it in threads], [it.join() for it in threads]
        sender.send(flags=FINAL)
    """)
    words = server.stream(shared)
    for name in "abcd":
        assert [it for it in words if it[0] == name] == [f"{name} {it}" for it in range(2000)]


def test_calls_of_an_async_execute_overlap(stub):
    first = code("self.go = asyncio.Event(); await self.go.wait(); sender.send(text('a'), FINAL)")
    second = code("await asyncio.sleep(0); self.go.set(); sender.send(text('b'), FINAL)")
    answers = converse(stub, scripted(first, "async_stream"), scripted(second, "async_stream"))
    assert sorted(answers) == [("", "a", True), ("", "b", True)]


def test_an_async_execute_may_use_tasks_timeouts_and_cancellation(server):
    busy = code("""
        never = asyncio.ensure_future(asyncio.sleep(100))
        never.cancel()
        outcomes = await asyncio.gather(
            never, asyncio.wait_for(asyncio.sleep(100), 0.01), asyncio.to_thread(abs, -1),
            return_exceptions=True,
        )
        sender.send(text([type(it).__name__ for it in outcomes]), FINAL)
    """)
    assert server.stream(busy, "async_stream") == ["['CancelledError', 'TimeoutError', 'int']"]


def test_a_stream_answers_models_that_are_not_decoupled_in_order(stub):
    slow = "threading.Timer(0.1, request.get_response_sender().send, [text('slow'), FINAL]).start()"
    requests = [
        scripted(slow, "script"),
        *(scripted(f"return [text({it})]", "script") for it in range(600)),
    ]
    assert [text for _, text, _ in converse(stub, *requests)] == ["slow", *map(str, range(600))]


MID_STREAM = code(f"sender.send(text('a')); sender.send({ERROR}); sender.send(text('b'), FINAL)")


def test_a_stream_goes_on_after_an_error(server, stub):
    assert [str(it) for it in server.stream(MID_STREAM)] == ["a", "oops", "b"]
    expected = [("", "a", False), ("", "error: oops", False), ("", "b", True)]
    assert converse(stub, scripted(MID_STREAM)) == expected


def test_with_triton_grpc_error_an_error_ends_the_stream_with_its_status(stub):
    responses = stub.ModelStreamInfer(
        iter([scripted(MID_STREAM)]), metadata=[("triton_grpc_error", "true")]
    )
    assert summary(next(responses)) == ("", "a", False)
    with pytest.raises(grpc.RpcError) as raised:
        next(responses)
    assert (raised.value.code(), raised.value.details()) == (grpc.StatusCode.NOT_FOUND, "oops")


@pytest.mark.parametrize("model", ["stream", "async_stream"])
@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("return []", "must return None"),
        ("pass", "without sending TRITONSERVER_RESPONSE_COMPLETE_FINAL"),
    ],
)
def test_a_stream_that_is_not_finished_ends_with_an_error(server, model, ending, cause):
    pause = "await asyncio.sleep(0); " * (model == "async_stream")
    word, error = server.stream(code(f"{pause}sender.send(text('a')); {ending}"), model)
    assert word == "a" and cause in str(error)


@pytest.mark.parametrize("busy", [False, True])
def test_a_sender_that_only_a_cycle_keeps_ends_its_stream_too(repository, serve, busy):
    add_model(repository, "stream", SCRIPTED_CONFIG + DECOUPLED)
    server = serve()
    cycle = code(f"""
        import gc, tensorferry._stub.worker as worker
        gc.disable()
        worker.MIN_GC_INTERVAL, worker.MAX_GC_INTERVAL = {(999, 0.05) if busy else (0.05, 999)}
        cycle = [sender]
        cycle.append(cycle)
    """)
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(server.stream, cycle)
        while busy and not stream.done():
            server.stream(code("sender.send(flags=FINAL)"))
    (error,) = stream.result()
    assert "dropped" in str(error)


def test_a_sender_refuses_more_after_final(server):
    server.stream(code("sender.send(flags=FINAL); self.closed = sender"))
    (error,) = server.stream("self.closed.send(text(''))")
    assert "Response sender has been closed" in str(error)


@pytest.mark.parametrize("size", [10, MIB])
@pytest.mark.parametrize("made", ["np.zeros(size, np.uint8)", "request.inputs()[1].as_numpy()"])
def test_an_array_may_be_reused_after_send(stub, size, made):
    request = scripted(
        code(f"""
        size = {size}
        array = {made}
        for it in range(20):
            array[:] = it
            sender.send(blob(array))
        sender.send(flags=FINAL)
    """)
    )
    request.inputs.add(name="data", datatype="UINT8", shape=[size]).contents.uint_contents[:] = (
        bytes(size)
    )
    frames = [
        it.infer_response.raw_output_contents[0] for it in stub.ModelStreamInfer(iter([request]))
    ]
    assert frames == [bytes([it]) * size for it in range(20)]


# Counts its frames in a file. It notes when the client has left, and that `send` then still works.
FLOOD = """
{kind}def flood():
    frame = text("x" * 250_000)
    with open("{folder}/sent", "ab", buffering=0) as sent:
        while not sender.is_cancelled():
            sender.send(frame)
            sent.write(b".")
            {pause}
    sender.send(frame)
    sender.send(flags=FINAL)
    open("{folder}/left", "w").close()
{start}
"""
FLOODS = {
    "stream": {"kind": "", "pause": "", "start": "threading.Thread(target=flood).start()"},
    "async_stream": {
        "kind": "async ",
        "pause": "await asyncio.sleep(0)",
        "start": "await asyncio.gather(flood())",
    },
}


def frames_once_stalled(file):
    eventually(file.exists)
    counts = [-1, 0]
    while counts[-1] != counts[-2] or not counts[-1]:
        time.sleep(0.15)
        counts.append(file.stat().st_size)
        assert counts[-1] < 400, "100 MB went to a client that does not read"
    return counts[-1]


@pytest.mark.parametrize("model", FLOODS)
@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_a_client_that_stops_reading_stalls_only_its_own_sender(
    server, stub, tmp_path, model, transport
):
    flood = code(FLOOD.format(folder=tmp_path, **FLOODS[model]))
    if transport == "http":
        connection = server.open_stream(flood, model)
        responses, leave = events(connection.getresponse()), connection.close
    else:
        requests = queue.Queue()
        requests.put(scripted(flood, model))
        responses = stub.ModelStreamInfer(iter(requests.get, None))
        leave = lambda: (responses.cancel(), requests.put(None))  # noqa: E731
    stalled_at = frames_once_stalled(tmp_path / "sent")
    pause = "await asyncio.sleep(0); " * (model == "async_stream")
    assert server.stream(code(f"{pause}sender.send(text('other'), FINAL)"), model) == ["other"]
    for _ in range(stalled_at + 5):
        next(responses)
    leave()
    eventually((tmp_path / "left").exists)


def test_memory_and_descriptors_level_off_over_many_streams(server, stub):
    def usage():
        many = code("[sender.send(text(it)) for it in range(20)]; sender.send(flags=FINAL)")
        assert len(converse(stub, *[scripted(many)] * 1000)) == 20_000
        own = "len(os.listdir('/proc/self/fd')), open('/proc/self/statm').read().split()[1]"
        descriptors, pages = eval(server.stream(code(f"sender.send(text(({own})), FINAL)"))[0])
        return descriptors, int(pages) * 4096 + server.memory("RssAnon")

    (descriptors, memory), _, (descriptors_later, memory_later) = usage(), usage(), usage()
    assert descriptors_later == descriptors and memory_later < memory + 16 * MIB
