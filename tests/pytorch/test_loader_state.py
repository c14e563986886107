"""`state_dict` and `load_state_dict`, held against a run that was never stopped."""

import datetime
import io
import itertools
import os
import random
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from support.loading import (
    Augmented,
    Computed,
    Counted,
    Shuffled,
    Uncounted,
    assert_same,
    noisy,
    seed_all,
    unseeded_permutation,
)
from torch.utils import data

import tensorferry as ferry
from tensorferry.torch import DataLoader
from tensorferry.torch._checksum import checksum

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

MODES = {
    "no workers": {},
    "workers": {"num_workers": 2, "multiprocessing_context": "fork"},
    "persistent": {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
}


def saved(loader):
    torch.save(loader.state_dict(), file := io.BytesIO())
    # From torch 2.6 on, this refuses anything but plain data.
    return torch.load(io.BytesIO(file.getvalue()), weights_only=torch.__version__ >= "2.6")


class Cursor(data.Sampler):
    """It has a state, which it resets at its end."""

    def __init__(self):
        self.epoch = self.done = 0

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(11), 11)
        while self.done < 11:
            self.done += 1
            yield order[self.done - 1]
        self.epoch, self.done = self.epoch + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Reader:
    def __init__(self):
        self.done = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.done == 7:
            raise StopIteration
        self.done += 1
        return noisy(self.done)

    state_dict, load_state_dict = Cursor.state_dict, Cursor.load_state_dict


class Read(data.IterableDataset):
    def __iter__(self):
        return Reader()


def own_generator():
    return torch.Generator().manual_seed(random.getrandbits(32))


CASES = {
    "shuffled": lambda: (Computed(11, noisy), {"shuffle": True}),
    "generators": lambda: (
        Computed(12, Augmented()),
        {"shuffle": True, "generator": own_generator()},
    ),
    "weighted": lambda: (Computed(9, noisy), {"sampler": data.WeightedRandomSampler([1] * 9, 10)}),
    "sampler with a state": lambda: (Computed(11, noisy), {"sampler": Cursor()}),
    "stream": lambda: (Uncounted(), {}),
    "stream with a state": lambda: (Counted(), {}),
    "stream that draws its order": lambda: (Shuffled(), {}),
    "and its augmentations": lambda: (Shuffled(noisy), {}),
    "iterator with a state": lambda: (Read(), {}),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CASES)
def test_resuming_anywhere_gives_what_was_left_and_the_next_epoch(case, mode):
    def make(seed):
        seed_all(seed)
        dataset, options = CASES[case]()
        return DataLoader(dataset, 4, **options, **MODES[mode])

    loader = make(1)
    before, first, states = saved(loader), [], []
    for batch in loader:
        first.append(batch)
        states.append(saved(loader))
    after, second = saved(loader), list(loader)
    last = len(first) - 1
    expectations = [(after, [second])]
    if not isinstance(loader.dataset, data.IterableDataset):
        expectations += [(before, [first, second])]
    expectations += [
        (states[at], [first[at + 1 :], second]) for at in {0, last // 2, last - 1, last}
    ]
    for state, expected in expectations:
        resumed = make(1 if case == "generators" else 2)
        resumed.load_state_dict(state)
        assert_same([list(resumed) for _ in expected], expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [lambda it: Computed(20, it), Counted], ids=["map", "stream"])
def test_only_the_batches_that_are_checked_are_loaded_again_even_after_a_second_resume(kind, mode):
    loads = ferry.share(np.zeros(200, int))

    def sample(index):
        loads[index] += 1
        return index

    state, seen = {}, []
    for count in (7, 1, None):
        loader = DataLoader(kind(sample), **MODES[mode])
        loader.load_state_dict(state)
        loads[:], earlier = 0, list(seen)
        seen += torch.cat(list(itertools.islice(loader, count))).tolist()
        state = saved(loader)
        assert np.count_nonzero(loads[earlier]) <= 2 * max(loader.num_workers, 1)
        del loader
    assert seen == torch.cat(list(DataLoader(kind(int), **MODES[mode]))).tolist()


def test_workers_seek_in_a_stream_that_draws_its_order():
    loads = ferry.share(np.zeros(200, int))
    dataset = Shuffled(lambda index: np.add.at(loads, index, 1) or index)
    state, rest = stopped(DataLoader(dataset, 2, **MODES["workers"]), 26)
    rest, loads[:] = list(rest), 0
    (resumed := DataLoader(dataset, 2, **MODES["workers"])).load_state_dict(state)
    assert_same(list(resumed), rest)
    # For each worker, two tries at its latest batch and the two batches that were left.
    assert loads.sum() == 2 * 4 * 2


def test_out_of_order_the_batches_that_were_overtaken_are_left():
    release = ferry.Queue()
    loader = DataLoader(Computed(12, lambda it: it or release.get()), **MODES["workers"])
    loader.in_order = False
    batches = iter(loader)
    seen, state = [int(next(batches)) for _ in range(5)], saved(loader)
    release.put(0)
    resumed = DataLoader(range(12), **MODES["workers"])
    resumed.load_state_dict(state)
    assert sorted(seen + [int(it) for it in resumed]) == list(range(12))


def stopped(loader, count=2):
    batches = iter(loader)
    list(itertools.islice(batches, count))
    return saved(loader), batches


def test_a_distributed_sampler_resumes_in_its_epoch_and_with_other_workers():
    def make(**options):
        sampler = data.DistributedSampler(range(40), num_replicas=2, rank=1)
        return DataLoader(range(40), 2, sampler=sampler, **options)

    (loader := make(**MODES["workers"])).sampler.set_epoch(3)
    state, rest = stopped(loader)
    (resumed := make()).load_state_dict(state)
    assert_same(list(resumed), list(rest))


def test_torchdatas_samplers_work():
    from torchdata.stateful_dataloader import sampler as samplers

    def make():
        sampler = samplers.BatchSampler(samplers.RandomSampler(range(20)), 2, False)
        return DataLoader(range(20), batch_sampler=sampler, **MODES["workers"])

    state, rest = stopped(make())
    (resumed := make()).load_state_dict(state)
    assert_same(list(resumed), list(rest))


class Unseeded(data.Sampler):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(1000).tolist())


@pytest.mark.parametrize(
    ("dataset", "first", "second", "message"),
    [
        (range(1000), {"sampler": Unseeded()}, {"sampler": Unseeded()}, "sampler does not give"),
        (Shuffled(int, unseeded_permutation), {"batch_size": 4}, {"batch_size": 4}, "or skip"),
        (Uncounted(lambda _: threading.Lock()), *[{"collate_fn": list}] * 2, "hold a lock"),
        (Uncounted(lambda _: os.urandom(8)), {}, {}, "could repeat or skip"),
        (Counted(), {}, MODES["workers"], "num_workers=0"),
    ],
)
def test_what_cannot_be_resumed_is_an_error(dataset, first, second, message):
    state, _ = stopped(DataLoader(dataset, **first))
    (resumed := DataLoader(dataset, **second)).load_state_dict(state)
    with pytest.raises(ferry.Error, match=message):
        list(resumed)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [list, np.array], ids=["ints", "numpy"])
def test_a_dataset_whose_items_have_moved_is_an_error(kind, mode):
    options = {"sampler": kind(range(40)), **MODES[mode]}
    state, _ = stopped(DataLoader(range(40), 2, **options), 6)
    (resumed := DataLoader(range(39, -1, -1), 2, **options)).load_state_dict(state)
    with pytest.raises(ferry.Error, match="could repeat or skip"):
        list(resumed)


def test_generators_that_no_snapshot_finds_are_an_error():
    def make():
        many = [random.Random(0)] * 300
        return DataLoader(Computed(40, lambda _: many[0].random()), 2, **MODES["workers"])

    state, _ = stopped(make(), 6)
    (resumed := make()).load_state_dict(state)
    with pytest.raises(ferry.Error, match="could repeat or skip"):
        list(resumed)


@pytest.mark.parametrize("mode", MODES)
def test_samples_that_never_repeat_resume_with_the_indices_that_were_left(mode, caplog):
    dataset = Computed(20, lambda index: (index, os.urandom(8)))
    state, _ = stopped(DataLoader(dataset, **MODES[mode]), 6)
    (resumed := DataLoader(dataset, **MODES[mode])).load_state_dict(state)
    assert [int(index) for index, _ in resumed] == list(range(6, 20))
    assert resumed.num_workers or "cannot check" in caplog.text


def test_another_ranks_position_is_taken_only_if_the_order_needs_no_seed():
    def resume(kind):
        state, _ = stopped(DataLoader(kind(int), None), 5)
        (resumed := DataLoader(kind(int), None)).load_state_dict(state | {"rank": 1})
        return list(resumed)

    assert resume(Counted) == [5, 6, 7, 8]
    with pytest.raises(ferry.Error, match="could repeat or skip"):
        resume(Shuffled)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "make",
    [
        Slotted,
        lambda it: Image.new("L", (4, 4), it),
        lambda it: torch.full((3000,), it).as_subclass(Tagged),
        lambda it: torch.nn.Parameter(torch.full((3,), float(it))),
        lambda it: {it, "other"},
        lambda it: datetime.date(2000, 1, it),
        lambda it: bytearray([it]),
        lambda it: np.array([None, it]),
    ],
)
def test_the_checksum_reads_what_batches_hold(make):
    unread = []
    assert checksum([make(1)], 0, unread) == checksum([make(1)]) != checksum([make(2)])
    assert not unread


@pytest.mark.parametrize(
    ("dataset", "batch_size", "message"),
    [
        (range(10), 2, "length is 20, not 10"),
        (range(20), 4, "batch size is 2, not 4"),
        (Counted(), 2, "is indexed, not iterable"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(dataset, batch_size, message):
    state, _ = stopped(DataLoader(range(20), 2))
    with pytest.raises(ValueError, match=message):
        DataLoader(dataset, batch_size).load_state_dict(state)


def test_the_size_may_change_between_epochs():
    state, _ = stopped(DataLoader(range(4), 2), None)
    (resumed := DataLoader(range(8), 4)).load_state_dict(state)
    assert len(list(resumed)) == 2


@pytest.mark.parametrize(("dataset", "epochs"), [(range(8), 0), (range(8), 1), (Counted(), 0)])
def test_a_validation_loader_leaves_the_global_generators_alone(dataset, epochs):
    loader = DataLoader(dataset, 4)
    for _ in range(epochs):
        list(loader)
    state = saved(loader)
    seed_all(77)
    expected = torch.rand(()), np.random.rand(), random.random()
    seed_all(77)
    loader.load_state_dict(state)
    assert (torch.rand(()), np.random.rand(), random.random()) == expected


def test_another_loaders_state_is_refused():
    with pytest.raises(ValueError, match="not a state from"):
        DataLoader(range(2)).load_state_dict({"_num_yielded": 1})


def test_a_broken_state_dict_fails_only_who_asks_for_it():
    class Broken(Counted):
        def state_dict(self):
            raise KeyError("offset")

    loader = DataLoader(Broken(int), None, **MODES["workers"])
    assert len(list(loader)) == 22
    with pytest.raises(RuntimeError, match="Broken's state: KeyError"):
        loader.state_dict()
