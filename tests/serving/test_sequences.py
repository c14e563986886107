"""Sequence batching, and requests that a model reschedules."""

import contextlib
import json
import os
import signal

import numpy as np
import pytest
import tritonclient.grpc
from support import MIB, eventually
from support.scheduling import (
    ITERATIVE,
    PORTS,
    WITNESS,
    WITNESSES,
    Line,
    answer,
    fails,
)
from support.serving import DECOUPLED, SCRIPTED_CONFIG, add_model, events, script

NOT_STARTED = "must specify the START flag"


@pytest.fixture
def line(scheduled, tmp_path):
    return lambda model: Line(scheduled, model, tmp_path)


def column(seen, name):
    return [request[name] for request in seen["batch"]]


def test_control_inputs_say_where_a_request_stands(line):
    direct = line("direct")
    seen = [direct.ask(sequence_id=2**63, **it) for it in ({"start": True}, {}, {"end": True})]
    assert [(it["flags"], it["START"], it["END"]) for it in seen] == [
        (1, "float32 [[1.0]]", "int32 [[5]]"),
        (0, "float32 [[0.0]]", "int32 [[5]]"),
        (2, "float32 [[0.0]]", "int32 [[6]]"),
    ]
    assert {(it["READY"], it["ID"]) for it in seen} == {("bool [[True]]", f"uint64 [[{2**63}]]")}
    assert fails(direct.ask(sequence_id=2**63), 400, NOT_STARTED)


def test_a_request_that_is_in_no_sequence_is_refused(line):
    assert fails(line("direct").ask(start=True), 400, "non-zero or non-empty correlation ID")
    assert fails(line("direct").ask(sequence_id=9), 400, NOT_STARTED)
    assert fails(line("direct").ask(sequence_id="a", start=True), 400, "does not fit")
    assert fails(line("named").ask(sequence_id=1, start=True), 400, "does not fit")


def test_a_direct_sequence_keeps_its_slot_and_the_next_waits_for_a_free_one(line):
    direct = line("direct")
    for number in (1, 2, 3):
        direct.ask(sequence_id=number, start=True)
    fourth = direct.queue(sequence_id=4, start=True, end=True)
    seen = direct.ask(sequence_id=3, data=[7, 8], end=True)
    assert column(seen, "READY") == ["bool [[False]]", "bool [[False]]", "bool [[True]]"]
    assert column(seen, "data") == ["uint8 [[0, 0]]", "uint8 [[0, 0]]", "uint8 [[7, 8]]"]
    assert column(answer(fourth), "sequence") == [0, 0, 4]
    with direct.held(sequence_id=1) as first:
        waiting = [direct.queue(sequence_id=number, end=True) for number in (2, 1)]
    assert column(answer(first), "sequence") == [1]
    assert [column(answer(it), "sequence") for it in waiting] == [[1, 2], [1, 2]]


def test_the_oldest_requests_are_batched_but_never_two_of_one_sequence(line):
    oldest = line("oldest")
    with oldest.held("a", sequence_id=1, start=True) as first:
        waiting = [
            oldest.queue("b", sequence_id=2, start=True),
            oldest.queue("c", sequence_id=2, end=True),
            oldest.queue("d", sequence_id=1, end=True),
        ]
    batches = [column(answer(it), "id") for it in (first, *waiting)]
    assert batches == [["a"], ["b", "d"], ["c"], ["b", "d"]]


def test_a_sequence_stays_with_its_instance_while_another_is_idle(line):
    named = line("named")
    with named.held(sequence_id="é", start=True) as first:
        second = named.queue(sequence_id="é", end=True)
        other = named.ask(sequence_id="other", start=True, end=True)
    assert answer(first)["instance"] == answer(second)["instance"] != other["instance"]
    assert other["ID"] == "object [b'other']"


def test_an_idle_sequence_gives_up_its_slot_but_a_busy_one_does_not(line):
    forgetful = line("forgetful")
    with forgetful.held(sequence_id=1, start=True) as first:
        second = forgetful.queue(sequence_id=2, start=True, end=True)
        third = forgetful.queue(sequence_id=1)
    answer(first), answer(third)
    assert [it["sequence"] for (it,) in answer(second)["batches"][-3:]] == [1, 1, 2]
    assert fails(forgetful.ask(sequence_id=1), 400, NOT_STARTED)


def test_no_request_runs_after_an_earlier_one_of_its_sequence_was_cancelled(line):
    oldest = line("oldest")
    with oldest.held(sequence_id=1, start=True) as first:
        second, third = oldest.queue(sequence_id=1), oldest.queue(sequence_id=1)
        second.close()
        assert "an earlier request of the sequence was cancelled" in answer(third)[1]
    assert answer(first)["flags"] == 1
    assert fails(oldest.ask(sequence_id=1), 400, NOT_STARTED)


def test_a_dead_worker_takes_its_sequences_with_it_and_no_others(line):
    named = line("named")
    named.ask(sequence_id="lives", start=True)
    with named.held(sequence_id="dies", start=True) as first:
        second = named.queue(sequence_id="dies")
        unbegun = named.queue(sequence_id="waits", start=True, end=True)
        os.kill(first.pid, signal.SIGKILL)
        assert all(fails(answer(it), 503, "SIGKILL") for it in (first, second))
    assert fails(named.ask(sequence_id="dies"), 400, NOT_STARTED)
    assert answer(unbegun)["sequence"] == "waits"
    assert named.ask(sequence_id="lives", end=True)["flags"] == 2


def test_a_sequence_ends_where_it_began_when_its_model_is_reloaded(repository, serve, tmp_path):
    folder = add_model(repository, "oldest", PORTS + WITNESSES["oldest"], WITNESS)
    server = serve("--model-control-mode=explicit", "--load-model=*")
    oldest = Line(server, "oldest", tmp_path)
    oldest.ask("first", sequence_id=1, start=True)
    oldest.ask(sequence_id=3, start=True)
    (old,) = server.children()
    with (folder / "1/model.py").open("a") as file:
        file.write("# Changed.\n")
    assert server.ask("/v2/repository/models/oldest/load", b"")[0] == 200
    assert len(oldest.ask(sequence_id=2, start=True)["batches"]) == 1
    # One that starts over is a new one.
    assert len(oldest.ask(sequence_id=3, start=True)["batches"]) == 2
    assert len(oldest.ask(sequence_id=3, end=True)["batches"]) == 3
    assert fails(oldest.ask(sequence_id=3), 400, "START")
    assert oldest.ask(sequence_id=1, end=True)["batches"][0][0]["id"] == "first"
    eventually(lambda: not os.path.exists(f"/proc/{old}"))


@pytest.mark.parametrize("size", [1, MIB])
def test_a_rescheduled_request_comes_back_with_its_inputs_unspoilt(scheduled, size):
    gate = tritonclient.grpc.InferInput("gate", [1], "BYTES")
    data = tritonclient.grpc.InferInput("data", [size], "UINT8")
    gate.set_data_from_numpy(np.array([""], object))
    data.set_data_from_numpy(np.full(size, 3, np.uint8))
    with tritonclient.grpc.InferenceServerClient(scheduled.grpc) as client:
        rounds = client.infer("again", [gate, data]).as_numpy("text").item()
    assert json.loads(rounds) == [[1, 3], [0, 3], [0, 3]]


def tokens(server, count, gate=""):
    body = {"gate": str(gate), "data": count}
    return contextlib.closing(server.send("/v2/models/tokens/generate_stream", body))


def test_a_stream_goes_on_over_the_calls(scheduled):
    with tokens(scheduled, 3) as connection:
        assert list(events(connection.getresponse())) == ["[1, 3]", "[0, 3]", "[0, 3]"]


def test_a_model_sees_that_the_client_left_and_cannot_reschedule_for_ever(scheduled, tmp_path):
    with tokens(scheduled, 255, tmp_path / "seen") as connection:
        response = connection.getresponse()
        assert next(events(response)) == "[1, 255]"
        response.close()
    # There is one slot.
    with tokens(scheduled, 1) as connection:
        assert list(events(connection.getresponse())) == ["[1, 1]"]
    assert (tmp_path / "seen").exists()


AGAIN = "request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)"


def test_rescheduling_needs_an_iterative_sequence(scheduled):
    status, body = scheduled.ask("script/infer", script(AGAIN))
    assert status == 500 and "not configured to handle such a flag" in body["error"]


def test_a_sender_outlives_a_round_and_a_response_ends_the_rounds(repository, serve):
    add_model(repository, "script", SCRIPTED_CONFIG + ITERATIVE)
    add_model(repository, "stream", SCRIPTED_CONFIG + ITERATIVE + DECOUPLED)
    server = serve()
    keeps_the_first = f"""
        if request.flags():
            self.sender = request.get_response_sender()
            return {AGAIN}
        self.sender.send(text("late"), FINAL)
    """
    assert server.stream(keeps_the_first) == ["late"]
    (error,) = server.stream(f"{AGAIN}; 1 / 0")
    assert "ZeroDivisionError" in str(error)
    status, body = server.ask("script/infer", script(f"{AGAIN}; return [text('')]"))
    assert status == 500 and "Expected a None object" in body["error"]
    assert server.run("return [text('free')]") == "free"
    assert server.stop() == 0 and "did not finalize" not in server.log
