"""Threads, signals, finalizers and the end of the interpreter."""

import resource
import signal
import threading

import numpy as np
import pytest
from support import MIB, TIMEOUT, run_python

import tensorferry as ferry


def test_importing_loads_no_framework_and_starts_nothing():
    run_python("""
        import os, sys
        before = os.listdir("/proc/self/fd")
        import tensorferry
        assert not {"torch", "numpy"} & set(sys.modules)
        assert len(os.listdir("/proc/self/task")) == 1
        assert os.listdir("/proc/self/fd") == before
        assert "libcuda" not in open("/proc/self/maps").read()
    """)


def test_many_threads_deliver_each_message_once_and_in_order(arena):
    q, batches = ferry.Queue(8, arena), []

    def write(writer):
        for number in range(2000):
            q.put(np.array([writer, number]), timeout=TIMEOUT)

    def read():
        batches.append([tuple(q.get(timeout=TIMEOUT)) for _ in range(2000)])

    threads = [threading.Thread(target=write, args=(writer,)) for writer in range(4)]
    threads += [threading.Thread(target=read) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len({message for batch in batches for message in batch}) == 8000
    for batch in batches:
        assert sorted(batch) == sorted(batch, key=lambda message: message[0])


@pytest.mark.parametrize("waits_for", ["a message", "a place", "room"])
def test_ctrl_c_ends_a_blocked_call_and_loses_nothing(waits_for):
    q = ferry.Queue(1 if waits_for == "a place" else 0, ferry.Arena(4 * MIB))
    if waits_for != "a message":
        q.put(np.zeros(3 * MIB, "u1"))
    before = (q.qsize(), q.arena.stats().live_bytes)
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, signal.raise_signal, [signal.SIGUSR1]).start()
            q.get() if waits_for == "a message" else q.put(np.zeros(3 * MIB, "u1"))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (q.qsize(), q.arena.stats().live_bytes) == before


def test_finalizers_and_reducers_may_use_the_queue(q):
    class Talkative:
        def __reduce__(self):
            q.put("while pickling")
            return int, ()

        def __del__(self):
            q.put(np.ones(1))

    q.put([Talkative()])
    assert [q.get(), q.get(), q.get().tolist()] == ["while pickling", [0], [1]]


def test_the_interpreter_exits_cleanly_with_calls_and_tensors_outstanding():
    output = run_python("""
        import os, threading, numpy as np, torch, tensorferry as ferry
        idle, busy, last = ferry.Queue(), ferry.Queue(), ferry.Queue()
        held = ferry.share([torch.ones(3), np.ones(3)])

        def churn():
            while True:
                busy.put(np.ones(100_000))
                busy.get()

        class Late:
            def __del__(self, q=last, array=np.arange(3), write=os.write):
                q.put({"array": array})
                write(1, b"%d" % q.get()["array"][2])

        late = Late()
        threading.Thread(target=idle.get, daemon=True).start()
        threading.Thread(target=churn, daemon=True).start()
        import builtins
        builtins.late, late = late, None
    """)
    assert output == "2"


def test_a_waiting_reader_sleeps(q):
    before = resource.getrusage(resource.RUSAGE_THREAD)
    threading.Timer(1, q.put, [None]).start()
    q.get()
    after = resource.getrusage(resource.RUSAGE_THREAD)
    # Counted rather than timed: it neither polls often nor stays on the processor.
    assert 1 <= after.ru_nvcsw - before.ru_nvcsw < 200


def test_steady_traffic_causes_no_page_faults():
    run_python("""
        import resource, numpy as np, tensorferry as ferry
        q, array = ferry.Queue(), np.ones(100_000)

        def faults(rounds):
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
            for _ in range(rounds):
                q.put(array)
                q.get()
            return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

        assert faults(10) > 0
        assert faults(2000) < 20
    """)
