"""For torchrun: each rank compares our loader with torch's on its own shard."""

import itertools
import multiprocessing

import torch
import torch.distributed as dist
from torch.utils import data

import tensorferry as ferry
from tensorferry.torch import DataLoader


def make(loader_class):
    sampler = data.DistributedSampler(dataset := torch.arange(64.0).view(32, 2))
    sampler.set_epoch(1)
    return loader_class(dataset, 2, sampler=sampler, num_workers=1)


def train(batches):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    for batch in batches:
        model(batch).square().sum().backward()
    return model.module.weight.grad


def interrupted():
    batches = iter(loader := make(DataLoader))
    yield from itertools.islice(batches, 1)
    for child in multiprocessing.active_children():
        child.kill()
    yield from itertools.islice(batches, 4)
    assert loader.stats().replaced_workers == 1
    dist.broadcast_object_list(states := [loader.state_dict()])
    (loader := make(DataLoader)).load_state_dict(states[0])
    for batch in loader:
        assert ferry._native.keeps_arena_memory(batch)
        yield batch


if __name__ == "__main__":
    dist.init_process_group("gloo")
    assert torch.equal(train(interrupted()), train(make(data.DataLoader)))
    dist.destroy_process_group()
    print("checked")
