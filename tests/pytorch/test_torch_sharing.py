"""What torch has shared stays shared through us, and what we have shared stays so through torch."""

import copy
import io
import multiprocessing
import os
import socket
import time
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.multiprocessing
from support import MIB, TIMEOUT, descriptors, finish, kill, run_python, start

import tensorferry as ferry
from tensorferry.torch import DataLoader


def add_one(tensor):
    with torch.no_grad():
        tensor += 1


def add_one_to_next(get):
    add_one(get())


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_what_torch_shared_is_written_through_our_queue(strategy):
    manager = f"{torch.__path__[0]}/bin/torch_shm_manager"
    if strategy == "file_system" and not os.access(manager, os.X_OK):
        pytest.skip("this build of torch cannot run its manager of shared files")
    program = f"""
        import multiprocessing, torch, tensorferry as ferry
        torch.multiprocessing.set_sharing_strategy("{strategy}")
        q = ferry.Queue()
        child = multiprocessing.get_context("fork").Process(target=lambda: q.get().add_(1))
        child.start()
        weights = torch.zeros(4).share_memory_()
        q.put(weights[1:], copy=False)
        child.join()
        print(weights.tolist())
    """
    assert run_python(program) == "[0.0, 1.0, 1.0, 1.0]\n"


def test_what_torch_shared_is_written_through_our_pools():
    model = torch.nn.Linear(2, 2)
    before = model.bias.tolist()
    with ferry.Executor(1) as executor, ferry.get_context("fork").Pool(1) as pool:
        executor.submit(int).result()
        model.share_memory()
        executor.submit(add_one, model.bias).result()
        pool.apply(add_one, (model.bias,))
    assert model.bias.tolist() == pytest.approx([it + 2 for it in before])


def test_a_snapshot_of_what_torch_shared_is_a_copy(ferried, arena):
    weights = torch.zeros(4).share_memory_()
    arena.store.put("weights", weights)
    snapshot = ferried(weights, copy=True)
    weights += 1
    assert snapshot.sum() == arena.store.get("weights").sum() == 0


def send_shared_and_wait(q, sent):
    tensors = [torch.full((4,), i).share_memory_() for i in range(300)]
    q.put(tensors)
    q.put(tensors[7])
    sent.put(None)
    ferry.Queue().get()


def test_what_torch_shared_outlives_a_killed_sender(arena, q, no_gc):
    sent, before = ferry.Queue(arena=arena), descriptors()
    sender = start("fork", send_shared_and_wait, q, sent)
    sent.get(timeout=TIMEOUT)
    kill(sender)
    sender.close()
    tensors = q.get_nowait()
    q.get_nowait().add_(1000)
    assert [it[0].item() for it in tensors[6:9]] == [6, 1007, 8]
    del tensors
    assert descriptors() == before


def test_weights_that_go_with_every_task_take_one_descriptor(q):
    weights = torch.zeros(4).share_memory_()
    for number in range(2000):
        q.put((number, weights))
    for _ in range(2000):
        q.get_nowait()[1].add_(1)
    assert weights.tolist() == [2000] * 4


def send_a_connection(q):
    ours, theirs = multiprocessing.Pipe()
    ours.send("hello")
    q.put((theirs, socket.socket(socket.AF_UNIX)))


def test_connections_and_sockets_outlive_their_sender(q):
    finish(start("fork", send_a_connection, q))
    connection, unbound = q.get_nowait()
    with connection, unbound:
        assert (connection.recv(), unbound.family) == ("hello", socket.AF_UNIX)


def test_no_copy_of_a_connection_stays_behind(arena, ferried):
    ours, theirs = multiprocessing.Pipe()
    ferried(theirs).close()
    ferry.Queue(arena=arena).put(theirs)
    theirs.close()
    arena.stats()
    assert ours.poll(0)


def test_a_mapped_checkpoint_is_sent_as_a_copy(ferried, tmp_path):
    torch.save(torch.arange(4), tmp_path / "weights.pt")
    assert ferried(torch.load(tmp_path / "weights.pt", mmap=True)).tolist() == [0, 1, 2, 3]


def test_what_we_shared_says_so_and_stays_where_it_is(arena, ferried):
    made = torch.from_dlpack(ferry.empty(4, arena=arena))
    over_numpy = torch.from_numpy(ferry.share(np.zeros(4), arena))
    for tensor in (ferry.share(torch.zeros(4), arena), made, over_numpy, ferried(torch.zeros(4))):
        address = tensor.data_ptr()
        assert tensor.is_shared() and tensor.share_memory_().data_ptr() == address
    for tensor in (torch.zeros(4), torch.from_numpy(ferried(np.zeros(4)))):
        assert not tensor.is_shared() and tensor.share_memory_().is_shared()


def test_torch_is_told_even_if_it_is_imported_later():
    program = """
        import numpy as np, tensorferry as ferry
        array = ferry.share(np.zeros(4))
        import torch
        print(torch.from_numpy(array).is_shared())
    """
    assert run_python(program) == "True\n"


@pytest.mark.parametrize("route", ["queue", "pipe"])
@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_what_we_shared_is_written_through_torchs_routes(route, zeros):
    if route == "queue":
        torchs = torch.multiprocessing.get_context("fork").Queue()
        put, get = torchs.put, torchs.get
    else:
        ours, theirs = multiprocessing.Pipe()
        put, get = ours.send, theirs.recv
    child = start("fork", add_one_to_next, get)
    # The child has never heard of this arena.
    weights = ferry.share(zeros(4), arena := ferry.Arena())
    (q := ferry.Queue(arena=arena)).put(weights)
    earlier = q.get_nowait()
    put(weights[1:])
    finish(child)
    assert weights.tolist() == earlier.tolist() == [0, 1, 1, 1]


def test_a_shared_array_in_a_pipe_outlives_its_sender():
    ours, theirs = multiprocessing.Pipe()
    finish(start("fork", lambda: theirs.send(ferry.share(np.arange(3), ferry.Arena()))))
    assert ours.recv().tolist() == [0, 1, 2]


class Special:
    pass


def test_another_librarys_reducer_override_works_beside_ours(monkeypatch, ferried):
    def override(pickler, obj):
        return (str, ("theirs",)) if isinstance(obj, Special) else NotImplemented

    monkeypatch.setattr(ForkingPickler, "reducer_override", override, raising=False)
    weights, (ours, theirs) = ferry.share(torch.zeros(4)), multiprocessing.Pipe()
    ours.send([Special(), weights])
    for special, received in (theirs.recv(), ferried([Special(), torch.zeros(4)])):
        received += 1
        assert special == "theirs"
    assert weights.sum() == 4


def test_our_import_leaves_another_librarys_reducer_override():
    program = """
        from multiprocessing.reduction import ForkingPickler
        ForkingPickler.reducer_override = lambda _, it: (int, ()) if it is ... else NotImplemented
        import tensorferry
        print(ForkingPickler.loads(ForkingPickler.dumps([...])))
    """
    assert run_python(program) == "[0]\n"


def saved_size(obj):
    torch.save(obj, file := io.BytesIO())
    return file.tell()


@pytest.mark.parametrize("prepare", [lambda it, _: it, ferry.share])
@pytest.mark.parametrize("with_whole", [True, False])
def test_views_of_one_storage_arrive_as_that(ferried, arena, prepare, with_whole):
    whole = prepare(torch.arange(100_000.0), arena)
    views = [whole[10:60_000], whole[60_000:].view(2, -1), whole[5::2], *[whole] * with_whole]
    received = ferried(views)
    assert [it.storage_offset() for it in received] == [it.storage_offset() for it in views]
    assert saved_size(received) == saved_size(views)
    copies = copy.deepcopy(received)
    copies[2].fill_(-1)
    assert (copies[0][:2].tolist(), copies[1][0, :2].tolist()) == ([10, -1], [60_000, -1])


def test_two_rows_of_a_large_tensor_take_only_their_own_room(ferried, arena):
    table = torch.ones(1000, 1000)
    rows = ferried([table[3], table[900]])
    assert arena.stats().live_bytes == sum(row.nbytes for row in rows)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("size", [4, MIB])
def test_no_reader_can_spoil_a_stored_version(arena, ferried, size):
    arena.store.put("w", [np.zeros(size), ferry.from_dlpack(np.zeros(size))])
    for array, tensor in (arena.store.get("w"), ferried(arena.store.get("w"))):
        assert torch.from_numpy(array).add_(1).sum() == size
        # Before 2.9, torch's DLPack has no way to take what is read-only.
        is_new = torch.__version__ >= "2.9"
        view = torch.from_dlpack(tensor) if is_new else torch.from_numpy(tensor.numpy())
        assert view.add_(1).sum() == size
    assert [np.asarray(it).sum() for it in arena.store.get("w")] == [0, 0]


class Scaling(torch.utils.data.Dataset):
    def __init__(self, arrays):
        self.arrays = arrays

    def __len__(self):
        return len(self.arrays)

    def __getitem__(self, index):
        self.arrays[index] /= 255
        return self.arrays[index]


def test_torchs_own_forked_workers_do_not_write_to_a_pools_results():
    with ferry.Executor(1) as pool:
        results = list(pool.map(np.full, [10, 100_000], [255.0] * 2))
    loader = torch.utils.data.DataLoader(Scaling(results), None, num_workers=1)
    assert [batch.mean().item() for _ in range(2) for batch in loader] == [1] * 4
    assert [it.mean() for it in results] == [255] * 2


@pytest.mark.parametrize(
    "share", [ferry.share, torch.Tensor.share_memory_, lambda it: ferry.share(it.numpy())]
)
@pytest.mark.parametrize("rows", [1, 4])
def test_a_batch_never_aliases_the_dataset(share, rows):
    dataset = share(torch.ones(rows, 1000))
    for batch in DataLoader(dataset, batch_size=None, num_workers=1):
        batch *= 2
    assert dataset.mean() == 1


def test_a_batch_made_without_workers_is_the_processs_own():
    (batch,) = DataLoader(torch.ones(2, MIB), batch_size=2)
    finish(start("fork", lambda: batch.numpy().fill(0)))
    assert not batch.is_shared() and batch.numpy().all()


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_a_program_may_keep_more_results_and_batches_than_the_arena_holds(ones):
    context = ferry.get_context("fork", ferry.Arena(64 * MIB))
    # OpenMP's threads do not survive a fork, and torch would wait for them.
    setup = (torch.set_num_threads, (1,))
    with ferry.Executor(2, context, *setup) as executor, context.Pool(2, *setup) as pool:
        kept = [*executor.map(ones, [MIB] * 20), *pool.imap(ones, [MIB] * 20)]
    dataset = [ones(MIB // 4)] * 80
    kept += DataLoader(dataset, 2, num_workers=1, multiprocessing_context=context)
    assert len(kept) == 80 and all(it.min() == it.max() == 1 for it in kept)


def add_one_to(tensor):
    tensor.numpy()[:] += 1


@pytest.mark.parametrize("ask", [torch.Tensor.share_memory_, lambda it: it])
def test_a_crowded_arena_ends_no_sharing(ask):
    context = ferry.get_context("fork", arena := ferry.Arena(64 * MIB))
    with context.Pool(1, torch.set_num_threads, (1,)) as pool:
        result = ask(pool.apply(torch.zeros, (5 * MIB,)))
        with_the_rest = ferry.empty(30 * MIB, "uint8", arena=arena)
        pool.apply(add_one_to, (result,))
    assert result.min() == 1 and with_the_rest.nbytes


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_loader_may_fetch_more_ahead_than_the_arena_holds():
    context = ferry.get_context("fork", ferry.Arena(32 * MIB))
    dataset = [torch.full((MIB,), it) for it in map(float, range(24))]
    batches = iter(DataLoader(dataset, 2, num_workers=4, multiprocessing_context=context))
    time.sleep(0.5)
    assert [batch[:, -1].tolist() for batch in batches] == [[it, it + 1] for it in range(0, 24, 2)]


def test_torchs_own_loader_does_not_write_to_a_shared_dataset():
    dataset = ferry.share(np.zeros((4, 3)))
    for batch in torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1):
        batch += 1
    assert not dataset.any()


def test_a_shared_array_stays_shared_after_its_sender_has_gone():
    shared, queue = ferry.share(np.zeros(4)), multiprocessing.Queue()
    finish(start("fork", queue.put, shared))
    queue.get()[:] = 1
    assert shared.all()


def test_an_array_that_nobody_has_any_more_is_not_taken_for_a_later_one(arena):
    queue = multiprocessing.Queue()
    finish(start("fork", lambda: queue.put(ferry.share(np.ones(4), arena))))
    arena.stats()
    later = ferry.share(np.zeros(4), arena)
    assert queue.get().all() and not later.any()


def test_torch_can_be_imported_after_a_reload():
    program = "import importlib, tensorferry; importlib.reload(tensorferry); import torch"
    assert run_python(f"{program}; print(tensorferry.share(torch.ones(1)).is_shared())") == "True\n"
