"""Bytes, descriptors and mappings: what bounds them, and what happens at the bound."""

import functools
import os
import queue
import threading

import numpy as np
import pytest
from support import MIB, TIMEOUT, eventually, run_python, with_small_dev_shm

import tensorferry as ferry


def test_a_full_arena_gives_the_sizes_and_the_holder_and_recovers():
    arena = ferry.Arena(32 * MIB)
    held = ferry.empty(20 * MIB, "uint8", arena=arena)
    expected = rf"20.0 MiB asked, 12.0 MiB free of 32.0 MiB \(pid {os.getpid()} holds 20.0 MiB\)"
    with pytest.raises(ferry.ArenaFullError, match=expected) as error:
        ferry.empty(20 * MIB, "uint8", arena=arena)
    assert isinstance(error.value, MemoryError) and isinstance(error.value, ferry.Error)
    del held
    ferry.empty(32 * MIB, "uint8", arena=arena).numpy()[:] = 1
    assert arena.stats().reserved_bytes <= arena.limit == 32 * MIB


@pytest.mark.parametrize("limit", [0, -1, 100, 2**50, 2**100])
def test_a_senseless_limit_is_refused(limit):
    with pytest.raises(ValueError, match="limit"):
        ferry.Arena(limit)


def test_the_default_limit_is_at_most_half_the_memory():
    assert 0 < ferry.Arena().limit <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    assert ferry.default_arena() is ferry.default_arena() is ferry.Queue().arena


def test_a_message_that_does_not_fit_takes_nothing():
    arena = ferry.Arena(4 * MIB)
    q = ferry.Queue(arena=arena)
    held = ferry.empty(2 * MIB, "uint8", arena=arena)
    for sizes in ([MIB, MIB, MIB], [100 * MIB]):
        with pytest.raises(ferry.ArenaFullError):
            q.put([np.zeros(size, "u1") for size in sizes])
    stats = arena.stats()
    assert (stats.live_bytes, stats.copied_bytes, q.qsize()) == (held.nbytes, 0, 0)


def test_put_waits_for_room_while_there_are_unread_messages():
    q = ferry.Queue(arena=ferry.Arena(4 * MIB))
    q.put(np.full(3 * MIB, 0, "u1"))
    with pytest.raises(queue.Full, match=r"unread messages hold 3\.0 MiB") as error:
        q.put(np.zeros(3 * MIB, "u1"), timeout=0.05)
    assert isinstance(error.value, ferry.ArenaFullError)

    def send():
        for number in range(1, 50):
            q.put(np.full(MIB, number, "u1"))

    sender = threading.Thread(target=send)
    sender.start()
    assert [q.get(timeout=TIMEOUT)[-1] for _ in range(50)] == list(range(50))
    sender.join()


def test_put_waits_for_a_reader_to_drop_the_message_that_it_has_just_taken():
    q = ferry.Queue(arena=ferry.Arena(4 * MIB))
    q.put(ferry.empty(3 * MIB, "uint8", arena=q.arena))
    taken = [q.get()]
    threading.Timer(0.02, taken.clear).start()
    q.put(np.ones(3 * MIB, "u1"))
    assert q.get()[-1] == 1


@pytest.mark.parametrize("is_born_there", [False, True])
def test_a_queue_that_nobody_reads_leaves_room_for_the_others(is_born_there):
    arena = ferry.Arena(64 * MIB)
    slow, other = ferry.Queue(arena=arena), ferry.Queue(arena=arena)
    make = functools.partial(ferry.empty, arena=arena) if is_born_there else np.zeros
    with pytest.raises(queue.Full):
        while True:
            slow.put(make(MIB, "uint8"), timeout=0.05)
    assert 40 <= slow.qsize() <= 49
    other.put(np.zeros(8 * MIB, "u1"), timeout=0)
    ferry.empty(4 * MIB, "uint8", arena=arena)
    other.get()
    slow.get()
    slow.put(make(MIB, "uint8"), timeout=TIMEOUT)


def test_views_of_a_large_shared_array_do_not_count_as_a_backlog():
    arena = ferry.Arena(16 * MIB)
    q, rows = ferry.Queue(arena=arena), ferry.empty((1000, 14_000), "uint8", arena=arena).numpy()
    for row in rows:
        q.put(row, timeout=0)
    assert q.qsize() == 1000


def test_a_reader_may_keep_more_arrays_than_the_arena_holds():
    q, kept = ferry.Queue(arena=ferry.Arena(8 * MIB)), []
    for number in range(40):
        q.put(np.full(MIB, number, "u1"), timeout=0)
        kept.append(q.get())
    assert [it[-1] for it in kept] == list(range(40))


def test_freed_blocks_are_reused_warm(ferried, arena):
    for _ in range(200):
        ferried(np.ones(MIB, "u1"))
    assert arena.stats().reserved_bytes < 3 * MIB


def test_idle_memory_goes_back_to_the_system_unaided(arena):
    def resident():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "RssShmem" in line) * 1024

    tensor = ferry.empty(200 * MIB, "uint8", arena=arena)
    tensor.numpy()[:] = 1
    full = resident()
    del tensor
    eventually(lambda: resident() < full - 190 * MIB)
    eventually(lambda: arena.stats().reserved_bytes < MIB)


def test_a_hundred_thousand_tensors_need_no_descriptors_or_mappings():
    run_python("""
        import multiprocessing, resource, numpy as np, tensorferry as ferry
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        q = ferry.Queue(1000)
        send = lambda: [q.put(np.full(4, number)) for number in range(100_000)]
        multiprocessing.get_context("fork").Process(target=send).start()
        mappings = lambda: len(open("/proc/self/maps").readlines())
        before = mappings()
        held = [q.get(timeout=60) for _ in range(100_000)]
        assert (np.stack(held) == np.arange(100_000)[:, None]).all()
        assert mappings() < before + 100
    """)


def test_with_no_descriptor_left_queues_and_forks_still_work():
    run_python("""
        import errno, os, resource, numpy as np, tensorferry as ferry
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        q, hoard = ferry.Queue(), []
        try:
            while True:
                hoard.append(os.dup(0))
        except OSError:
            pass
        for spare in range(4):  # An arena takes four.
            try:
                ferry.Arena()
                raise SystemExit("an arena without descriptors")
            except OSError as error:
                assert error.errno == errno.EMFILE and isinstance(error, ferry.Error)
            if os.fork() == 0:
                ferry.Queue().put(1)
                q.put(np.ones(3))
                os._exit(0)
            assert q.get(timeout=60).sum() == 3 and os.wait()[1] == 0
            os.close(hoard.pop())
        ferry.Arena()
    """)


def test_the_size_of_dev_shm_does_not_matter():
    """With a 1 MB /dev/shm where the system allows one, and in any case without touching it."""
    program = """
        import multiprocessing, numpy as np, tensorferry as ferry
        q = ferry.Queue()
        send = lambda: q.put(np.ones(100_000_000, "u1"))
        multiprocessing.get_context("fork").Process(target=send).start()
        assert q.get(timeout=60).all()
        assert "/dev/shm" not in open("/proc/self/maps").read()
    """
    run_python(program, prefix=with_small_dev_shm())


@pytest.mark.parametrize(("count", "outcome"), [(14, "14"), (30, "ArenaFullError")])
def test_putting_every_task_before_getting_a_result_does_not_hang(count, outcome):
    program = f"""
        import contextlib, numpy as np, tensorferry as ferry
        context = ferry.get_context("fork", ferry.Arena(16 << 20))
        tasks, results = context.Queue(), context.Queue()

        def work():
            # Either process may be the first to see that neither can go on.
            with contextlib.suppress(ferry.ArenaFullError):
                for _ in range({count}):
                    results.put(tasks.get() + 1)

        context.Process(target=work, daemon=True).start()
        try:
            for _ in range({count}):
                tasks.put(np.zeros(1 << 20, "uint8"))
            print(sum(int(results.get()[0]) for _ in range({count})))
        except ferry.ArenaFullError:
            print("ArenaFullError")
    """
    assert run_python(program) == outcome + "\n"
