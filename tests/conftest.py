import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import uuid

import pytest
from support import keepers
from support.serving import Server, serve_command

import tensorferry as ferry


def pytest_addoption(parser):
    parser.addoption("--device", default="sim", help="the backend that tests/portable runs on")


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, and every child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def no_keeper_outlives_the_tests():
    os.environ["TENSORFERRY_TEST_RUN"] = mark = uuid.uuid4().hex
    yield
    for pid in keepers(mark):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def arena():
    return ferry.Arena()


@pytest.fixture
def q(arena):
    return ferry.Queue(arena=arena)


@pytest.fixture
def ferried(q):
    """Sends a message through the queue, and returns what arrives."""

    def ferried(message, **options):
        q.put(message, **options)
        return q.get_nowait()

    return ferried


@pytest.fixture(params=["fork", "spawn", "forkserver"])
def method(request):
    return request.param


@pytest.fixture(autouse=True)
def no_child_outlives_its_test():
    yield
    for child in multiprocessing.active_children():
        child.kill()
        child.join()


@pytest.fixture
def no_gc():
    """What is freed must be freed by its last reference going, not by a lucky collection."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def repository(tmp_path):
    (folder := tmp_path / "models").mkdir()
    return folder


@pytest.fixture
def serve(repository, tmp_path):
    """Starts a server on `repository`, with more flags."""
    with contextlib.ExitStack() as servers:
        yield lambda *flags, env=None: servers.enter_context(
            Server(serve_command(repository, *flags), tmp_path / "log", env)
        )


@pytest.fixture(params=["http", "grpc"])
def protocol(request):
    return importlib.import_module(f"tritonclient.{request.param}")


@pytest.fixture
def client(server, protocol):
    address = server.http if protocol.__name__.endswith("http") else server.grpc
    with protocol.InferenceServerClient(address) as client:
        yield client
