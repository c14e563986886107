"""One real cluster of two nodes on this machine, for all these tests."""

import contextlib
import os
import signal

import pytest
from support import ROOT, eventually, is_alive
from support.serving import children

if not os.environ.get("TENSORFERRY_TEST_OFFLINE"):
    pytest.exit("these tests start Ray, and run only under testing/offline: make test-ray")

import ray
from ray import serve
from ray.cluster_utils import Cluster

SMALL = {"num_cpus": 8, "object_store_memory": 200 << 20}


def descendants(pid):
    return [it for child in children(pid) for it in (child, *descendants(child))]


class Nodes:
    """`near` has the driver. `far` may be killed, and is there again when it is next asked for."""

    def __init__(self):
        # Workers start only when they are needed.
        os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
        os.environ["PYTHONPATH"] = f"{ROOT}/tests:{ROOT}/tests/site:{ROOT}/tests/on_ray"
        # Or the proxy would send everything to the replica on its own node.
        os.environ["RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING"] = "0"
        # The nodes have the fake CUDA driver, and this process has none.
        os.environ["LD_LIBRARY_PATH"] = f"{ROOT}/target/fake-cuda"
        self._cluster, self._far = Cluster(), None
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        self._cluster.add_node(
            **SMALL,
            num_gpus=2,
            resources={"near": 1},
            include_dashboard=False,
            _system_config=quick,
        )
        self.address = self._cluster.address
        ray.init(self.address)

    near = {"resources": {"near": 0.01}}  # noqa: RUF012

    @property
    def far(self):
        self._far = self._far or self._cluster.add_node(**SMALL, resources={"far": 1})
        return {"resources": {"far": 0.01}}

    def kill_far(self):
        """As a machine dies. Ray kills only the raylet, whose workers would answer for a while."""
        (raylet,) = self._far.all_processes["raylet"]
        workers = descendants(raylet.process.pid)
        for pid in (raylet.process.pid, *workers):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._cluster.remove_node(self._far, allow_graceful=False)
        eventually(lambda: not any(map(is_alive, workers)))
        self._far = None

    def close(self):
        ray.shutdown()
        self._cluster.shutdown()


@pytest.fixture(scope="session")
def nodes():
    nodes = Nodes()
    yield nodes
    nodes.close()


@pytest.fixture(scope="session")
def ingress(nodes):
    """Serve's HTTP address."""
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": 8000})
    return "127.0.0.1:8000"
