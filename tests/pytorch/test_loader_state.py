"""`state_dict` and `load_state_dict`, held against a run that was never stopped."""

import io
import itertools
import os
import random

import numpy as np
import pytest
import torch
from support.loading import Augmented, Computed, Counted, Uncounted, assert_same, noisy, seed_all
from torch.utils import data

import tensorferry as ferry
from tensorferry.torch import DataLoader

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
    expectations = [(before, [first, second]), (after, [second])]
    expectations += [(states[at], [first[at + 1 :], second]) for at in (0, last - 1, last)]
    for state, expected in expectations:
        resumed = make(1 if case == "generators" else 2)
        resumed.load_state_dict(state)
        assert_same([list(resumed) for _ in expected], expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [lambda it: Computed(20, it), Counted], ids=["map", "stream"])
def test_no_earlier_sample_is_loaded_even_after_a_second_resume(kind, mode):
    loads = ferry.share(np.zeros(200, int))

    def sample(index):
        loads[index] += 1
        return index

    state, seen = {}, []
    for count in (1, 2, None):
        loader = DataLoader(kind(sample), 2, **MODES[mode])
        loader.load_state_dict(state)
        loads[:], earlier = 0, list(seen)
        seen += torch.cat(list(itertools.islice(loader, count))).tolist()
        state = saved(loader)
        del loader
        assert not loads[earlier].any()
    assert seen == torch.cat(list(DataLoader(kind(int), 2, **MODES[mode]))).tolist()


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
        (range(20), {"batch_size": 2}, {"batch_size": 4}, "sampler does not give"),
        (Uncounted(lambda _: os.urandom(8)), {}, {}, "could repeat or skip"),
        (Counted(), {}, MODES["workers"], "num_workers=0"),
    ],
)
def test_what_cannot_be_resumed_is_an_error(dataset, first, second, message):
    state, _ = stopped(DataLoader(dataset, **first))
    (resumed := DataLoader(dataset, **second)).load_state_dict(state)
    with pytest.raises(ferry.Error, match=message):
        list(resumed)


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
