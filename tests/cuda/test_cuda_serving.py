"""What serving must not do to a GPU."""

import os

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
