"""The loader when its workers are killed, hang, cannot start or are interrupted."""

import itertools
import multiprocessing
import operator
import os
import random
import signal
import time

import numpy as np
import pytest
import torch
from support import MIB, TIMEOUT, eventually, is_alive, run_python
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
    within,
)
from support.workers import FailsToUnpickle, assert_no_orphans, die
from torch.utils import data

import tensorferry as ferry
from tensorferry.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Fatal:
    """A sample function that kills its worker once for each mention of an index."""

    def __init__(self, *indices, sample=noisy):
        self.sample, self.left = sample, ferry.share(np.bincount(indices, minlength=200))

    def __call__(self, index):
        sample = self.sample(index)
        if self.left[index]:
            self.left[index] -= 1
            die()
        return sample


def two_epochs(loader_class, dataset, **options):
    seed_all()
    loader = loader_class(dataset, 3, **{**within(None), **options})
    return [list(loader), list(loader)]


DATASETS = {
    "map": lambda sample: Computed(24, sample),
    "own generators": lambda sample: Computed(24, Augmented(sample)),
    "subset": lambda sample: data.Subset(Computed(24, sample), range(24)),
    "stream": Uncounted,
    "stream with a state": Counted,
}


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", DATASETS)
def test_killed_workers_change_no_batch(kind, persistent):
    fatal = Fatal(0, 6, 7, 7, 8, *([104, 112] if "stream" in kind else [22]))
    options = {"persistent_workers": persistent, "shuffle": "stream" not in kind}
    ours = two_epochs(DataLoader, DATASETS[kind](fatal), **options)
    assert not fatal.left.any()
    options["multiprocessing_context"] = "fork"
    assert_same(ours, two_epochs(data.DataLoader, DATASETS[kind](noisy), **options))


@pytest.mark.parametrize("kind", DATASETS)
def test_kills_from_outside_at_any_batch_and_between_epochs(kind):
    dataset = DATASETS[kind](noisy)
    expected = two_epochs(DataLoader, dataset, persistent_workers=True)
    seed_all()
    loader = DataLoader(dataset, 3, persistent_workers=True, **within(None))
    epochs = [[], []]
    for batches in epochs:
        for batch in loader:
            batches.append(batch)
            if len(batches) % 4 == 0:
                for child in multiprocessing.active_children():
                    child.kill()
    assert_same(epochs, expected)
    assert loader.stats().replaced_workers >= 2


def test_a_spawned_worker_is_replaced_too():
    loader = DataLoader(
        Computed(6, Fatal(3, sample=int)), **within(None, "spawn") | {"num_workers": 1}
    )
    assert (list(loader), loader.stats().replaced_workers) == (list(range(6)), 1)


def test_out_of_order_no_sample_is_lost_or_repeated():
    loader = DataLoader(Computed(40, Fatal(3, 20, sample=int)), **within(None))
    loader.in_order = False
    assert sorted(map(int, loader)) == list(range(40))


def test_a_replacement_sees_the_dataset_as_the_other_workers_do():
    dataset = Computed(12, Fatal(9, sample=int))
    batches = iter(DataLoader(dataset, **within(None)))
    dataset.sample = operator.neg
    assert list(batches) == list(range(12)) and dataset.sample is operator.neg


@pytest.mark.parametrize("kind", ["map", "subset", "stream", "stream with a state"])
def test_a_sample_that_kills_three_workers_is_named(kind):
    fatal = Fatal(*[7] * 9)
    with pytest.raises(ferry.PeerDiedError, match=r"at index 7\b.*signal 9") as caught:
        list(DataLoader(DATASETS[kind](fatal), 3, **within(None)))
    assert isinstance(caught.value, RuntimeError)
    assert (fatal.left[7], multiprocessing.active_children()) == (6, [])


def test_a_state_that_no_snapshot_covers_is_an_error():
    calls = itertools.count()
    dataset = Computed(20, Fatal(15, sample=lambda index: (index, next(calls))))
    with pytest.raises(RuntimeError, match="could repeat or skip"):
        list(DataLoader(dataset, **within(None)))


def test_samples_that_never_repeat_are_an_error():
    dataset = Computed(20, Fatal(15, sample=lambda index: (index, os.getpid())))
    with pytest.raises(RuntimeError, match="could repeat or skip"):
        list(DataLoader(dataset, **within(None)))


def dying_at(count, sample):
    """Kills worker 0 once, at its sample number `count`."""
    calls, fatal = itertools.count(), Fatal(count, sample=int)

    def counted(index):
        if data.get_worker_info().id == 0:
            fatal(next(calls))
        return sample(index)

    return counted


@pytest.mark.parametrize("sample", [int, noisy])
@pytest.mark.parametrize("count", [1, 4, 7, 20, 40])
def test_a_stream_that_draws_its_order_keeps_it(count, sample):
    options = {"persistent_workers": True, "multiprocessing_context": "fork"}
    ours = two_epochs(DataLoader, Shuffled(dying_at(count, sample)), **options)
    assert_same(ours, two_epochs(data.DataLoader, Shuffled(sample), **options))


@pytest.mark.parametrize("count", [1, 4, 20])
def test_a_stream_in_an_unseeded_order_is_an_error(count):
    dataset = Shuffled(dying_at(count, int), unseeded_permutation)
    with pytest.raises(RuntimeError, match="could repeat or skip"):
        list(DataLoader(dataset, 3, **within(None)))


@pytest.mark.parametrize(("is_stream", "count"), [(False, 20), (False, 30), (True, 9), (True, 15)])
def test_a_dataset_that_was_changed_in_place_is_an_error(is_stream, count):
    items = list(range(200))
    sample = dying_at(count, items.__getitem__)
    dataset = Counted(sample) if is_stream else Computed(40, sample)
    loader = DataLoader(dataset, 2, persistent_workers=True, **within(None))
    list(loader)
    random.Random(0).shuffle(items)
    with pytest.raises(RuntimeError, match="could repeat or skip"):
        list(loader)


def test_a_hidden_state_is_an_error_also_after_a_shared_epoch_has_changed():
    epoch, calls = ferry.share(np.zeros(1)), itertools.count()
    dataset = Computed(20, dying_at(15, lambda index: (index, epoch[0], next(calls))))
    loader = DataLoader(dataset, persistent_workers=True, **within(None))
    list(loader)
    epoch[0] = 1
    with pytest.raises(RuntimeError, match="could repeat or skip"):
        list(loader)


@pytest.mark.parametrize("fatal_index", [0, 5])
def test_a_stream_that_cannot_be_read_again_is_an_error(fatal_index):
    source, fatal = ferry.Queue(), Fatal(fatal_index, sample=int)
    for index in range(100):
        source.put(index)
    dataset = Uncounted(lambda _: fatal(source.get()))
    with pytest.raises(RuntimeError, match="could repeat or skip"):
        list(DataLoader(dataset, 2, **within(None) | {"num_workers": 1}))


def test_workers_that_die_at_their_start_are_given_up_on():
    with pytest.raises(ferry.PeerDiedError, match="no DataLoader worker can start"):
        list(DataLoader(range(4), worker_init_fn=lambda _: die(), **within(None)))


def test_an_error_of_worker_init_fn_is_raised():
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        list(DataLoader(range(4), worker_init_fn=lambda it: 1 / it, **within(None)))


def test_a_timeout_ends_hung_workers_at_once_and_the_epoch_can_go_on(monkeypatch):
    monkeypatch.setattr("tensorferry.torch._workers._STOP_TIMEOUT", 10 * TIMEOUT)
    is_hung = ferry.share(np.ones(1))
    dataset = Computed(8, lambda index: time.sleep(10 * TIMEOUT * is_hung[0]) or index)
    batches = iter(DataLoader(dataset, timeout=0.2, **within(None) | {"num_workers": 4}))
    with pytest.raises(RuntimeError, match=r"DataLoader timed out after 0\.2 seconds"):
        next(batches)
    assert not multiprocessing.active_children()
    is_hung[0], batches._timeout = 0, TIMEOUT
    assert list(batches) == list(range(8))


def test_after_ctrl_c_the_same_workers_run_the_next_epoch():
    left, parent = ferry.share(np.ones(1)), os.getpid()

    def sample(index):
        if index == 5 and left[0]:
            left[0] = 0
            for pid in (os.getpid(), parent):
                os.kill(pid, signal.SIGINT)
        return index

    loader = DataLoader(Computed(10, sample), persistent_workers=True, **within(None))
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    assert list(loader) == list(loader) == list(range(10))
    assert loader.stats().replaced_workers == 0


def test_leaving_the_loop_ends_the_workers(no_gc):
    loader = DataLoader(Computed(100, lambda _: os.getpid()), **within(None))
    pids = [int(it) for it in itertools.islice(loader, 2)]
    assert not any(map(is_alive, pids))


def test_the_workers_end_with_a_killed_parent():
    assert_no_orphans(
        "from tensorferry.torch import DataLoader; import multiprocessing as mp; "
        "it = iter(DataLoader(range(99), num_workers=2)); next(it); "
        "pids = [child.pid for child in mp.active_children()]"
    )


def test_it_works_inside_a_task_of_joblibs():
    program = """
        import joblib
        def task(method):
            from tensorferry.torch import DataLoader
            return int(sum(DataLoader(range(4), num_workers=1, multiprocessing_context=method)))
        print(joblib.Parallel(2, batch_size=2)(map(joblib.delayed(task), [None, "spawn"])))
    """
    assert run_python(program) == "[6, 6]\n"


def test_a_spawned_worker_that_cannot_unpickle_a_large_dataset_says_why():
    dataset = [FailsToUnpickle(), bytes(MIB)]
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        list(DataLoader(dataset, **within(None, "spawn") | {"num_workers": 1}))


class Tables(data.Dataset):
    """A worker can unpickle it only once all have begun to."""

    def __init__(self, arena):
        self.arrived = ferry.share(np.zeros(2), arena), ferry.get_context("spawn").Value("i", 0)
        self.padding = bytes(MIB)
        self.array = np.ones(4 * MIB, "uint8")

    def __setstate__(self, state):
        vars(self).update(state)
        flags, count = self.arrived
        with count.get_lock():
            flags[count.value] = 1
            count.value += 1
        eventually(flags.all)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.array[0] += 1
        return int(self.array[0])


def test_spawned_workers_start_side_by_side_on_one_copy_of_the_arrays(arena):
    dataset = Tables(arena)
    batches = list(DataLoader(dataset, None, **within(arena, "spawn")))
    assert (batches, dataset.array[0]) == ([2, 2, 3, 3], 1)
    assert 4 * MIB <= arena.stats().copied_bytes < 5 * MIB


def test_spawned_workers_see_later_writes_to_tensors_of_any_size_as_torchs_do():
    small, large = torch.zeros(1), torch.zeros(MIB)
    options = within(None, "spawn") | {"num_workers": 1, "persistent_workers": True}
    loader = DataLoader(data.TensorDataset(small, large[:1]), None, **options)
    assert list(loader) == [[0, 0]]
    small += 1
    large += 1
    assert list(loader) == [[1, 1]]
