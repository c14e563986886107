"""What the server does with a GPU, and must not do to it."""

import os
import re
import uuid

import cuda_driver as cu
from support.serving import add_model


def test_a_worker_leaves_it_to_its_model_to_start_cuda(repository, serve):
    """A model with no instance group is put on the GPU, though it may never use it."""
    add_model(repository, "script")
    server = serve(env={"DRIVER_FOLDER": os.path.dirname(cu.__file__)})
    assert server.evaluate("self.args['model_instance_kind']") == "GPU"
    ask = """
        sys.path.append(os.environ["DRIVER_FOLDER"])
        import ctypes, cuda_driver
        return [text(cuda_driver.attempt("cuDeviceGetCount", ctypes.byref(ctypes.c_int())))]
    """
    assert server.run(ask) == str(cu.NOT_INITIALIZED)


def test_the_metrics_have_each_gpus_figures(serve, cuda):
    server, gpu = serve(), cuda.get_device_properties(0)
    page = server.fetch("/metrics", address=server.metrics).data.decode()
    lines = re.findall(rf'^nv_(\w+){{gpu_uuid="GPU-{uuid.UUID(bytes=gpu.uuid)}"}} (.+)', page, re.M)
    figures = {name: float(value) for name, value in lines}
    assert 0 <= figures["gpu_utilization"] <= 1
    assert 0 < figures["gpu_memory_used_bytes"] < figures["gpu_memory_total_bytes"]
    assert 0 < figures["gpu_power_usage"] < 2 * figures["gpu_power_limit"] < 10_000
    if not cu.is_fake():
        # NVML also counts what the driver reserves.
        assert 1 <= figures["gpu_memory_total_bytes"] / gpu.total_memory < 1.1
