"""Children of every start method: what they share, and what their death leaves behind."""

import multiprocessing
import os
import queue
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support import TIMEOUT, descriptors, eventually, finish, kill, run_python, start

import tensorferry as ferry


def send_many(q, then_die):
    for number in range(200):
        q.put(np.full(1000, number))
    if then_die:
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("then_die", [False, True])
def test_what_was_put_outlives_its_sender(method, q, arena, then_die):
    start(method, send_many, q, then_die).join()
    assert all((q.get_nowait() == number).all() for number in range(200))
    stats = arena.stats()
    assert (stats.live_bytes, stats.copied_bytes, stats.members) == (0, 200 * 8000, 1)


def relay(inbox, outbox):
    outbox.put(inbox.get()[1:], copy=False)


def overwrite(inbox):
    inbox.get()[:] = 7


def test_a_slice_is_relayed_past_a_process_that_has_gone(method, arena):
    first, second = ferry.Queue(arena=arena), ferry.Queue(arena=arena)
    array = ferry.share(np.zeros(5), arena)
    first.put(array[2:])
    finish(start(method, relay, first, second))
    finish(start(method, overwrite, second))
    assert array.tolist() == [0, 0, 0, 7, 7]
    del array
    assert arena.stats().live_bytes == 0


def answer_with_a_new_queue(requests):
    reply, arena = requests.get()
    own = ferry.Queue(arena=arena)
    own.put("from a queue that its maker never sees again")
    reply.put(own)


def test_queues_travel_through_queues(method, q, arena):
    reply = ferry.Queue(arena=arena)
    q.put((reply, arena))
    finish(start(method, answer_with_a_new_queue, q))
    assert reply.get_nowait().get_nowait().startswith("from a queue")


def send_from_the_default_arena(q):
    q.put(ferry.empty(3), copy=False)


def test_a_child_shares_the_default_arena(method):
    q = ferry.Queue()
    finish(start(method, send_from_the_default_arena, q))
    assert q.get_nowait().shape == (3,)


def fill(arguments):
    for array in arguments["arrays"]:
        np.asarray(array)[:] = 1
    assert arguments["arena"].stats().members == 2


def test_arena_tensors_stay_shared_as_process_arguments(method, arena):
    arrays = ferry.share([np.zeros(2), np.zeros(2, ">i2"), ferry.from_dlpack(np.zeros(2))], arena)
    private = np.zeros(2)
    finish(start(method, fill, {"arrays": [*arrays, private], "arena": arena}))
    assert [np.asarray(array).tolist() for array in arrays] == [[1, 1]] * 3
    assert private.tolist() == [0, 0]


def check_later(array, go):
    go.get()
    assert (array == 5).all()


def test_an_argument_is_held_for_the_child_from_the_start(method, arena, q):
    array = ferry.share(np.full(1000, 5), arena)
    child = start(method, check_later, array, q)
    del array
    ferry.share(np.zeros(1000), arena)
    q.put(None)
    finish(child)
    assert arena.stats().live_bytes == 0


def test_a_child_killed_before_it_starts_leaks_nothing(method, arena, q):
    finish(start(method, os.getpid))
    before = descriptors()
    child = start(method, check_later, ferry.share(np.ones(1000), arena), q)
    kill(child)
    eventually(lambda: arena.stats().live_bytes == 0)
    child.close()
    assert descriptors() <= before


def test_a_pool_takes_queues_in_its_initializer(method, q):
    with multiprocessing.get_context(method).Pool(2, send_many, (q, False)):
        assert sum(q.get(timeout=TIMEOUT)[0] for _ in range(400)) == 2 * sum(range(200))


def test_a_member_lives_as_long_as_its_process_and_no_longer(arena, q):
    def outlived_by_its_child():
        held = ferry.empty(100, "uint8", arena=arena)
        os.closerange(3, 1000)
        sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
        q.put(sleeper.pid)
        time.sleep(TIMEOUT)
        return held

    child = start("fork", outlived_by_its_child)
    sleeper = q.get(timeout=TIMEOUT)
    assert (arena.stats().members, arena.stats().live_bytes) == (2, 100)
    kill(child)
    assert (arena.stats().members, arena.stats().live_bytes) == (1, 0)
    os.kill(sleeper, signal.SIGKILL)


def test_the_dead_are_reaped_before_an_allocation_fails():
    arena = ferry.Arena(1 << 20)
    q = ferry.Queue(arena=arena)

    def hoard():
        held = ferry.empty(900_000, "uint8", arena=arena)
        q.put(held.nbytes)
        time.sleep(TIMEOUT)

    child = start("fork", hoard)
    nbytes = q.get(timeout=TIMEOUT)
    with pytest.raises(ferry.ArenaFullError, match=f"pid {child.pid} holds"):
        ferry.empty(nbytes, "uint8", arena=arena)
    kill(child)
    assert ferry.empty(nbytes, "uint8", arena=arena).nbytes == nbytes


def echo(inbox, outbox):
    while True:
        outbox.put(inbox.get())


def test_stopping_and_killing_readers_holds_up_no_one_for_good(arena):
    work, results = ferry.Queue(arena=arena), ferry.Queue(arena=arena)
    readers = [start("fork", echo, work, results) for _ in range(4)]
    chance = random.Random(0)
    for victim in readers[:3]:
        for number in range(2000):
            work.put(np.full(10, number))
        os.kill(victim.pid, signal.SIGSTOP)
        with pytest.raises(queue.Empty):
            while True:
                assert len(set(results.get(timeout=0.02))) == 1
        os.kill(victim.pid, chance.choice([signal.SIGKILL, signal.SIGCONT]))
        work.put("through")
        while not isinstance(results.get(timeout=TIMEOUT), str):
            pass


def test_forking_while_other_threads_use_the_arena(arena, q):
    stop = threading.Event()

    def churn():
        while not stop.is_set():
            q.put(np.ones(50_000))
            q.get()

    threads = [threading.Thread(target=churn) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(30):
            finish(start("fork", ferry.share, np.ones(10), arena))
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert arena.stats().live_bytes == 0


def test_killing_everyone_leaves_nothing_behind():
    run_python("""
        import os, signal, tempfile, numpy as np, tensorferry as ferry
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for _ in range(50):
            ready, told = os.pipe()
            if (leader := os.fork()) == 0:
                os.setsid()
                q = ferry.Queue()
                q.put(np.ones(1 << 18))
                if os.fork() == 0:
                    held = q.get()
                    files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in range(3, 20)]
                    files += [it.split()[-1] for it in open("/proc/self/maps") if " rw-s " in it]
                    places = ("/dev/shm", tempfile.gettempdir())
                    named = [it for it in files if it.startswith(places)]
                    os.write(told, repr(named).encode())
                signal.pause()
            os.close(told)
            # Memory with no name in any file system is freed with its last user.
            assert os.read(ready, 1000) == b"[]"
            os.killpg(leader, signal.SIGKILL)
            assert os.read(ready, 1) == b""
            os.close(ready)
    """)
