"""`tensorferry.torch`, held against torch's own loader and collation."""

import collections
import copy
import inspect
import pickle
import random
import threading
import time
import types

import numpy as np
import pytest
import torch
from support import MIB, descriptors, eventually, finish, run_python, start, with_small_dev_shm
from support.loading import Computed, Stream, assert_same, noisy, seed_all, within
from torch.utils import data

import tensorferry as ferry
from tensorferry.torch import DataLoader, collate, share_
from tensorferry.torch._stats import Meter

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def shift_seeds(worker):
    random.seed(worker)


def epochs(loader_class, dataset, options):
    seed_all()
    loader = loader_class(dataset, **{"batch_size": 4, **options})
    return [list(loader), next(iter(loader)), list(loader), torch.rand(1)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Computed(10, noisy), {"shuffle": True, "worker_init_fn": shift_seeds}),
        (Computed(10, noisy), {"shuffle": True, "drop_last": True, "persistent_workers": True}),
        (Computed(5, noisy), {"batch_size": None}),
        (Computed(5, noisy), {"batch_size": 1, "batch_sampler": [[4], [0, 2]]}),
        (Computed(5, noisy), {"collate_fn": lambda samples: [it["image"] for it in samples]}),
        (Stream(), {"persistent_workers": True}),
        (Stream(), {}),
        (Stream(), {"drop_last": True}),
        (Stream(), {"batch_size": None}),
        (data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter(), {}),
    ],
)
def test_the_same_seed_gives_torchs_batches(dataset, options, workers):
    persistent = bool(workers and options.get("persistent_workers"))
    options = {**options, "num_workers": workers, "persistent_workers": persistent}
    options["multiprocessing_context"] = "fork" if workers else None
    assert_same(epochs(DataLoader, dataset, options), epochs(data.DataLoader, dataset, options))


def test_it_is_torchs_loader_with_torchs_arguments():
    assert inspect.signature(DataLoader.__init__) == inspect.signature(data.DataLoader.__init__)
    loader = DataLoader[int](range(5), 2, num_workers=1)
    assert (len(loader), len(list(loader))) == (3, 3)
    assert loader.collate_fn is data.default_collate
    assert DataLoader(range(5)).multiprocessing_context is None
    assert len(list(pickle.loads(pickle.dumps(loader)))) == 3


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subclass_behaves_as_over_torchs_loader(workers):
    def history(base):
        events = []

        class Counting(base):
            iterators = 0

            def _get_iterator(self):
                self.iterators += 1
                return super()._get_iterator()

        class Wrapper(Counting):
            def __getattr__(self, name):
                return getattr(self.dataset, name)

            def __del__(self):
                events.append("closed")

        loader = Wrapper(range(1, 4), 2, num_workers=workers)
        return [[it.tolist() for it in loader], loader.start, loader.iterators, *events]

    assert history(DataLoader) == history(data.DataLoader) == [[[1, 2], [3]], 1, 1]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_the_other_start_methods(method):
    dataset = ferry.share(data.TensorDataset(torch.arange(8)))
    copied = ferry.default_arena().stats().copied_bytes
    loader = DataLoader(dataset, 4, num_workers=1, multiprocessing_context=method)
    assert [batch.tolist() for (batch,) in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert ferry.default_arena().stats().copied_bytes == copied


def test_batches_are_born_in_memory_that_is_reused():
    arena = ferry.Arena(10 * MIB)
    dataset = Computed(400, lambda index: (np.full(MIB // 4, index % 256, "uint8"), index))
    for images, labels in DataLoader(dataset, 4, **within(arena)):
        assert images[:, -1].tolist() == (labels % 256).tolist()
    del images, labels
    assert (arena.stats().copied_bytes, arena.stats().live_bytes) == (0, 0)


def test_with_no_worker_only_large_tensors_use_the_arena_and_all_keep_torchs_layout(no_gc):
    image, clip = torch.rand(256, 256, 3).permute(2, 0, 1), torch.rand(2, 256, 256, 3)
    dataset = [(image, clip.permute(0, 3, 1, 2), torch.ones(3), 7)] * 2
    before = ferry.default_arena().stats().live_bytes
    (ours,), (theirs,) = DataLoader(dataset, 2), data.DataLoader(dataset, 2)
    assert ferry.default_arena().stats().live_bytes - before == 2 * image.nbytes
    assert_same(ours, theirs)
    assert [it.stride() for it in ours] == [it.stride() for it in theirs]


def test_with_no_worker_a_full_arena_is_no_error(monkeypatch):
    monkeypatch.setattr(
        "tensorferry._interop.torch_collation.empty_implicit",
        lambda shape, dtype, *_: ferry.empty(shape, dtype, arena=ferry.Arena(MIB)),
    )
    assert [int(it.sum()) for it in DataLoader([torch.ones(MIB)])] == [MIB]


def test_batches_can_be_kept_for_ever(arena):
    before = descriptors()
    kept = list(DataLoader(range(3000), **within(arena)))
    list(DataLoader(range(-100, 0), **within(arena)))
    assert torch.cat(kept).tolist() == list(range(3000))
    assert descriptors() <= before + 2


@pytest.mark.parametrize("how", ["default", "unbatched", "custom", "registered"])
def test_a_reused_buffer_never_changes_a_delivered_batch(arena, how, monkeypatch):
    dataset = Computed(20, torch.zeros(4).fill_)
    if how == "registered":
        table = data._utils.collate.default_collate_fn_map
        monkeypatch.setitem(table, torch.Tensor, lambda samples, **_: samples[0])
    options = {"unbatched": {"batch_size": None}, "custom": {"collate_fn": lambda it: it[0]}}
    batches = list(DataLoader(dataset, **options.get(how, {}), **within(arena)))
    assert [int(batch.max()) for batch in batches] == list(range(20))


def test_what_a_custom_function_collates_is_not_copied_again(arena):
    def with_count(samples):
        return collate(samples, arena), len(samples)

    batches = DataLoader(torch.arange(3), 2, collate_fn=with_count, **within(arena))
    assert [(it.tolist(), count) for it, count in batches] == [([0, 1], 2), ([2], 1)]
    assert arena.stats().copied_bytes == 0


def test_a_workers_error_is_raised_in_its_place_and_the_rest_follow():
    batches = iter(DataLoader(Computed(3, lambda index: 1 // (index - 1)), **within(None)))
    assert next(batches) == -1
    with pytest.raises(ZeroDivisionError, match=r"in DataLoader worker process 1\.\nOriginal"):
        next(batches)
    assert list(batches) == [1]


@pytest.mark.parametrize(
    ("sample", "options", "expected"),
    [
        (lambda _: threading.Lock(), {"collate_fn": list}, TypeError),
        (lambda _: torch.ones(MIB), {"collate_fn": list}, ferry.ArenaFullError),
        (lambda _: torch.ones(MIB), {}, ferry.ArenaFullError),
    ],
)
def test_a_batch_that_cannot_be_sent_is_a_workers_error(sample, options, expected):
    with pytest.raises(expected, match="in DataLoader worker process 0"):
        list(DataLoader(Computed(1, sample), **options, **within(ferry.Arena(MIB))))


def test_out_of_order_a_slow_batch_holds_up_no_other():
    release = ferry.Queue()
    loader = DataLoader(Computed(20, lambda index: index or release.get()), **within(None))
    loader.in_order = False
    batches = iter(loader)
    early = [int(next(batches)) for _ in range(18)]
    release.put(0)
    assert sorted(early + [int(it) for it in batches]) == list(range(20))


class Boxed:
    def __init__(self, samples):
        self.images = collate(samples)

    def pin_memory(self):
        self.images = self.images.pin_memory()
        return self


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("collate_fn", [None, Boxed])
def test_a_batch_is_pinned_where_it_lies(workers, collate_fn, monkeypatch):
    """The simulated device stands in for torch's accelerator."""
    monkeypatch.setattr("tensorferry.torch._pinning._accelerator", lambda: "sim:0")
    samples = torch.arange(4.0).unsqueeze(1).repeat(1, MIB // 16)
    options = {"num_workers": workers, "collate_fn": collate_fn, "pin_memory": True}
    options["multiprocessing_context"] = "fork" if workers else None
    arena, made = ferry.default_arena(), []
    monkeypatch.setattr(
        "tensorferry.torch._pinning.from_dlpack",
        lambda it: made.append(it) or ferry.from_dlpack(it),
    )
    copied = arena.stats().copied_bytes
    pinned = [getattr(it, "images", it) for it in DataLoader(samples, 2, **options)]
    assert torch.equal(torch.cat(pinned), samples) and arena.stats().copied_bytes == copied
    for view, batch in zip(pinned, made, strict=True):
        batch.fill_(-1)
        assert view.data_ptr() != batch.data_ptr() and view.unique().tolist() == [-1]


def test_with_no_accelerator_pinning_warns(monkeypatch):
    monkeypatch.setattr("tensorferry.torch._pinning._accelerator", lambda: None)
    with pytest.warns(UserWarning, match="no accelerator"):
        assert list(DataLoader(range(2), pin_memory=True)) == [0, 1]


def test_stats_count_an_epoch():
    slow = DataLoader(Computed(8, lambda _: time.sleep(0.05) or 0), **within(None))
    assert slow.stats().batches == 0
    list(slow)
    stats = slow.stats()
    assert (stats.batches, stats.replaced_workers) == (8, 0)
    assert stats.waited_seconds <= stats.elapsed_seconds and stats.startup_seconds >= 0.05


@pytest.mark.parametrize(
    ("wait", "work", "cpu", "expected"),
    [(0.9, 2, 0.1, True), (0.01, 2, 0.1, False), (0.9, 0.2, 0.1, False), (0.9, 2, 2, False)],
    ids=["starved", "fed", "idle workers", "no free CPU"],
)
def test_the_advice(wait, work, cpu, expected, monkeypatch):
    """Two workers on two CPUs give a batch every second."""
    clock = types.SimpleNamespace(now=0, process_time=lambda: 0)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr("tensorferry.torch._stats.time", clock)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(2))
    meter = Meter(2)
    for clock.now in range(1, 102):
        meter.count_work(work, cpu)
        meter.count_batch(clock.now - wait)
    assert meter.stats().waited_seconds == pytest.approx(100 * wait)
    assert meter.stats().more_workers_would_help == expected


def test_ordinary_tensors_of_the_caller_are_not_visited_by_a_forked_worker():
    from tensorferry._mp.inheritance import _ReferenceCounts

    flat = [torch.empty(0) for _ in range(60_000)]
    for tensors in (flat, [[torch.empty(0) for _ in range(200)] for _ in range(200)]):
        assert len(list(_ReferenceCounts().unreachable([tensors]))) < 3000


def test_persistent_workers_do_not_pin_the_batches_of_other_loaders(arena):
    large = Computed(8, lambda _: torch.ones(MIB, dtype=torch.uint8))
    kept = list(DataLoader(large, **within(arena)))
    model = share_(torch.nn.Linear(1024, 1024), arena)
    before = arena.stats().live_bytes
    unfinished = iter(DataLoader(large, **within(arena)))
    eventually(lambda: arena.stats().live_bytes >= before + 4 * MIB)
    loader = DataLoader(kept[:2], persistent_workers=True, **within(arena))
    assert len(list(loader)) == 2
    del kept, model, unfinished
    eventually(lambda: arena.stats().live_bytes < 3 * MIB)
    assert [int(batch.sum()) for batch in loader] == [MIB] * 2


def test_it_needs_no_room_in_dev_shm_and_patches_nothing():
    program = """
        import sys, tensorferry as ferry
        assert "torch" not in sys.modules and "concurrent.futures" not in sys.modules
        import torch
        from torch.utils.data import _utils, dataloader
        def state():
            parts = (dataloader, dataloader.DataLoader, _utils.collate, _utils.worker)
            return [dict(vars(it)) for it in parts], dict(_utils.collate.default_collate_fn_map)
        before = state()
        from tensorferry.torch import DataLoader
        # torch itself moves a dataset's tensors there for a worker that is not forked.
        samples = torch.zeros(16, 1 << 18)
        batches = list(DataLoader(samples, 4, num_workers=1, multiprocessing_context="fork"))
        batches += DataLoader(samples.numpy(), 4, num_workers=1)
        print(sum(batch.nbytes for batch in batches) >> 20)
        assert "/dev/shm/torch" not in open("/proc/self/maps").read()
        assert state() == before
    """
    assert run_python(program, prefix=with_small_dev_shm()) == "32\n"


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "samples",
    [
        [noisy(0), noisy(1)],
        [torch.tensor(1), torch.tensor(2)],
        [torch.ones(2, dtype=torch.int8), torch.ones(2)],
        [torch.ones(2), torch.ones(2, requires_grad=True)],
        [torch.ones(2).as_subclass(Marked)] * 2,
        [torch.ones(2, dtype=torch.complex64).conj()] * 2,
        [collections.OrderedDict(a=1.5, b=b"x")] * 2,
    ],
)
def test_collate_gives_what_torchs_does(samples):
    assert_same(collate(samples), data.default_collate(samples))


@pytest.mark.parametrize(
    "samples",
    [
        *([torch.ones(1), other] for other in (torch.ones(2), None, 1, np.ones(1, "float32"))),
        *([it] for it in (None, torch.eye(2).to_sparse(), np.array(["a"]))),
    ],
)
def test_collate_refuses_what_torchs_does(samples):
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        data.default_collate(samples)
    with pytest.raises(theirs.type) as ours:
        collate(samples)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_8_bit_floats_are_collated_into_the_arena(dtype, shape, arena, ferried):
    samples = [torch.full(shape, value).to(dtype) for value in (1.0, 2.0)]
    batch = ferried(collate(samples, arena), copy=False)
    assert batch.dtype == dtype and torch.equal(batch.float(), torch.stack(samples).float())


def test_a_collated_batch_is_sent_with_no_copy(arena, ferried):
    batch = collate([noisy(0), noisy(1)], arena)
    assert ferried(batch, copy=False)["image"].data_ptr() == batch["image"].data_ptr()
    assert arena.stats().copied_bytes == 0


def test_share_moves_a_module_in_place(arena, ferried):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(2)), torch.nn.BatchNorm1d(2))
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model(torch.rand(3, 2)).square().sum().backward()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert share_(model, arena) is model
    assert_same(dict(model.state_dict()), before)
    twin = ferried(model, copy=False)
    ferried([it.grad for it in model.parameters()], copy=False)
    optimizer.step()
    assert twin[0].weight is twin[1].weight
    assert torch.equal(twin[2].weight, model[2].weight)
    assert not torch.equal(twin[2].weight, before["2.weight"])


@pytest.mark.parametrize("made_for_inference", [False, True])
@pytest.mark.parametrize("shared_in_inference", [False, True])
def test_share_keeps_a_module_fit_for_its_use(made_for_inference, shared_in_inference, ferried, q):
    with torch.inference_mode(made_for_inference):
        model = torch.nn.Linear(2, 1, bias=False).requires_grad_(not made_for_inference)
    before = model.weight.tolist()
    with torch.inference_mode(shared_in_inference):
        share_(model, q.arena)
    assert model.weight.is_inference() == made_for_inference
    assert ferried(model, copy=False).weight.tolist() == before
    output = model(torch.ones(2, requires_grad=not made_for_inference))
    assert output.requires_grad != made_for_inference


def test_share_moves_all_or_nothing():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(1024, 1024))
    addresses = [it.data_ptr() for it in model.parameters()]
    with pytest.raises(ferry.ArenaFullError):
        share_(model, arena := ferry.Arena(MIB))
    assert ([it.data_ptr() for it in model.parameters()], arena.stats().live_bytes) == (
        addresses,
        0,
    )
    with pytest.raises(TypeError, match="not a Tensor"):
        share_(torch.ones(1))


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(3, 2)).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "make",
    [
        *(getattr(torch.optim, it) for it in "Adam AdamW RMSprop Adagrad Adadelta NAdam".split()),
        lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9),
    ],
)
def test_a_shared_optimizer_steps_as_one_in_all_processes(make):
    alone = torch.nn.Linear(2, 2)
    shared = share_(copy.deepcopy(alone))
    reference, optimizer = make(alone.parameters()), share_(make(shared.parameters()))
    # torch refuses a backward pass in a fork once its threads have run, so the parent does that.
    shared(torch.ones(3, 2)).square().sum().backward()
    finish(start("fork", optimizer.step))
    for pair in [(shared, optimizer), (alone, reference), (alone, reference)]:
        step(*pair)
    assert_same(optimizer.state_dict()["state"], reference.state_dict()["state"])
    assert torch.equal(shared.weight, alone.weight)


def test_an_optimizer_whose_first_state_is_unknown_must_step_first():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9, dampening=0.5)
    with pytest.raises(ValueError, match="until its first step"):
        share_(optimizer)
    step(model, optimizer)
    assert share_(optimizer).state[model.bias]["momentum_buffer"].is_shared()
