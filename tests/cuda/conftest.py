"""CUDA's own tests. They are collected only if `TENSORFERRY_TEST_DRIVER` says which driver to
expect: `make test-cuda` says `fake`, and the GPU bundle says `real`."""

import gc
import importlib.util
import os

import cuda_driver as cu
import pytest
from support import TIMEOUT

import tensorferry as ferry

DRIVER = os.environ.get("TENSORFERRY_TEST_DRIVER")

collect_ignore_glob = [] if DRIVER else ["*"]
# torch's CUDA runtime needs a private interface of the real driver.
WITH_TORCH = ["test_cuda_torch.py", "test_cuda_torch_serving.py", "test_cuda_model_backends.py"]
collect_ignore = [] if DRIVER == "real" else WITH_TORCH
# The GPU bundle does not bring Triton's client.
if not importlib.util.find_spec("tritonclient"):
    collect_ignore.append("test_cuda_client_memory.py")


def pytest_collection_modifyitems(config, items):
    """Leaves out the tests whose fixtures this machine cannot give."""
    if not DRIVER:
        return
    has = {
        "fake": DRIVER == "fake",
        "real": DRIVER == "real",
        "two_gpus": DRIVER == "fake" or ferry.backend("cuda").device_count() > 1,
        "cupy": DRIVER == "fake" or importlib.util.find_spec("cupy"),
    }
    unmet = [it for it in items if not all(has.get(name, True) for name in it.fixturenames)]
    config.hook.pytest_deselected(items=unmet)
    items[:] = [it for it in items if it not in unmet]


@pytest.fixture(autouse=True)
def the_expected_driver():
    assert ("fake" if cu.is_fake() else "real") == DRIVER
    cu.start()
    # Freeing waits for the device, so none may be left over for a test that holds a stream.
    gc.collect()
    ferry.backend("cuda").empty_cache()


@pytest.fixture
def arena(arena):
    yield arena
    # This takes loans back now. The janitor would do so during a later test, and wait for the GPU.
    arena.stats()


@pytest.fixture
def ferried(q):
    def ferried(message):
        q.put(message)
        return q.get(timeout=TIMEOUT)

    return ferried


@pytest.fixture
def back(arena):
    return ferry.Queue(arena=arena)


@pytest.fixture
def fake():
    """For a test that counts the driver's calls."""


@pytest.fixture
def real():
    """For a test of what the fake does not model."""


@pytest.fixture
def two_gpus():
    """What `CUDA_VISIBLE_DEVICES` calls the first two."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2]


@pytest.fixture
def cupy(monkeypatch):
    if DRIVER == "fake":
        monkeypatch.syspath_prepend(os.path.join(os.path.dirname(__file__), "stand_ins"))
    return importlib.import_module("cupy")


@pytest.fixture
def cuda():
    return ferry.backend("cuda")
