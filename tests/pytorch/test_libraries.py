"""Libraries that build their own loaders and processes, run for real.

`install` cannot be undone, so the programs run in processes of their own.
"""

import importlib
import multiprocessing
import pkgutil
import subprocess
import sys

import pytest
import torch
from support import ROOT, TIMEOUT, run_python

import tensorferry as ferry
import tensorferry.torch.multiprocessing as mp

PROGRAMS = ROOT / "tests/pytorch/programs"


def run(name, *arguments, launcher=()):
    command = [sys.executable, *launcher, PROGRAMS / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3 * TIMEOUT)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def test_accelerate_the_trainer_and_lightning_get_the_same_batches_through_the_arena(tmp_path):
    assert run("trainers.py", tmp_path).splitlines()[-1] == "all checked"


def test_under_torchrun_each_rank_trains_survives_a_kill_and_resumes_from_rank_0s_state():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    assert run("ranks.py", launcher=launcher).count("checked") == 2


@pytest.mark.parametrize("context", ["ferry-fork", ferry.get_context("fork")], ids=["name", "ours"])
def test_torchs_loader_collates_into_the_arena_when_given_our_context(context):
    dataset, arena = ferry.share(torch.zeros(4, 256)), ferry.default_arena()
    for batch_size in (2, None):
        before = arena.stats().live_bytes
        options = {"num_workers": 1, "multiprocessing_context": context}
        batches = [it.add_(1) for it in torch.utils.data.DataLoader(dataset, batch_size, **options)]
        assert arena.stats().live_bytes - before >= dataset.nbytes and not dataset.any()
        del batches


def report(rank, results, weights):
    weights[rank] = rank + 1
    results.put(torch.full((2,), rank))


def test_our_module_stands_in_for_all_of_torchs():
    public = [it for it in dir(torch.multiprocessing) if not it.startswith("_")]
    different = {it for it in public if getattr(mp, it) != getattr(torch.multiprocessing, it)}
    assert different == {"JoinableQueue", "Pipe", "Pool", "Queue", "SimpleQueue", "get_context"}
    assert all(hasattr(mp, it) for it in mp.__all__)
    assert multiprocessing.Queue.__self__ is multiprocessing.context._default_context
    results, weights = mp.get_context("spawn").Queue(), ferry.share(torch.zeros(1))
    mp.spawn(report, (results, weights))
    assert (results.get_nowait().tolist(), weights.tolist()) == ([0, 0], [1])


def test_torchs_submodules_can_be_imported_from_our_module():
    for found in pkgutil.iter_modules(torch.multiprocessing.__path__):
        if not found.name.startswith("_"):
            ours = importlib.import_module(f"{mp.__name__}.{found.name}")
            assert ours is importlib.import_module(f"torch.multiprocessing.{found.name}")


@pytest.mark.parametrize("first", ["import torch", "pass"])
def test_install_reaches_torch_whenever_it_is_imported(first):
    program = f"""
        import sys, tensorferry as ferry
        {first}
        ferry.install(); ferry.install()
        print("torch" in sys.modules)
        import torch.multiprocessing, torch.utils.data
        assert type(torch.multiprocessing.Queue()) is ferry.Queue
        (batch,) = torch.utils.data.DataLoader(torch.ones(2, 512), 2, num_workers=1)
        assert ferry.default_arena().stats().live_bytes == batch.nbytes
    """
    assert run_python(program) == f"{first != 'pass'}\n"
