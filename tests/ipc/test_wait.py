import os
import re
import signal
import threading
import time
from pathlib import Path

import pytest
from support import TIMEOUT, finish, start

import tensorferry as ferry


def channels(kind):
    """Something to wait for, the call that fills it, and the one that empties it."""
    if kind == "pipe":
        reader, writer = ferry.Pipe(False)
        return reader, writer.send, reader.recv
    if kind == "topic":
        subscription = (topic := ferry.Topic()).subscribe()
        return subscription, topic.publish, subscription.get
    queue = {
        "queue": ferry.Queue,
        "another arena": lambda: ferry.Queue(arena=ferry.Arena()),
        "simple": ferry.get_context().SimpleQueue,
    }[kind]()
    return queue, queue.put, queue.get


MIXTURES = [
    ["queue", "topic", "simple"],
    ["pipe", "pipe"],
    ["queue", "pipe", "topic", "another arena"],
    ["queue"] * 300,
]


@pytest.mark.parametrize("kinds", MIXTURES, ids=lambda kinds: " ".join(kinds[:4]))
def test_it_gives_just_those_that_another_process_has_filled(kinds):
    def fill():
        for turn in range(300):
            made[go.get() % len(made)][1](turn)

    made, go = [channels(kind) for kind in kinds], ferry.Queue()
    objects, child = [obj for obj, *_ in made], start("fork", fill)
    assert ferry.wait(objects, 0) == ferry.wait(objects, 0.01) == []
    for turn in range(300):
        go.put(turn)
        obj, _, take = made[turn % len(made)]
        assert ferry.wait(objects, TIMEOUT) == ferry.wait(iter(objects), 0) == [obj]
        assert take() == turn
    finish(child)
    for _, put, _ in made:
        put(0)
    assert ferry.wait(objects) == objects


@pytest.mark.parametrize("kinds", MIXTURES[:3], ids=" ".join)
def test_the_sender_wakes_it_and_not_a_timer(kinds):
    def sleeps():
        status = Path("/proc/thread-self/status").read_text()
        return int(re.findall(r"^voluntary_ctxt_switches:\s+(\d+)", status, re.MULTILINE)[0])

    made = [channels(kind) for kind in kinds]
    objects, before = [obj for obj, *_ in made], sleeps()
    assert ferry.wait(objects, 0.5) == []
    assert sleeps() - before < 30
    # A timer would end no sleep within 100 ms. One quick round shows that something else does.
    for obj, put, take in made:
        deadline = time.monotonic() + TIMEOUT
        while True:
            started = time.monotonic()
            threading.Timer(0.01, put, [1]).start()
            assert ferry.wait(objects, TIMEOUT) == [obj] and take() == 1
            if time.monotonic() - started < 0.09:
                break
            assert started < deadline


def test_a_dead_process_and_a_closed_pipe_are_ready(q):
    child = start("fork", time.sleep, TIMEOUT)
    ours, theirs = ferry.Pipe()
    threading.Timer(0.02, child.kill).start()
    assert ferry.wait([q, ours, child.sentinel], TIMEOUT) == [child.sentinel]
    threading.Timer(0.02, theirs.close).start()
    assert ferry.wait([q, ours], TIMEOUT) == [ours]


@pytest.mark.parametrize("kinds", MIXTURES[:3], ids=" ".join)
def test_ctrl_c_ends_it(kinds):
    made = [channels(kind) for kind in kinds]
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        ferry.wait([obj for obj, *_ in made], TIMEOUT)


def test_what_cannot_be_waited_for_is_refused(q):
    with pytest.raises(TypeError, match="cannot wait for <tensorferry"):
        ferry.wait([q, ferry.Topic()])
    with pytest.raises(ValueError, match="descriptor 99999 is not open"):
        ferry.wait([99999])
    q.close()
    with pytest.raises(ValueError, match="closed"):
        ferry.wait([q])


def test_closing_a_channel_ends_a_wait_for_it():
    subscription = ferry.Topic().subscribe()
    threading.Timer(0.02, subscription.close).start()
    with pytest.raises(ValueError, match="closed"):
        ferry.wait([subscription], TIMEOUT)
