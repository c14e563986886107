"""`Executor`, with real workers and real kills."""

import asyncio
import concurrent.futures as standard
import contextlib
import multiprocessing
import os
import pickle
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest
from support import MIB, TIMEOUT, descriptors, eventually, finish, is_alive, run_python, start
from support.workers import assert_no_orphans, die, double, fill

import tensorferry as ferry


def executor(size=1, method="fork", arena=None, **options):
    return ferry.Executor(size, ferry.get_context(method, arena), **options)


def call(pool, fn, *args):
    return pool.submit(fn, *args).result(TIMEOUT)


def occupy(pool, arena=None):
    """A task that is running, and the queue whose next message it returns."""
    began, gate = ferry.Queue(arena=arena), ferry.Queue(arena=arena)
    future = pool.submit(wait_at, began, gate)
    began.get(timeout=TIMEOUT)
    return future, gate


def wait_at(began, gate):
    began.put(None)
    return gate.get()


def test_arguments_and_results_travel_by_the_arena(method, arena):
    shared = ferry.empty(4, "int64", arena=arena).numpy()
    with executor(2, method, arena) as pool:
        call(pool, fill, shared, 7)
        assert (shared.tolist(), arena.stats().copied_bytes) == ([7] * 4, 0)
        result = pool.submit(double, value=np.ones(MIB, "uint8")).result()
        assert (set(result), arena.stats().copied_bytes) == ({2}, 2 * MIB)
        for chunksize in (1, 3):
            powers = pool.map(pow, range(7), [2] * 9, chunksize=chunksize)
            assert list(powers) == [0, 1, 4, 9, 16, 25, 36]
    assert (set(result), multiprocessing.active_children()) == ({2}, [])


def test_futures_are_of_both_kinds():
    with executor(2) as pool:
        slow, gate = occupy(pool)
        quick, failing = pool.submit(double, 1), pool.submit(double, None)
        assert standard.wait([slow, quick], return_when="FIRST_COMPLETED").done == {quick}
        assert standard.wait([slow, failing], return_when="FIRST_EXCEPTION").done == {failing}
        assert (slow.running(), slow.done(), quick.value()) == (True, False, 2)
        assert (quick.exception(), type(failing.exception())) == (None, TypeError)
        with pytest.raises(TimeoutError):
            slow.result(0.01)
        later = slow.then(lambda it: (it.done(), it.exception(0), it.result(0) + 1))
        gate.put(10)
        assert set(standard.as_completed([slow, quick], TIMEOUT)) == {slow, quick}
        assert ferry.wait_all([later, slow]) == [(True, None, 11), 10]


def test_asyncio_awaits_them_in_every_way():
    async def main(pool):
        loop = asyncio.get_running_loop()
        with pytest.raises(ferry.PeerDiedError):
            await loop.run_in_executor(pool, die)
        wrapped = asyncio.wrap_future(pool.submit(double, 2))
        return await asyncio.gather(
            pool.submit(double, 1), wrapped, loop.run_in_executor(pool, double, 3)
        )

    with executor(2) as pool:
        assert asyncio.run(main(pool)) == [2, 4, 6]


def test_a_death_fails_only_its_own_task(method):
    with executor(2, method) as pool:
        bystander, gate = occupy(pool)
        killed, exited, after = pool.submit(die), pool.submit(os._exit, 3), pool.submit(double, 2)
        with pytest.raises(ferry.PeerDiedError, match=r"pid \d+, was killed by signal 9"):
            killed.result(TIMEOUT)
        with pytest.raises(ferry.PeerDiedError, match="exited with code 3"):
            exited.result(TIMEOUT)
        gate.put("unharmed")
        assert (after.result(TIMEOUT), bystander.result(TIMEOUT)) == (4, "unharmed")


@pytest.mark.parametrize("victim", ["worker", "template"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_idle_workers_death_fails_nothing(victim, number):
    with executor() as pool:
        worker = call(pool, os.getpid)
        os.kill(worker if victim == "worker" else call(pool, os.getppid), number)
        eventually(lambda: not is_alive(worker))
        assert call(pool, os.getpid) != worker


def echo(array):
    return os.getpid(), array


def test_random_kills_cost_at_most_a_task_each_and_leak_nothing(arena):
    rng, kills = random.Random(0), 0
    with executor(2, arena=arena) as pool:
        futures = [pool.submit(echo, np.full(10_000, i)) for i in range(1000)]
        for future in futures:
            if future.exception(TIMEOUT) is None and rng.random() < 0.05:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(future.result()[0], signal.SIGKILL)
                    kills += 1
    lost = [it.exception() for it in futures if it.exception()]
    assert len(lost) <= kills > 0 and all(isinstance(it, ferry.PeerDiedError) for it in lost)
    assert all(it.exception() or (it.result()[1] == i).all() for i, it in enumerate(futures))
    del futures, future
    assert (arena.stats().live_bytes, arena.stats().members) == (0, 1)


class Rebuilt:
    """Unpickles as a call."""

    def __init__(self, fn, *args):
        self.call = fn, args

    def __reduce__(self):
        return self.call


class Fussy(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)


def fail(kind):
    raise {"plain": KeyError("k"), "fussy": Fussy("a", "b"), "locked": OSError(threading.Lock())}[
        kind
    ]


def test_what_cannot_cross_fails_only_its_own_task():
    with executor() as pool:
        worker = call(pool, os.getpid)
        for task, expected in [
            ((double, threading.Lock()), TypeError),
            ((threading.Lock,), TypeError),
            ((double, Rebuilt(int, "x")), ValueError),
            ((Rebuilt, int, "x"), ValueError),
            ((sys.exit, 4), SystemExit),
        ]:
            assert type(pool.submit(*task).exception(TIMEOUT)) is expected
        assert call(pool, os.getpid) == worker
        with pytest.raises(ferry.PeerDiedError, match="code 5"):
            call(pool, double, Rebuilt(sys.exit, 5))
        assert call(pool, double, 1) == 2


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("plain", KeyError), ("fussy", pickle.UnpicklingError), ("locked", pickle.PicklingError)],
)
def test_the_workers_traceback_arrives(kind, expected):
    with executor() as pool, pytest.raises(expected) as caught:
        call(pool, fail, kind)
    assert "in fail\n" in str(caught.value.__cause__)


def ring_later():
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
    return os.getpid()


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT])
def test_what_a_signal_raises_in_an_idle_worker_is_no_tasks_result(number):
    with executor() as pool:
        os.kill(worker := call(pool, ring_later), number)
        eventually(lambda: not is_alive(worker))
        assert list(pool.map(double, range(3))) == [0, 2, 4]


def test_a_task_can_be_cancelled_until_it_runs():
    with executor() as pool:
        running, gate = occupy(pool)
        waiting, kept, seen = pool.submit(die), pool.submit(os.getpid), []
        waiting.add_done_callback(lambda it: seen.append(it.cancelled()))
        assert (running.cancel(), waiting.cancel(), seen) == (False, True, [True])
        with pytest.raises(standard.CancelledError):
            waiting.result()
        gate.put(None)
        assert not standard.wait([running, waiting, kept], TIMEOUT).not_done
        assert is_alive(kept.result())


@pytest.mark.parametrize("cancel", [False, True])
def test_shutdown_finishes_or_cancels_what_waits(cancel):
    pool = executor()
    running, gate = occupy(pool)
    waiting = pool.submit(double, 1)
    pool.shutdown(wait=False, cancel_futures=cancel)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(double, 1)
    gate.put("done")
    pool.shutdown()
    assert not standard.wait([running, waiting], 0).not_done
    assert (running.result(0), waiting.cancelled()) == ("done", cancel)


def test_a_dropped_executor_finishes_its_tasks_and_leaves_nothing(arena, no_gc):
    before = descriptors(), threading.active_count()
    future = executor(2, arena=arena).submit(double, 4)
    assert future.result(TIMEOUT) == 8
    eventually(lambda: (descriptors(), threading.active_count()) <= before)
    eventually(lambda: arena.stats().members == 1)


def test_a_program_finishes_its_tasks_before_it_exits():
    program = """
        import time, tensorferry as ferry
        pool = ferry.Executor(1)
        pool.submit(time.sleep, 0.1)
        pool.submit(print, "finished")
    """
    assert run_python(program) == "finished\n"


def test_a_worker_that_is_spawned_after_the_scripts_end_knows_its_functions(tmp_path):
    (script := tmp_path / "script.py").write_text("""if True:
        import tensorferry as ferry
        def say(word):
            print(word)
        if __name__ == "__main__":
            pool = ferry.Executor(1, max_tasks_per_child=1)
            pool.submit(say, "first")
            pool.submit(say, "second")
    """)
    assert subprocess.check_output([sys.executable, script], timeout=TIMEOUT) == b"first\nsecond\n"


@pytest.mark.parametrize("chunksize", [1, 2])
def test_closing_a_map_cancels_the_rest(chunksize):
    begun, gate = ferry.Queue(), ferry.Queue()
    for _ in range(chunksize):
        gate.put(None)
    with executor() as pool:
        results = pool.map(wait_at, [begun] * 20, [gate] * 20, chunksize=chunksize)
        next(results)
        results.close()
        for _ in range(20):
            gate.put(None)
    assert begun.qsize() <= 2 * chunksize


def test_after_ctrl_c_the_program_has_time_to_cancel_the_next_task():
    with executor() as pool:
        call(pool, int)
        began = time.monotonic()
        interrupted = pool.submit(signal.default_int_handler, signal.SIGINT, None)
        following = pool.submit(time.monotonic)
        assert type(interrupted.exception(TIMEOUT)) is KeyboardInterrupt
        assert following.result(TIMEOUT) - began >= 0.25


def survive_without_exit_codes(method):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with executor(1, method) as pool:
        assert isinstance(pool.submit(die).exception(TIMEOUT), ferry.PeerDiedError)
        assert call(pool, double, 1) == 2


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_program_may_ignore_its_childrens_ends(method):
    finish(start("fork", survive_without_exit_codes, method))


def use_and_forget(results):
    global forgotten
    forgotten = executor()
    forgotten.submit(ferry.Queue.put, results, "finished")


def test_so_does_a_child_process():
    finish(start("fork", use_and_forget, results := ferry.Queue()))
    assert results.get_nowait() == "finished"


def test_a_killed_parent_leaves_no_orphan(method):
    """The task never lets go of the GIL."""
    assert_no_orphans(
        f"pool = ferry.Executor(1, ferry.get_context({method!r})); "
        "pids = [pool.submit(os.getpid).result()]; pool.submit(sum, range(10**15))"
    )


def test_the_initializer_runs_in_every_replacement(tmp_path):
    with executor(initializer=os.chdir, initargs=(tmp_path,), max_tasks_per_child=2) as pool:
        pids = [call(pool, os.getpid) for _ in range(4)]
        assert pids[0] == pids[1] != pids[2] == pids[3]
        assert call(pool, os.getcwd) == str(tmp_path)


@pytest.mark.parametrize(("initializer", "words"), [(double, "initializer"), (die, "signal 9")])
def test_workers_that_cannot_start_break_the_pool(initializer, words):
    with executor(2, initializer=initializer) as pool:
        with pytest.raises(BrokenProcessPool, match=words) as caught:
            call(pool, double, 1)
        assert initializer is die or "TypeError" in str(caught.value.__cause__)
        with pytest.raises(BrokenProcessPool):
            pool.submit(double, 1)


def test_bad_arguments_are_refused():
    for options in ({"max_workers": 0}, {"max_tasks_per_child": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            ferry.Executor(**options)
    for options in ({"initializer": 1}, {"mp_context": "spawn"}):
        with pytest.raises(TypeError, match=next(iter(options))):
            ferry.Executor(**options)


def test_a_forked_child_cannot_use_its_parents_executor():
    def submit():
        with pytest.raises(RuntimeError, match="process that made it"):
            pool.submit(int)

    with executor() as pool:
        finish(start("fork", submit))


def slow_sum(array):
    time.sleep(0.01)
    return int(array.sum())


def test_tasks_take_turns_in_an_arena_with_room_for_one():
    with executor(3, arena=ferry.Arena(3 * MIB)) as pool:
        assert list(pool.map(slow_sum, [np.ones(2 * MIB, "uint8")] * 9)) == [2 * MIB] * 9
        for task in [(slow_sum, np.ones(MIB)), (np.ones, MIB)]:
            with pytest.raises(ferry.ArenaFullError):
                call(pool, *task)
        assert call(pool, double, 1) == 2


HOARD = []


def hoard(arena):
    with contextlib.suppress(ferry.ArenaFullError):
        while True:
            HOARD.append(ferry.empty(1, arena=arena))
    return bytes(10_000)


def test_an_arena_with_no_room_for_the_error_hangs_nothing():
    arena = ferry.Arena(64 << 10)
    with executor(arena=arena) as pool:
        for _ in range(2):
            with pytest.raises(ferry.ArenaFullError):
                call(pool, hoard, arena)
    assert (arena.stats().live_bytes, arena.stats().members) == (0, 1)


def test_a_failed_future_keeps_no_tensor(arena, no_gc):
    with executor(arena=arena) as pool:
        for extra in (None, threading.Lock()):
            with pytest.raises(TypeError):
                pool.submit(double, ferry.empty(10, arena=arena), extra).result()
        eventually(lambda: arena.stats().live_bytes == 0)


class Box:
    def __init__(self, *contents):
        self.contents = contents


def test_forked_workers_do_not_pin_what_they_cannot_reach(arena):
    native, array = ferry.empty(MIB, arena=arena), ferry.share(np.ones(MIB), arena)[5:]
    unread = ferry.Queue(arena=arena)
    unread.put(np.ones(MIB))
    box = Box({"deep": [ferry.share(np.ones(MIB), arena)]}, tempfile.NamedTemporaryFile())  # noqa: SIM115
    with executor(arena=arena) as pool:
        result = call(pool, np.ones, MIB)
        assert isinstance(pool.submit(die).exception(), ferry.PeerDiedError)
        assert call(pool, os.path.exists, box.contents[1].name)
        del native, array, unread, box, result
        eventually(lambda: arena.stats().live_bytes == 0)


def test_forked_workers_search_long_lists_of_tensors_and_not_of_names(arena):
    """The names are more than the search may follow in all."""
    before, after = ([(str(i), i) for i in range(90_000)] for _ in range(2))
    records = [{"box": Box(ferry.share(np.ones(10), arena))} for _ in range(1000)]
    lists = [before, records, after]
    del before, records, after
    with executor(arena=arena) as pool:
        call(pool, int)
        del lists
        eventually(lambda: arena.stats().live_bytes == 0)


REACHABLE = {}


def remember(fn):
    REACHABLE["closure"] = fn


def sums():
    return [float(REACHABLE[key].sum()) for key in ("view", "locals")] + [REACHABLE["closure"]()]


def test_forked_workers_keep_all_that_they_can_reach(arena):
    def start_workers():
        base, cell, other = (ferry.share(np.ones(1000), arena) for _ in range(3))
        REACHABLE.update(view=base[:10], locals=np.frombuffer(memoryview(other)))
        pool = executor(arena=arena, initializer=remember, initargs=(lambda: float(cell.sum()),))
        call(pool, int)
        return pool

    with start_workers() as pool:
        REACHABLE.clear()
        overwriters = [ferry.share(np.zeros(1000), arena) for _ in range(8)]
        assert (call(pool, sums), len(overwriters)) == ([10, 1000, 1000], 8)


def test_an_abandoned_tensor_stays_readable_and_a_block_with_another_view_is_kept(arena):
    alone, viewed = (ferry.empty(MIB, "uint8", arena=arena) for _ in range(2))
    view = ferry.from_dlpack(viewed)
    for _ in range(2):
        ferry._native.abandon_blocks([alone, viewed])
        assert arena.stats().live_bytes == view.nbytes
    assert len(bytes(alone)) == MIB


def test_a_death_is_also_what_the_standard_executor_raises():
    with executor() as pool, pytest.raises(BrokenProcessPool):
        call(pool, die)


def worker_name():
    return multiprocessing.current_process().name


def test_a_forked_worker_is_named_as_the_standard_executors_are():
    with executor() as pool:
        assert re.fullmatch(r"ForkProcess-\d+", call(pool, worker_name))


def test_a_map_of_more_than_the_arena_holds_waits_for_a_slow_consumer():
    with executor(4, arena=ferry.Arena(64 * MIB)) as pool:
        results = pool.map(np.ones, [MIB] * 40)
        pool.submit(int).result(TIMEOUT)
        assert [it.sum() for it in results] == [MIB] * 40


def sleep_until_terminated(events):
    signal.signal(signal.SIGTERM, lambda *_: events.put("cleaned up") or os._exit(0))
    events.put(os.getpid())
    time.sleep(10 * TIMEOUT)


@pytest.mark.parametrize("how", ["terminate_workers", "kill_workers"])
def test_the_workers_can_be_ended_in_the_middle_of_their_tasks(method, how):
    events, pool = ferry.Queue(), ferry.Executor(1, ferry.get_context(method))
    running, waiting = (pool.submit(sleep_until_terminated, events) for _ in range(2))
    pid = events.get(timeout=TIMEOUT)
    getattr(pool, how)()
    assert isinstance(running.exception(TIMEOUT), BrokenProcessPool) and waiting.cancelled()
    with pytest.raises(RuntimeError):
        pool.submit(abs, 1)
    pool.shutdown()
    assert not is_alive(pid) and not multiprocessing.active_children()
    assert events.qsize() == (how == "terminate_workers")


@pytest.mark.parametrize("how", ["terminate_workers", "kill_workers"])
def test_idle_workers_and_those_in_their_initializer_are_ended_too(how):
    context = ferry.get_context("fork")
    idle, starting = ferry.Executor(2, context), ferry.Executor(1, context, time.sleep, (999,))
    assert idle.submit(abs, -1).result() == 1
    waiting = starting.submit(abs, 1)
    for pool in (idle, starting, ferry.Executor()):
        getattr(pool, how)()
        pool.shutdown()
    assert waiting.cancelled() and not multiprocessing.active_children()


def test_the_default_sizes_are_the_standard_ones():
    program = """
        import multiprocessing as mp, os, tensorferry as ferry
        from concurrent.futures import ProcessPoolExecutor
        with ferry.get_context("fork").Pool() as ours, mp.get_context("fork").Pool() as theirs:
            assert ours._processes == theirs._processes
        if hasattr(os, "process_cpu_count"):
            assert ferry.Executor()._max_workers == ProcessPoolExecutor()._max_workers == 3
    """
    run_python(program, env={"PYTHON_CPU_COUNT": "3"})
