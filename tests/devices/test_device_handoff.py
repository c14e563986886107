"""Hand-offs that need the simulated device's controls, or two devices."""

import gc
import os
import queue
import time
import weakref

import numpy as np
import pytest
from simulated import sim, unshared
from support import (
    MIB,
    TIMEOUT,
    WITH_PLUGINS,
    eventually,
    finish,
    kill,
    run_python,
    start,
    values,
)

import tensorferry as ferry


def upload(values, device="sim:0"):
    return ferry.from_dlpack(np.asarray(values, "uint8")).to(device)


def peek(tensor):
    """The values as they are now, whatever other streams have yet to do."""
    with ferry.Stream(tensor.device):
        return values(tensor)


def test_without_its_fence_a_message_would_arrive_unwritten(arena, q):
    tensor = ferry.share(upload([0]), arena)
    ferry.backend("sim").synchronize(0)
    stream = ferry.Stream("sim:0")
    with sim.held(stream), stream:
        sim.fill(stream, tensor, 9)
        with sim.without_waits():
            q.put(tensor)
        assert peek(q.get_nowait()) == [0]
        q.put(tensor)
        q.put("behind it")
        with pytest.raises(queue.Empty):
            q.get_nowait()
        assert not q.get_async().done()
    assert (peek(q.get(timeout=TIMEOUT)), q.get_nowait()) == ([9], "behind it")


@pytest.mark.parametrize("waits", [True, False])
def test_a_dropped_block_waits_for_the_stream_that_received_it(arena, q, waits):
    q.put(upload([1] * 64))
    result, stream = upload([0] * 64), ferry.Stream("sim:0")
    with stream:
        received = q.get(timeout=TIMEOUT)
    # The sender's own hold ends in the background.
    ferry.backend("sim").empty_cache(0)
    with sim.held(stream):
        sim.copy(stream, result, received)
        sim.library.sim_skip_waits(not waits)
        del received
        sim.library.sim_skip_waits(False)
        other = ferry.empty(64, "uint8", "sim:0", arena).copy_(np.full(64, 2, "uint8"))
    stream.synchronize()
    assert (values(result), values(other)) == ([1 if waits else 2] * 64, [2] * 64)


def test_a_block_that_another_library_had_waits_for_the_whole_device(arena):
    tensor, stream = ferry.empty(64, "uint8", "sim:0", arena), ferry.Stream("sim:0")
    capsule = tensor.__dlpack__(stream=-1)
    with sim.held(stream):
        del tensor, capsule
        assert arena.stats().live_bytes == 64
    eventually(lambda: arena.stats().live_bytes == 0)


def receive_rounds(q, results):
    for _ in range(2):
        held = [q.get(timeout=TIMEOUT) for _ in range(100)]
        results.put({name: sim.calls(name) for name in ("map_segment", "copy", "synchronize")})
        del held


def test_a_segment_is_imported_once_and_nothing_is_copied(arena, q):
    tensors = [ferry.empty(2048, "uint8", "sim:0", arena) for _ in range(20_000)]
    results, segments = ferry.Queue(arena=arena), arena.stats("sim:0").reserved_bytes // (32 * MIB)
    receiver = start("spawn", receive_rounds, q, results)
    for _ in range(2):
        for first in range(0, 20_000, 200):
            q.put(tensors[first : first + 200])
        expected = {"map_segment": segments, "copy": 0, "synchronize": 0}
        assert results.get(timeout=TIMEOUT) == expected
    assert segments == 2
    finish(receiver)


def describe(q, results):
    try:
        tensor = q.get(timeout=TIMEOUT)
        results.put((str(tensor.device), values(tensor)))
    except ferry.DeviceError as error:
        results.put((str(error), q.get(timeout=TIMEOUT)))


@pytest.mark.parametrize(("visible", "device"), [("1,0", "sim:0"), ("0", None)])
def test_a_device_is_found_by_identity_or_said_to_be_hidden(monkeypatch, arena, q, visible, device):
    results = ferry.Queue(arena=arena)
    q.put(upload([4], "sim:1"))
    q.put([4])
    monkeypatch.setenv("TENSORFERRY_SIM", f"visible={visible}")
    finish(start("spawn", describe, q, results))
    found, received = results.get_nowait()
    assert received == [4]
    assert found == device if device else "hidden from this process" in found
    assert arena.stats().live_bytes == 0


def test_a_backend_that_cannot_share_goes_through_the_host_in_the_open(arena, q):
    tensor, stream = upload([0] * 10, "unshared:1"), ferry.Stream("unshared:1")
    tail = ferry.from_blob(tensor.data_ptr + 6, 4, "uint8", device="unshared:1", owner=tensor)
    with unshared.held(stream), stream:
        unshared.fill(stream, tensor, 3)
        q.put([tensor, tail, upload([], "unshared:0")])
    whole, tail, nothing = q.get(timeout=TIMEOUT)
    assert (whole.device, values(whole), nothing.device) == ("unshared:1", [3] * 10, "unshared:0")
    assert (tail.data_ptr - whole.data_ptr, arena.stats().copied_bytes) == (6, 20)
    with pytest.raises(ferry.CopyRequiredError, match="unshared cannot share its memory"):
        q.put(tensor, copy=False)
    with pytest.warns(RuntimeWarning, match="private"):
        assert values(ferry.share(tensor, arena)) == [3] * 10
    with pytest.warns(RuntimeWarning, match="private"):
        assert ferry.empty(1, device="unshared:0", arena=arena).device == "unshared:0"


def fail_in_the_middle(q, ready):
    tensor, stream = upload([1]), ferry.backend("sim").current_stream(0)
    with sim.held(stream):
        sim.fail(stream)
        q.put(tensor)
    q.put("next")
    ready.get()


def test_a_device_that_fails_spoils_its_message_and_no_other(arena, q):
    ready = ferry.Queue(arena=arena)
    sender = start("spawn", fail_in_the_middle, q, ready)
    with pytest.raises(ferry.DeviceError, match="sender's device failed"):
        q.get(timeout=TIMEOUT)
    assert q.get(timeout=TIMEOUT) == "next"
    ready.put(None)
    finish(sender)


def send_what_never_came(q):
    source, target = upload([1], "unshared:0"), ferry.empty(1, "uint8", "sim:0", q.arena)
    with unshared.held(reading := ferry.backend("unshared").current_stream()):
        unshared.fail(reading)
        target.copy_(source)
    stream = ferry.backend("sim").current_stream()
    event = stream.record_event()
    for use in (stream.synchronize, lambda: q.put(target), stream.query, event.query):
        with pytest.raises(ferry.DeviceError, match="waited for work of unshared:0 that failed"):
            use()


def test_a_copy_from_a_device_that_failed_is_not_sent_as_data(q):
    finish(start("spawn", send_what_never_came, q))
    assert q.empty()


@pytest.mark.parametrize("how", ["fork", "spawn", "forkserver"])
def test_a_childs_exit_waits_for_its_device(tmp_path, how):
    (tmp_path / "program.py").write_text(f"""
import multiprocessing, numpy as np, tensorferry as ferry
def send(q):
    tensor = ferry.from_dlpack(np.arange(3)).to("sim:0")
    ferry.backend("sim").current_stream(0)._sleep(0.3)
    q.put(tensor)
if __name__ == "__main__":
    q = ferry.Queue()
    child = multiprocessing.get_context({how!r}).Process(target=send, args=(q,))
    child.start(), child.join()
    print(q.get_nowait().to("cpu").numpy())
""")
    program = f"import runpy; runpy.run_path({str(tmp_path / 'program.py')!r}, run_name='__main__')"
    assert run_python(program, env=WITH_PLUGINS) == "[0 1 2]\n"


def hold_on(q, results):
    tensor = q.get(timeout=TIMEOUT)
    results.put(values(tensor))
    q.get()
    del tensor
    time.sleep(10 * TIMEOUT)


@pytest.mark.parametrize("ending", ["drops it", "dies"])
def test_a_lender_keeps_the_memory_until_its_borrower(arena, q, ending):
    source, freed, results = upload([1, 2, 3]), [], ferry.Queue(arena=arena)
    foreign = ferry.from_blob(source.data_ptr + 1, 2, "uint8", deleter=freed.append)
    q.put(ferry.lend(foreign), copy=False)
    del foreign
    assert (arena.stats().copied_bytes, freed) == (0, [])
    borrower = start("spawn", hold_on, q, results)
    assert results.get(timeout=TIMEOUT) == [2, 3]
    assert (arena.stats().copied_bytes, freed) == (0, [])
    kill(borrower) if ending == "dies" else q.put(None)
    eventually(lambda: freed == [source.data_ptr + 1])


def lend_and_exit(q):
    q.put(ferry.lend(upload([1])))


def test_a_loan_from_a_process_that_has_ended_is_an_error(q):
    finish(start("spawn", lend_and_exit, q))
    with pytest.raises(ferry.PeerDiedError, match="lent it has ended"):
        q.get_nowait()


def swap_loans(outbox, inbox):
    global kept_to_the_end
    outbox.put(ferry.lend(upload([1])))
    kept_to_the_end = inbox.get(timeout=TIMEOUT)


def test_a_lenders_exit_waits_for_its_borrower_and_says_so(q, capfd):
    lender, said = start("spawn", lend_and_exit, q), []
    borrowed = q.get(timeout=TIMEOUT)
    eventually(lambda: said.append(capfd.readouterr().err) or "waiting to exit" in "".join(said))
    assert f"[{os.getpid()}]" in "".join(said) and lender.is_alive()
    assert values(borrowed) == [1]
    del borrowed
    finish(lender)


def test_two_lenders_that_have_each_others_tensors_both_exit(arena, q):
    back = ferry.Queue(arena=arena)
    for lender in [start("spawn", swap_loans, *queues) for queues in ((q, back), (back, q))]:
        finish(lender)


def test_a_loan_comes_back_to_its_lender_and_leaves_the_original_an_ordinary_tensor(arena, q):
    tensor = upload([1, 2])
    lent = ferry.lend(tensor)
    for _ in range(2):
        q.put(lent, copy=False)
        lent = q.get(timeout=TIMEOUT)
        assert lent.data_ptr == tensor.data_ptr
    q.put(tensor)
    assert q.get(timeout=TIMEOUT).data_ptr != tensor.data_ptr
    shared = ferry.share(tensor, arena)
    assert ferry.lend(shared) is shared


def overwrite(tensor):
    tensor.copy_(np.full(2, 9, "uint8"))


def test_a_loan_stays_one_as_the_argument_of_a_process():
    tensor = upload([1, 2])
    finish(start("spawn", overwrite, ferry.lend(tensor)))
    assert values(tensor) == [9, 9]


def test_a_torch_tensor_that_a_stream_outlasts_is_let_go_with_no_further_call():
    import torch

    array, target = np.zeros(64, "uint8"), upload([0] * 64)
    alive = weakref.ref(array)
    stream = ferry.Stream("sim:0")
    with sim.held(stream):
        with stream:
            target.copy_(torch.from_numpy(array), non_blocking=True)
        del array
        assert alive() is not None
    eventually(lambda: alive() is None)


def test_what_cannot_be_lent_says_why():
    with pytest.raises(ferry.DeviceError, match="cpu has no way to export"):
        ferry.lend(np.zeros(3))
    with pytest.raises(TypeError, match="one plain tensor, not this list"):
        ferry.lend([upload([1])])


def test_an_arena_block_is_pinned_in_place_once_and_uploaded_directly(arena):
    first, neighbour = (ferry.empty(100, "uint8", arena=arena) for _ in range(2))
    pins, unpinned = sim.calls("pin"), sim.calls("unpinned_upload")
    for value in range(3):
        for tensor in (first, neighbour):
            pinned = tensor.pin_memory("sim:0")
            tensor.numpy()[:] = value
            assert values(pinned.to("sim:0", non_blocking=True)) == [value] * 100
    assert (sim.calls("pin"), sim.calls("unpinned_upload")) == (pins + 1, unpinned)
    assert arena.stats().copied_bytes == 0
    ordinary = ferry.from_dlpack(np.arange(4)).pin_memory("sim:0")
    assert (values(ordinary.to("sim:0")), sim.calls("unpinned_upload")) == ([0, 1, 2, 3], unpinned)


def test_pages_that_were_given_back_are_pinned_anew():
    arena = ferry.Arena(8 * MIB)
    ferry.empty(4 * MIB, "uint8", arena=arena).pin_memory("sim:0")
    eventually(lambda: arena.stats().reserved_bytes < MIB)
    pins = sim.calls("pin")
    ferry.empty(4 * MIB, "uint8", arena=arena).pin_memory("sim:0")
    assert sim.calls("pin") == pins + 1


def test_a_forked_child_pins_no_device_memory_and_is_told_why_it_cannot_use_it(arena, q):
    tensor, results = ferry.empty(64, "uint8", "sim:0", arena), ferry.Queue(arena=arena)
    if (pid := os.fork()) == 0:
        try:
            results.put(tensor)
        except ferry.DeviceError as error:
            results.put(str(error))
        finally:
            q.get()
            os._exit(0)
    try:
        assert "forked after its parent had started the driver" in results.get(timeout=TIMEOUT)
        del tensor
        eventually(lambda: arena.stats().live_bytes == 0)
    finally:
        q.put(None)
        os.waitpid(pid, 0)


def test_an_arena_that_is_dropped_unmaps_its_segments():
    gc.collect()
    before = sim.calls("unmap_segment")
    ferry.empty(1, "uint8", "sim:0", ferry.Arena())
    eventually(lambda: sim.calls("unmap_segment") > before)


VENDORS_TORCH = """
import numpy as np, torch, tensorferry as ferry
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend as pretend
pretend(rename="sim")
"""


def test_a_torch_tensor_on_a_vendors_device_travels_as_itself():
    printed = run_python(
        VENDORS_TORCH
        + """
q, ours = ferry.Queue(), ferry.from_dlpack(np.arange(4)).to("sim:0")
for tensor in (torch.from_dlpack(ours), torch.from_dlpack(ferry.share(ours))):
    q.put(tensor)
    got = q.get()
    same = got.data_ptr() == tensor.data_ptr()
    values = ferry.from_blob(got.data_ptr(), 4, "int64").to("cpu").numpy()
    print(type(got).__name__, got.device, same, values)
""",
        env=WITH_PLUGINS,
    )
    assert printed == "Tensor sim:0 False [0 1 2 3]\nTensor sim:0 True [0 1 2 3]\n"


def send_a_vendors_torch_tensor_twice(q):
    exec(VENDORS_TORCH, names := {})
    for _ in range(2):
        q.put(names["torch"].from_dlpack(upload([1])))


def test_a_torch_that_lacks_the_device_refuses_its_second_tensor_as_its_first(q):
    finish(start("spawn", send_a_vendors_torch_tensor_twice, q))
    for _ in range(2):
        with pytest.raises(ImportError, match="privateuseone"):
            q.get(timeout=TIMEOUT)


def test_with_no_backend_for_a_vendors_device_the_error_says_so():
    printed = run_python(
        VENDORS_TORCH
        + """
import ctypes
capsule = ferry.empty(4).__dlpack__()
address = ctypes.pythonapi.PyCapsule_GetPointer
address.restype, address.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
ctypes.c_int.from_address(address(capsule, b"dltensor") + 8).value = 12
try:
    ferry.Queue().put(torch.from_dlpack(capsule))
except ferry.DeviceError as error:
    print(error)
""",
        env={"PYTHONPATH": ""},
    )
    assert "no backend is registered for DLPack device type 12" in printed
