"""Datasets and comparisons for the loader's tests."""

import collections
import random

import numpy as np
import torch
from torch.utils import data

import tensorferry as ferry

Point = collections.namedtuple("Point", "x y")


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.requires_grad) == (theirs.dtype, theirs.requires_grad)
        assert torch.equal(ours, theirs)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


def within(arena, method="fork"):
    return {"num_workers": 2, "multiprocessing_context": ferry.get_context(method, arena)}


class Computed(data.Dataset):
    def __init__(self, length, sample):
        self.length, self.sample = length, sample

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index)


def noisy(index):
    return {
        "image": torch.rand(3, 2).t(),
        "mask": np.random.rand(2) > 0.5,
        "where": Point(random.random(), np.int16(index)),
        "rest": (index, f"#{index}", [True, torch.ones(2, dtype=torch.bfloat16), torch.ones(0)]),
    }


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return map(noisy, range(5 + 4 * worker.id if worker else 5))


def seed_all(seed=1):
    for function in (torch.manual_seed, np.random.seed, random.seed):
        function(seed)


class Counted(data.IterableDataset):
    """A stream with torchdata's two methods. Its workers have shards of different lengths."""

    def __init__(self, sample=noisy):
        self.sample, self.done = sample, 0

    def __iter__(self):
        worker = data.get_worker_info()
        first = 100 * worker.id if worker else 0
        while self.done < 9 + first // 25:
            self.done += 1
            yield self.sample(first + self.done - 1)
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Shuffled(Counted):
    """Its state leaves out its order, which `__iter__` draws."""

    def __init__(self, sample=int, permutation=torch.randperm):
        super().__init__(sample)
        self.permutation = permutation

    def __iter__(self):
        worker = data.get_worker_info()
        order = self.permutation(30) + (100 * worker.id if worker else 0)
        while self.done < 30:
            self.done += 1
            yield self.sample(int(order[self.done - 1]))
        self.done = 0


def unseeded_permutation(count):
    return np.random.default_rng().permutation(count)


class Uncounted(data.IterableDataset):
    """The same stream with no state."""

    def __init__(self, sample=noisy):
        self.sample = sample

    def __iter__(self):
        return iter(Counted(self.sample))


class Augmented:
    """A sample function with generators of its own, one of which it makes on first use."""

    def __init__(self, sample=noisy):
        self.sample, self.late = sample, None
        self.steps = [random.Random(1), torch.Generator().manual_seed(2), np.random.RandomState(3)]

    def __call__(self, index):
        self.late = self.late or np.random.default_rng(torch.initial_seed())
        python, ours, legacy = self.steps
        draws = [python.random(), torch.rand(1, generator=ours), legacy.randn(), self.late.random()]
        return self.sample(index), draws, np.random.randn()
