"""The start methods' names, `install`, and children that fail while they start."""

import multiprocessing
from concurrent.futures.process import BrokenProcessPool

import pytest
from support import MIB, TIMEOUT, finish, run_python
from support.workers import FailsToUnpickle, double

import tensorferry as ferry


def test_each_name_gives_our_context(method):
    assert f"ferry-{method}" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context(f"ferry-{method}")
    results = context.Queue()
    (child := context.Process(target=results.put, args=("hello",))).start()
    finish(child)
    assert (type(results), results.get_nowait()) == (ferry.Queue, "hello")
    assert child.name.lower().startswith(f"{method}process-")


@pytest.mark.parametrize(
    "setup",
    ['ferry.install(); mp.set_start_method("spawn")', 'mp.set_start_method("ferry-spawn")'],
)
def test_as_the_default_they_leave_the_standard_library_working(setup):
    run_python(f"""
        import multiprocessing as mp, multiprocessing.pool, tensorferry as ferry
        from concurrent.futures import ProcessPoolExecutor
        assert type(mp.Queue.__self__).__module__ == "multiprocessing.context"
        {setup}
        assert mp.get_start_method() == "spawn"
        assert type(mp.get_context().Queue()) is ferry.Queue
        assert type(mp.get_context("fork").Queue()) is not ferry.Queue
        for pool in (mp.Pool, mp.pool.Pool, mp.pool.ThreadPool, ProcessPoolExecutor):
            with pool(1) as it:
                assert list(it.map(abs, [-1, -2])) == [1, 2]
        with mp.Manager() as manager:
            assert list(manager.list([1])) == [1]
    """)


def test_install_gives_the_modules_names_to_the_arena():
    run_python("""
        import multiprocessing as mp, numpy as np, tensorferry as ferry
        ferry.install()
        array = ferry.share(np.zeros(1))
        for queue in (mp.Queue(), mp.SimpleQueue(), mp.JoinableQueue()):
            queue.put(np.zeros(1 << 16))
            assert ferry.default_arena().stats().live_bytes > 1 << 19
            queue.get()
        assert type(mp.Pipe()[0]) is type(ferry.Pipe()[0])
        with mp.Pool(1) as pool:
            pool.apply(np.copyto, (array, 1))
        assert array[0] == 1 and type(pool).__module__.startswith("tensorferry")
    """)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_child_that_cannot_unpickle_large_arguments_hangs_nobody(method):
    context, arguments = ferry.get_context(method), (FailsToUnpickle(), bytes(MIB))
    (child := context.Process(target=print, args=arguments)).start()
    child.join(TIMEOUT)
    assert child.exitcode == 1
    with (
        ferry.Executor(1, context, print, arguments) as executor,
        context.Pool(1, print, arguments) as pool,
    ):
        for result in (executor.submit(double, 1).result, pool.apply_async(double, (1,)).get):
            with pytest.raises(BrokenProcessPool) as caught:
                result(TIMEOUT)
            assert "ZeroDivisionError" in str(caught.value.__cause__)
