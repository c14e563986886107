import multiprocessing
import multiprocessing.connection
import os
import pickle
import select
import signal
import threading
import time

import numpy as np
import pytest
from support import MIB, TIMEOUT, descriptors, eventually, finish, kill, start

import tensorferry as ferry


def is_readable(end):
    return bool(select.select([end], [], [], 0)[0])


def double(end):
    while (message := end.recv()) is not None:
        end.send(message * 2)


def send_and_die(end, count):
    for number in range(count):
        end.send(np.full(1000, number))
    os.kill(os.getpid(), signal.SIGKILL)


def double_on_the_end_from(source):
    double(source.get())


def test_arrays_go_both_ways_through_the_arena(method, arena):
    ours, theirs = ferry.Pipe(arena=arena)
    assert isinstance(ours, multiprocessing.connection.Connection)
    child = start(method, double, theirs)
    ours.send(np.ones(MIB, np.uint8))
    assert (ours.recv() == 2).all()
    assert arena.stats().copied_bytes == 2 * MIB
    ours.send(None)
    finish(child)


def test_what_was_sent_arrives_after_the_senders_death_and_then_the_end(method, arena):
    ours, theirs = ferry.Pipe(False, arena)
    child = start(method, send_and_die, theirs, 500)
    theirs.close()
    child.join(TIMEOUT)
    assert [ours.recv()[-1] for _ in range(500)] == list(range(500))
    for _ in range(2):
        assert ours.poll() and is_readable(ours)
        with pytest.raises(EOFError):
            ours.recv()
    assert arena.stats().live_bytes == 0


def test_a_reader_that_waits_learns_of_the_last_copys_end():
    ours, theirs = ferry.Pipe()
    children = [start("fork", time.sleep, TIMEOUT) for _ in range(2)]
    theirs.close()
    kill(children[0])
    assert not ours.poll(0.05)
    threading.Timer(0.05, children[1].kill).start()
    with pytest.raises(EOFError):
        ours.recv()
    with pytest.raises(BrokenPipeError):
        ours.send(1)


def test_the_descriptor_is_readable_exactly_while_there_is_a_message():
    ours, theirs = ferry.Pipe()
    for count in (1, 3, 1000):
        assert not is_readable(ours) and not ours.poll()
        for number in range(count):
            theirs.send(number)
        for number in range(count):
            assert multiprocessing.connection.wait([ours, theirs], 0) == [ours]
            assert ours.recv() == number


def test_a_selecting_reader_is_never_misled_by_senders_that_race():
    def send(name):
        for number in range(3000):
            theirs.send((name, number))

    ours, theirs = ferry.Pipe(False)
    children, received = [start("fork", send, name) for name in range(2)], [[], []]
    for _ in range(6000):
        assert select.select([ours], [], [], TIMEOUT)[0] and ours.poll()
        name, number = ours.recv()
        received[name].append(number)
    for child in children:
        finish(child)
    assert received == [list(range(3000))] * 2 and not is_readable(ours)


@pytest.mark.parametrize("pipe", [multiprocessing.Pipe, ferry.Pipe])
def test_bytes_and_errors_are_as_in_multiprocessing(pipe):
    reader, writer = pipe(False)
    assert (reader.readable, reader.writable, writer.readable) == (True, False, False)
    writer.send_bytes(b"abcdef", 1, 3)
    writer.send_bytes(b"")
    writer.send_bytes(np.arange(2, dtype=np.int32))
    writer.send_bytes(pickle.dumps({"a": 1}))
    writer.send([1, np.ones(2)])
    writer.send_bytes(b"too long")
    writer.send_bytes(b"too long")
    assert (reader.recv_bytes(), reader.recv_bytes()) == (b"bcd", b"")
    assert reader.recv_bytes_into(numbers := np.zeros(3, np.int32), 4) == 8
    assert numbers.tolist() == [0, 0, 1]
    assert reader.recv() == {"a": 1}
    assert pickle.loads(reader.recv_bytes())[1].tolist() == [1, 1]
    with pytest.raises(multiprocessing.BufferTooShort):
        reader.recv_bytes_into(bytearray(2))
    for call, text in [
        (lambda: reader.send(1), "read-only"),
        (writer.recv, "write-only"),
        (lambda: reader.recv_bytes(2), "bad message length"),
        (reader.recv, "closed"),
        (reader.fileno, "closed"),
    ]:
        with pytest.raises(OSError, match=text):
            call()


@pytest.mark.parametrize("carrier", [ferry.Queue, multiprocessing.get_context("spawn").Queue])
def test_an_end_travels_through_a_queue(carrier):
    source, (ours, theirs) = carrier(), ferry.Pipe()
    child = start("spawn", double_on_the_end_from, source)
    source.put(theirs)
    ours.send(21)
    assert ours.recv() == 42
    theirs.close()
    ours.send(None)
    finish(child)
    with pytest.raises(EOFError):
        ours.recv()
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(ours)


def test_a_sender_waits_for_a_slow_reader_and_stops_when_that_closes(arena):
    def send():
        with pytest.raises(BrokenPipeError):
            while True:
                writer.send(np.ones(MIB, np.uint8))
                sent.append(1)

    (reader, writer), sent = ferry.Pipe(False, arena), []
    (sender := threading.Thread(target=send)).start()
    eventually(lambda: len(sent) >= 15)
    for _ in range(100):
        reader.recv()
        assert arena.stats().live_bytes <= 22 * MIB
    reader.close()
    sender.join(TIMEOUT)
    assert not sender.is_alive()


def test_a_message_arrives_although_the_arena_is_full():
    arena = ferry.Arena(4 * MIB)
    ours, theirs = ferry.Pipe(arena=arena)
    _kept = ferry.empty(3 * MIB, "uint8", arena=arena)
    theirs.send(np.ones(2 * MIB, np.uint8))
    assert ours.recv().sum() == 2 * MIB


def test_callers_of_one_key_are_paired_in_turn(arena):
    def speak():
        send_and_die(arena.pipe("control"), 2)

    start("fork", speak).join(TIMEOUT)
    second, third, fourth = (arena.pipe("control") for _ in range(3))
    assert [second.recv()[0], second.recv()[0]] == [0, 1]
    with pytest.raises(EOFError):
        second.recv()
    fourth.send("hello")
    assert third.recv() == "hello"
    fourth.close()
    with pytest.raises(EOFError):
        third.recv()


def test_dropped_ends_leave_nothing(arena, no_gc):
    before = descriptors()
    ours, theirs = ferry.Pipe(arena=arena)
    ours.send(np.ones(100))
    del ours, theirs
    assert (descriptors(), arena.stats().live_bytes) == (before, 0)


def test_bytes_and_arrays_larger_than_the_arena_arrive():
    ours, theirs = ferry.Pipe(arena=ferry.Arena(MIB))
    theirs.send_bytes(bytes(2 * MIB))
    theirs.send_bytes(pickle.dumps(bytes(2 * MIB)))
    theirs.send(np.ones(2 * MIB, np.uint8))
    assert ours.recv_bytes() == ours.recv() == bytes(2 * MIB)
    assert ours.recv().sum() == 2 * MIB


@pytest.mark.parametrize("call", [lambda end: end.recv(), lambda end: end.send(1)])
def test_what_a_closed_end_left_unread_is_freed(arena, call):
    ours, theirs = ferry.Pipe(arena=arena)
    ours.send(np.ones(100))
    theirs.close()
    with pytest.raises((EOFError, BrokenPipeError)):
        call(ours)
    assert arena.stats().live_bytes == 0


def test_an_end_in_a_queue_that_is_closed_unread_is_closed(arena, q):
    ours, theirs = ferry.Pipe(arena=arena)
    q.put(theirs)
    theirs.close()
    assert not ours.poll()
    q.close()
    assert ours.poll()


def test_wait_is_right_when_a_kill_has_left_the_descriptor_wrong():
    ours, theirs = ferry.Pipe()
    os.write(theirs.fileno(), b"!")
    assert ferry.wait([ours], 0) == [] and not is_readable(ours)
    theirs.send(1)
    os.read(ours.fileno(), 1)
    assert ferry.wait([ours], 0) == [ours]
