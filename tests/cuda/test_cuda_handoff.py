"""CUDA tensors between processes. This process has started the driver, so children are spawned."""

import collections
import multiprocessing

import cuda_driver as cu
import pytest
from support import MIB, TIMEOUT, eventually, finish, kill, run_python, start

import tensorferry as ferry

N = 4096
COSTLY = (
    "cuMemcpyHtoD",
    "cuMemcpyDtoH",
    "cuMemcpyDtoD",
    "cuMemcpy2D",
    "cuMemcpyPeer",
    "cuCtxSynchronize",
    "cuStreamSynchronize",
    "cuEventSynchronize",
    "cuMemAlloc",
    "cuMemCreate",
    "cuMemImport",
    "cuMemMap",
    "cuIpcOpen",
)


def counts():
    return collections.Counter({name: cu.calls(name) for name in COSTLY})


def filled(arena, byte, nbytes=N):
    tensor = ferry.empty(nbytes, "uint8", "cuda:0", arena)
    cu.fill(0, tensor.data_ptr, nbytes, byte)
    return tensor


def foreign(byte, freed=None):
    def free(address):
        cu.start()
        cu.free(address)
        if freed is not None:
            freed.append(address)

    return ferry.from_blob(cu.allocate(N, byte), N, "uint8", deleter=free)


def contents(tensor):
    return set(tensor.to("cpu").numpy().flat)


def answer_with_counts(q, back):
    while q.get(timeout=TIMEOUT) is not None:
        back.put(counts())


def send_and_count(q, back, results, in_arena):
    cu.start()
    tensor = foreign(1)

    def trips(count):
        for _ in range(count):
            q.put(filled(q.arena, 1) if in_arena else tensor)
            theirs = back.get(timeout=TIMEOUT)
        return counts(), theirs

    before, after = trips(20), trips(100)
    results.put([dict(late - early) for early, late in zip(before, after, strict=True)])
    q.put(None)


def steady_costs(q, back, in_arena):
    """The costly calls of a new sender and a new receiver in 100 trips, once both are warm."""
    results, receiver = ferry.Queue(arena=q.arena), start("spawn", answer_with_counts, q, back)
    finish(start("spawn", send_and_count, q, back, results, in_arena))
    finish(receiver)
    return results.get_nowait()


def test_an_arena_tensor_costs_no_copy_wait_or_import(fake, arena, q, back):
    assert steady_costs(q, back, in_arena=True) == [{}, {}]
    assert arena.stats().copied_bytes == 0


def test_a_foreign_tensor_costs_one_copy_and_nothing_else(fake, arena, q, back):
    assert steady_costs(q, back, in_arena=False) == [{"cuMemcpyDtoD": 100}, {}]
    assert arena.stats().copied_bytes == 120 * N


def test_twenty_thousand_tensors_take_one_import_a_segment_and_then_none(fake, arena, q, back):
    # A process's first allocation also makes a segment to see whether the device can share.
    filled(ferry.Arena(), 1)
    receiver, created = start("spawn", answer_with_counts, q, back), cu.calls("cuMemCreate")
    messages = [[filled(arena, 1, 512) for _ in range(200)] for _ in range(100)]
    created = cu.calls("cuMemCreate") - created
    for _ in range(2):
        for message in messages:
            q.put(message)
            theirs = back.get(timeout=TIMEOUT)
        assert theirs["cuMemImport"] == created < 10
    q.put(None)
    finish(receiver)


def answer_with_contents(q, back):
    back.put("ready")
    while (tensor := q.get(timeout=TIMEOUT)) is not None:
        back.put(contents(tensor))
        del tensor


@pytest.fixture
def reader(q, back):
    process = start("spawn", answer_with_contents, q, back)
    assert back.get(timeout=TIMEOUT) == "ready"
    yield process
    q.put(None)
    finish(process)


@pytest.mark.parametrize("kind", ["arena", "foreign", "lent"])
def test_put_does_not_wait_for_the_senders_kernel_and_get_does(arena, q, back, reader, kind):
    tensor = filled(arena, 0) if kind == "arena" else foreign(0)
    cu.call("cuCtxSynchronize")
    with ferry.Stream("cuda:0") as stream, cu.held(stream.handle):
        cu.fill(stream.handle, tensor.data_ptr, N, 9)
        q.put(ferry.lend(tensor) if kind == "lent" else tensor)
    assert back.get(timeout=TIMEOUT) == {9}


def send_unfinished(q, sent, never):
    cu.start()
    tensor = filled(q.arena, 0)
    with cu.held(0, TIMEOUT):
        q.put(tensor)
        sent.put("sent")
        never.get()


def test_a_sender_killed_before_its_kernel_finished_is_reported(q):
    sent, never = ferry.Queue(arena=q.arena), ferry.Queue(arena=q.arena)
    sender = start("spawn", send_unfinished, q, sent, never)
    assert sent.get(timeout=TIMEOUT) == "sent"
    kill(sender)
    with pytest.raises(ferry.PeerDiedError):
        q.get(timeout=TIMEOUT)


def describe_arrival(q, back):
    try:
        tensor = q.get(timeout=TIMEOUT)
    except ferry.DeviceError as error:
        return back.put(str(error))
    uuid = ferry.backend("cuda").get_device_properties(tensor.device).uuid
    back.put((str(tensor.device), uuid, contents(tensor)))


@pytest.mark.parametrize("lent", [False, True])
def test_a_device_is_found_by_identity_in_any_order(
    cuda, two_gpus, arena, q, back, monkeypatch, lent
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(reversed(two_gpus)))
    q.put(ferry.lend(foreign(4)) if lent else filled(arena, 4))
    finish(start("spawn", describe_arrival, q, back))
    assert back.get_nowait() == ("cuda:1", cuda.get_device_properties(0).uuid, {4})


def test_a_device_that_the_receiver_cannot_see_is_named(
    cuda, two_gpus, arena, q, back, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", two_gpus[1])
    q.put(filled(arena, 4))
    finish(start("spawn", describe_arrival, q, back))
    assert cuda.get_device_properties(0).uuid.hex() in back.get_nowait()


def test_a_receiver_with_no_gpu_is_told_why(arena, q, back, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    q.put(filled(arena, 4))
    finish(start("spawn", describe_arrival, q, back))
    assert "CUDA_VISIBLE_DEVICES hides them all" in back.get_nowait()


def add_a_mark_and_hold(q, back, go):
    cu.start()
    tensor = q.get(timeout=TIMEOUT)
    cu.fill(0, tensor.data_ptr, 1, 6)
    back.put(contents(tensor))
    go.get(timeout=TIMEOUT)


def forward(source, target):
    target.put(source.get(timeout=TIMEOUT))


@pytest.mark.parametrize("ending", ["exits", "is killed"])
def test_a_loan_is_forwarded_uncopied_and_freed_when_its_last_borrower(arena, q, back, ending):
    freed, onward, go = [], ferry.Queue(arena=arena), ferry.Queue(arena=arena)
    whole = foreign(5, freed)
    address = whole.data_ptr
    q.put(ferry.lend(ferry.from_blob(address + 1000, 100, "uint8", owner=whole)))
    del whole
    borrower = start("spawn", add_a_mark_and_hold, onward, back, go)
    finish(start("spawn", forward, q, onward))
    assert back.get(timeout=TIMEOUT) == {5, 6}
    assert (cu.read(address + 1000, 1), cu.read(address, 1000)) == ({6}, {5})
    assert (arena.stats().copied_bytes, freed) == (0, [])
    if ending == "exits":
        go.put(None)
        finish(borrower)
    else:
        kill(borrower)
    eventually(lambda: arena.stats() and freed == [address])


def test_a_loan_that_comes_home_is_the_same_memory(ferried):
    tensor = foreign(5)
    assert ferried(ferry.lend(tensor)).data_ptr == tensor.data_ptr


@pytest.mark.parametrize("reason", ["managed memory", "expandable_segments"])
def test_what_cannot_be_lent_says_why_and_can_still_be_copied(ferried, reason):
    if reason == "managed memory":
        address = cu.ask("cuMemAllocManaged", N, 1)
    else:
        address = cu.map_segment(cu.create_segment(cu.granularity()), cu.granularity())
    cu.fill(0, address, N, 2)
    tensor = ferry.from_blob(address, N, "uint8")
    with pytest.raises(ferry.DeviceError, match=reason):
        ferried(ferry.lend(tensor))
    assert contents(ferried(tensor)) == {2}


def test_a_pinned_arena_block_is_uploaded_in_stream_order(cuda, arena):
    host, target = ferry.empty(MIB, "uint8", arena=arena), cuda.empty(MIB, "uint8")
    pinned = host.pin_memory("cuda:0")
    with cu.held(0):
        target.copy_(pinned, non_blocking=True)
        host.numpy()[:] = 3
    assert contents(target) == {3}


def test_forked_children_use_the_gpu_if_their_parent_only_asked_about_it():
    program = """
        import multiprocessing, numpy as np, tensorferry as ferry
        def child():
            q.put(ferry.from_dlpack(np.full(3, 7)).to("cuda:0"))
        assert ferry.backend("cuda").is_available()
        assert str(ferry.device_of(np.ones(1).ctypes.data)) == "cpu"
        q = ferry.Queue()
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join()
        print((tensor := q.get(timeout=60)).device, tensor.to("cpu").numpy())
    """
    assert run_python(program) == "cuda:0 [7 7 7]\n"


def test_a_forked_worker_may_choose_its_gpu_after_its_parent_counted_two(two_gpus):
    program = f"""
        import multiprocessing, os, tensorferry as ferry
        def child():
            os.environ["CUDA_VISIBLE_DEVICES"] = {two_gpus[1]!r}
            q.put(ferry.empty(1, device="cuda:0"))
            print(ferry.backend("cuda").device_count(), flush=True)
        assert ferry.backend("cuda").device_count() > 1
        q = ferry.Queue()
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join()
        print(q.get(timeout=5).device)
    """
    assert run_python(program) == "1\ncuda:1\n"


def test_a_child_forked_after_another_library_started_cuda_is_told_to_spawn():
    program = """
        import ctypes, os, tensorferry as ferry
        assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
        if os.fork() == 0:
            for use in (lambda: ferry.empty(1, device="cuda:0"),
                        lambda: ferry.from_blob(4096, 1, "uint8", device="cuda:0")):
                try:
                    use()
                except ferry.DeviceError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(program).count("use the spawn or forkserver start method") == 2


def test_a_child_forked_too_late_keeps_the_host_and_harms_no_gpu_tensor(arena, q):
    tensors = [filled(arena, 8), foreign(8)]

    def child():
        with pytest.raises(ferry.DeviceError, match="forked"):
            contents(tensors[0])
        tensors.clear()
        q.put(ferry.empty(3, arena=arena))

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    finish(process)
    assert q.get_nowait().shape == (3,)
    assert list(map(contents, tensors)) == [{8}, {8}]
