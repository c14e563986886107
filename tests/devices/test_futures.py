"""Futures on the host. `test_ordering.py` has what they do to streams."""

import asyncio
import concurrent.futures
import gc
import signal
import threading
import traceback
import weakref

import pytest
import torch
from support import TIMEOUT
from support.orderings import OLD, filled

import tensorferry as ferry


class Witness:
    pass


def later(work, *arguments):
    threading.Timer(0.02, work, arguments).start()


def test_a_future_completes_once():
    future = ferry.Future()
    assert not future.done()
    with pytest.raises(ValueError, match="not done"):
        future.value()
    future.set_result(1)
    for complete in (future.set_result, future.set_exception):
        with pytest.raises(ferry.Error, match="already"):
            complete(KeyError())
    assert not future.cancel()
    assert (future.done(), future.value(), future.wait(), future.result(0)) == (True, 1, 1, 1)


@pytest.mark.parametrize("timeout", [0, -1, 0.01])
def test_a_timeout_leaves_it_pending(timeout):
    future = ferry.Future()
    with pytest.raises(concurrent.futures.TimeoutError):
        future.result(timeout)
    later(future.set_result, 5)
    assert future.wait(float("inf")) == 5


def test_a_signal_ends_a_wait():
    later(signal.pthread_kill, threading.get_ident(), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        ferry.Future().wait(TIMEOUT)


def test_an_exception_is_raised_as_itself_and_its_traceback_does_not_grow():
    future, error, depths = ferry.Future(), KeyError("mine"), set()
    with pytest.raises(TypeError, match="not an exception"):
        future.set_exception("mine")
    future.set_exception(error)
    for read in (future.wait, future.value, future.result, future.then(ferry.Future.wait).wait):
        with pytest.raises(KeyError) as caught:
            read()
        assert caught.value is error
        depths.add(len(traceback.extract_tb(error.__traceback__)))
    assert len(depths) == 1


def test_an_exception_may_be_a_result():
    future, error = ferry.Future(), KeyError()
    future.set_result(error)
    assert future.wait() is error


def test_cancelling_completes_it_and_its_children():
    future = ferry.Future()
    child = future.then(ferry.Future.value)
    assert future.cancel() and future.cancelled()
    with pytest.raises(concurrent.futures.CancelledError):
        child.wait()


def test_callbacks_run_in_order_and_one_that_raises_stops_no_other(caplog):
    future, log = ferry.Future(), []
    future.add_done_callback(log.append)
    future.add_done_callback(lambda _: 1 / 0)
    failed = future.then(lambda _: [][0])
    recovered = future.then(lambda _: log.append("then") or "recovered")
    future.set_exception(KeyError)
    future.add_done_callback(lambda _: log.append("late"))
    assert (log, recovered.value()) == ([future, "then", "late"], "recovered")
    assert "ZeroDivisionError" in caplog.text and "IndexError" not in caplog.text
    with pytest.raises(IndexError):
        failed.wait()
    with pytest.raises(TypeError, match="not callable"):
        future.then(None)


def test_each_callback_runs_once_however_it_races_with_completion():
    futures, log = [ferry.Future() for _ in range(5000)], []
    thread = threading.Thread(target=lambda: [it.set_result(n) for n, it in enumerate(futures)])
    thread.start()
    children = [it.then(lambda done: log.append(done.value())) for it in futures]
    ferry.wait_all(children, TIMEOUT)
    thread.join()
    assert sorted(log) == list(range(5000))


def test_a_device_outside_the_list_fails_the_future_and_its_children():
    outside = filled("sim:1", OLD)
    direct, parent = ferry.Future(devices=["sim:0"]), ferry.Future(devices=["sim:0"])
    child = parent.then(lambda _: outside)
    direct.set_result({"deep": [outside]})
    parent.set_result([filled("sim:0", OLD), filled("cpu", OLD)])
    assert len(parent.wait()) == 2
    for future in (direct, child):
        with pytest.raises(ferry.DeviceError, match=r"sim:1.*sim:0"):
            future.wait()
    with pytest.raises(ValueError, match="one type"):
        ferry.Future(devices=["sim:0", "unshared:0"])


@pytest.mark.parametrize("before", [0, 14, 15, 16, 30, 31, 32, 1000])
def test_a_tensor_is_found_however_much_comes_before_it(before):
    items = [*range(before), filled("sim:1", OLD)]
    for value in (items, tuple(items), dict(enumerate(items)), dict.fromkeys(items)):
        future = ferry.Future(devices=["sim:0"])
        future.set_result(value)
        with pytest.raises(ferry.DeviceError, match="sim:1"):
            future.wait()


def test_any_value_passes_the_search_for_tensors_untouched():
    deep = []
    for _ in range(20_000):
        deep = [deep]
    numbers = iter(range(3))
    odd = [torch.nn.Linear(2, 2), torch.empty(2, device="meta"), torch.eye(2).to_sparse()]
    for value in [deep, numbers, filled("sim:0", OLD), threading.Lock(), pytest, *odd]:
        future = ferry.Future()
        future.set_result(value)
        assert future.wait() is value
    assert next(numbers) == 0


@pytest.mark.parametrize("completes", [True, False])
def test_a_chain_of_100_000_fits_a_small_stack(completes, no_gc):
    def work():
        first = last = ferry.Future()
        for _ in range(100_000):
            last = last.then(lambda it: it.value() + 1)
        if completes:
            first.set_result(0)
        return (last.value() if completes else None), weakref.ref(last)

    before = threading.stack_size(512 << 10)
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            value, last = pool.submit(work).result()
    finally:
        threading.stack_size(before)
    assert (value, last()) == (100_000 if completes else None, None)


def test_a_callback_deep_in_a_chain_can_wait_for_a_chain_of_its_own():
    def nested(parent):
        inner = ferry.Future()
        child = inner.then(lambda it: it.value() + 1)
        inner.set_result(parent.value())
        return child.wait(TIMEOUT)

    first = last = ferry.Future()
    for _ in range(2000):
        last = last.then(nested)
    first.set_result(0)
    assert last.wait() == 2000


def raise_inside(future, witness):
    try:
        raise KeyError
    except KeyError as error:
        future.set_exception(error)


@pytest.mark.parametrize(
    "tie",
    [
        lambda future, witness: future.set_result([future, witness]),
        lambda future, witness: future.set_result((future, witness)),
        lambda future, witness: future.add_done_callback(lambda _: (future, witness)),
        lambda future, witness: future.then(id).then(lambda _: (future, witness)),
        lambda future, witness: ferry.collect_all([future]).then(lambda _: witness),
        raise_inside,
    ],
)
def test_cycles_through_a_future_are_collected(tie):
    tie(ferry.Future(), Witness())
    gc.collect()
    # A weak reference would be cleared even for a cycle that cannot be broken.
    assert not any(type(it) is Witness for it in gc.get_objects())


def test_wait_all_waits_for_every_future_before_it_raises():
    failed, slow = ferry.Future(), ferry.Future()
    failed.set_exception(KeyError())
    with pytest.raises(TimeoutError):
        ferry.wait_all([failed, slow], 0.01)
    later(slow.set_result, 2)
    with pytest.raises(KeyError):
        ferry.wait_all([failed, slow])
    assert (ferry.wait_all(iter([slow, slow]), 0), ferry.wait_all([])) == ([2, 2], [])
    with pytest.raises(TypeError, match=r"not a tensorferry\.Future"):
        ferry.wait_all([concurrent.futures.Future()])


def test_collect_all_is_done_when_the_last_one_is():
    futures = [ferry.Future() for _ in range(3)]
    collected = ferry.collect_all(futures)
    futures[2].set_result(2)
    futures[0].set_exception(KeyError())
    assert not collected.done()
    futures[1].set_result(1)
    assert (collected.value(), ferry.collect_all([]).value()) == (futures, [])


def test_awaiting_leaves_the_loop_free_and_survives_a_timeout():
    async def main():
        future, failing = ferry.Future(), ferry.Future()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.01)
        later(future.set_result, 5)
        asyncio.get_running_loop().call_later(0.01, failing.set_exception, KeyError())
        return await asyncio.gather(future, failing, return_exceptions=True)

    value, error = asyncio.run(main())
    assert (value, type(error)) == (5, KeyError)


def test_completing_after_the_loop_has_closed_is_quiet(caplog):
    future = ferry.Future()

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.01)

    asyncio.run(main())
    future.set_result(1)
    assert caplog.text == ""
