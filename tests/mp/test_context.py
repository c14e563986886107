"""`get_context`: its three queues, and the pools that are built on a context."""

import multiprocessing
import os
import queue
import random
import re
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest
from support import MIB, TIMEOUT, eventually, finish, kill, run_python, start
from support.workers import assert_no_orphans, die, double, fill

import tensorferry as ferry


def started(context, target, *args):
    process = context.Process(target=target, args=args)
    process.start()
    return process


def relay(simple, joinable, plain, lock):
    with lock:
        array = simple.get()
        array += joinable.get()
        plain.put(array)
        joinable.task_done()


def test_each_queue_carries_tensors_by_reference(method, arena):
    context = ferry.get_context(method, arena)
    simple, joinable, plain = context.SimpleQueue(), context.JoinableQueue(), context.Queue()
    assert (type(plain), context.get_start_method()) == (ferry.Queue, method)
    array, lock = ferry.share(np.zeros(4), arena), context.Lock()
    copied = arena.stats().copied_bytes
    assert simple.empty()
    simple.put(array)
    joinable.put(3)
    child = started(context, relay, simple, joinable, plain, lock)
    joinable.join()
    assert plain.get_nowait().ctypes.data == array.ctypes.data
    assert (array.tolist(), arena.stats().copied_bytes) == ([3] * 4, copied)
    finish(child)


def test_the_rest_of_the_context_is_multiprocessings():
    context = ferry.get_context("fork")
    assert isinstance(context, multiprocessing.context.BaseContext)
    assert context.get_context() is context
    assert context.get_context("spawn").Queue().arena is ferry.default_arena()
    event, value = context.Event(), context.Value("i", 0)
    with context.Manager() as manager:
        names = manager.list()

        def work():
            value.value = 7
            names.append("child")
            event.set()

        finish(started(context, work))
        assert (event.is_set(), value.value, list(names)) == (True, 7, ["child"])
    with pytest.raises(ValueError, match="frok"):
        ferry.get_context("frok")
    with pytest.raises(TypeError, match="not a tensorferry"):
        ferry.get_context("fork", 5)


def test_the_queues_travel_in_messages(arena, ferried):
    context = ferry.get_context("fork", arena)
    for original in (context.SimpleQueue(), context.JoinableQueue()):
        ferried(original).put("hello")
        assert original.get() == "hello"


def test_a_joinable_queue_counts_tasks_as_multiprocessings_does():
    tasks = ferry.get_context("fork").JoinableQueue(2)
    tasks.join()
    with pytest.raises(ValueError, match="too many times"):
        tasks.task_done()
    with pytest.raises(queue.Empty):
        tasks.get(timeout=0.01)
    with pytest.raises(TypeError, match="pickle"):
        tasks.put(threading.Lock())
    tasks.put(1)
    tasks.put_nowait(2)
    with pytest.raises(queue.Full):
        tasks.put_nowait(3)
    assert (tasks.qsize(), tasks.full(), tasks.get(), tasks.get_nowait()) == (2, True, 1, 2)
    tasks.task_done()
    (joiner := threading.Thread(target=tasks.join)).start()
    joiner.join(0.1)
    assert joiner.is_alive()
    tasks.task_done()
    joiner.join()
    tasks.close()
    with pytest.raises(ValueError, match="closed"):
        tasks.get()


def test_join_waits_for_a_task_that_the_last_one_puts():
    tasks = ferry.get_context("fork").JoinableQueue()
    tasks.put("first")
    tasks.get()
    inner = tasks._queue

    class Overtaken:
        def empty(self):
            tasks._queue, was_empty = inner, inner.empty()
            tasks.put("second")
            tasks.task_done()
            return was_empty

    tasks._queue = Overtaken()
    assert not tasks._is_idle()


def produce(target):
    while True:
        target.put(np.ones(1000))


def test_killed_producers_and_idle_consumers_do_not_hold_up_join():
    context, rng = ferry.get_context("fork"), random.Random(0)
    tasks = context.JoinableQueue(4)
    for _ in range(20):
        producer = started(context, produce, tasks)
        for _ in range(rng.randrange(1, 50)):
            tasks.get(timeout=TIMEOUT)
            tasks.task_done()
        kill(producer)
        while not tasks.empty():
            tasks.get()
            tasks.task_done()
        consumer = started(context, tasks.get)
        time.sleep(rng.random() / 100)
        kill(consumer)
        tasks.join()


@pytest.mark.parametrize("ending", [die, int])
def test_join_raises_if_a_consumer_ends_with_a_task(ending):
    context = ferry.get_context("fork")
    tasks = context.JoinableQueue()
    tasks.put("lost")
    started(context, lambda: (tasks.get(), ending())).join()
    with pytest.raises(ferry.PeerDiedError, match="1 of the queue's tasks"):
        tasks.join()
    tasks.task_done()
    tasks.join()


def consume(source):
    while True:
        source.get()


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue", "JoinableQueue"])
def test_no_kill_wedges_a_queue(kind):
    context, rng = ferry.get_context("fork", ferry.Arena(4 * MIB)), random.Random(0)
    shared = getattr(context, kind)()
    for _ in range(10):
        victims = [started(context, work, shared) for work in (produce, consume)]
        time.sleep(rng.random() / 50)
        for victim in victims:
            kill(victim)
        while not shared.empty():
            assert shared.get().sum() == 1000
        shared.put("still works")
        assert shared.get() == "still works"


def test_a_pool_sends_by_the_arena(method, arena):
    shared = ferry.share(np.zeros(4), arena)
    with ferry.get_context(method, arena).Pool(2) as pool:
        assert pool.map(double, range(50)) == list(range(0, 100, 2))
        pool.apply(fill, (shared, 5))
        assert shared.tolist() == [5] * 4
        with pytest.raises(TypeError):
            pool.apply(double, (None,))
        with pytest.raises(TypeError, match="pickle"):
            pool.apply(double, (threading.Lock(),))
        with pytest.raises(multiprocessing.pool.MaybeEncodingError):
            pool.apply(threading.Lock)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("size", "error"), [(0, ValueError), (-5, ValueError), ("2", TypeError)])
def test_a_pool_of_a_bad_size_is_refused_with_one_error(size, error):
    with pytest.raises(error):
        ferry.get_context("fork").Pool(size)


def test_a_long_imap_fits_a_small_arena_and_a_busy_pool_terminates():
    context, taken = ferry.get_context("fork", ferry.Arena(16 * MIB)), []
    with context.Pool(2, maxtasksperchild=20) as pool:
        arrays = (np.full(MIB, i, "uint8") for i in range(100))
        assert list(pool.imap(np.max, arrays)) == list(range(100))
        pool.imap(time.sleep, (taken.append(0) or 10 * TIMEOUT for _ in range(100)))
        eventually(lambda: len(taken) >= 3)
    assert multiprocessing.active_children() == []


def test_a_pool_goes_on_after_idle_workers_are_killed():
    pool = ferry.get_context("fork").Pool(2)
    victims = multiprocessing.active_children()
    assert pool.apply(double, (1,)) == 2
    for victim in victims:
        victim.kill()
    eventually(lambda: not set(victims) & set(multiprocessing.active_children()))
    assert pool.map_async(double, range(4)).get(TIMEOUT) == [0, 2, 4, 6]
    pool.close()
    pool.join()


def double_unless_three(number):
    return die() if number == 3 else 2 * number


def test_a_task_whose_worker_dies_fails_and_the_pool_goes_on(method):
    with ferry.get_context(method).Pool(2) as pool:
        errors = []
        with pytest.raises(ferry.PeerDiedError, match="signal 9"):
            pool.apply_async(die, error_callback=errors.append).get(TIMEOUT)
        assert len(errors) == 1 and pool.map(double, range(4)) == [0, 2, 4, 6]


def test_a_death_takes_its_tasks_place_in_a_map():
    with ferry.get_context("fork").Pool(2) as pool:
        with pytest.raises(ferry.PeerDiedError):
            pool.map(double_unless_three, range(8))
        results = pool.imap(double_unless_three, [2, 3, 4])
        assert next(results) == 4
        with pytest.raises(ferry.PeerDiedError):
            next(results)
        assert list(results) == [8]


def test_an_initializer_that_fails_is_reported_and_not_tried_for_ever():
    with ferry.get_context("fork").Pool(2, int, ["x"]) as pool:
        for call in (pool.map, lambda *arguments: list(pool.imap(*arguments))):
            with pytest.raises(BrokenProcessPool, match="initializer"):
                call(double, range(20))


def test_an_imap_takes_each_item_before_it_asks_for_the_next():
    def refill(buffer):
        for number in range(50):
            buffer[:] = number
            yield buffer

    with ferry.get_context("fork").Pool(2) as pool:
        assert list(pool.imap(np.max, refill(np.zeros(4)))) == list(range(50))


def describe_worker():
    process = multiprocessing.current_process()
    return bool(re.fullmatch(r"ForkPoolWorker-\d+", process.name)), process.daemon


def test_a_pools_workers_look_like_the_standard_ones():
    for context in (multiprocessing, ferry):
        with context.get_context("fork").Pool(1) as pool:
            assert pool.apply(describe_worker) == (True, True)


def test_a_pool_that_is_left_open_does_not_hold_up_the_exit():
    program = """
        import time, tensorferry as ferry
        pool = ferry.get_context("fork").Pool(2)
        pool.apply_async(time.sleep, [1000])
        pool.apply(print, ["flushed"])
    """
    assert run_python(program) == "flushed\n"


def test_a_pools_workers_end_with_a_killed_parent():
    assert_no_orphans("pool = ferry.get_context('fork').Pool(2); pids = [pool.apply(os.getpid)]")


@pytest.mark.parametrize(("method", "most"), [("fork", None), ("spawn", 2)])
def test_a_process_pool_executor_gets_its_results_by_the_arena(method, most, arena):
    context = ferry.get_context(method, arena)
    with ProcessPoolExecutor(2, context, max_tasks_per_child=most) as pool:
        results = [pool.submit(np.full, 100, i).result(TIMEOUT) for i in range(5)]
        assert pool.submit(os.getpid).result(TIMEOUT) != os.getpid()
    assert [it[0] for it in results] == list(range(5))
    assert arena.stats().live_bytes == 5 * 800


def test_a_pool_reads_arguments_before_a_worker_is_free(arena, tmp_path):
    buffer, results = np.zeros(4), []
    with ferry.get_context("fork", arena).Pool(1) as pool:
        pool.apply_async(eventually, ((tmp_path / "go").exists,))
        for value in range(4):
            copied, buffer[:] = arena.stats().copied_bytes, value
            results.append(pool.apply_async(np.mean, (buffer,)))
            eventually(lambda copied=copied: arena.stats().copied_bytes > copied)
        (tmp_path / "go").touch()
        assert [it.get(TIMEOUT) for it in results] == [0, 1, 2, 3]


def add_into(pair):
    total, array = pair
    total += array[0]
    return array


def test_a_chunk_may_be_larger_than_the_arena():
    arena = ferry.Arena(8 * MIB)
    total, arrays = ferry.share(np.zeros(1), arena), [np.full(MIB // 4, it) for it in range(6)]
    with ferry.get_context("fork", arena).Pool(1) as pool:
        results = pool.map(add_into, [(total, it) for it in arrays], 6)
    assert np.array_equal(results, arrays) and total == 15


def test_a_pools_replacements_see_the_program_as_it_is(arena, monkeypatch):
    with ferry.get_context("fork", arena).Pool(1, maxtasksperchild=1) as pool:
        monkeypatch.setenv("LATE", "yes")
        assert [pool.apply(os.getenv, ("LATE",)) for _ in range(2)] == [None, "yes"]


def sleep_until_terminated(folder):
    signal.signal(signal.SIGTERM, lambda *_: ((folder / "cleaned").touch(), os._exit(0)))
    (folder / "begun").touch()
    time.sleep(TIMEOUT)


def test_terminating_a_pool_runs_a_workers_handler(arena, tmp_path):
    with ferry.get_context("fork", arena).Pool(1) as pool:
        pool.apply_async(sleep_until_terminated, (tmp_path,))
        eventually((tmp_path / "begun").exists)
    assert (tmp_path / "cleaned").exists()


def test_a_task_finished_by_another_process_hides_no_later_death(arena):
    tasks = ferry.get_context("fork", arena).JoinableQueue()
    tasks.put(1)
    tasks.get()
    finish(start("fork", tasks.task_done))
    tasks.put(2)
    finish(start("fork", tasks.get))
    with pytest.raises(ferry.PeerDiedError):
        tasks.join()
