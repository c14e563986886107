"""The CUDA shared-memory extension, with this process as the client."""

import base64
from ctypes import byref

import cuda_driver as cu
import pytest
from support import MIB
from support.scheduling import in_region
from support.serving import add_model, echoed, parameter, serving
from tritonclient.utils import InferenceServerException

ECHO = """
def execute(self, requests):
    (tensor,) = requests[0].inputs()
    place = pb.Tensor("out_is_cpu", np.array([tensor.is_cpu()]))
    return [pb.InferenceResponse([pb.Tensor.from_dlpack("out_x", tensor), place])]
"""
PORTS = 'backend: "python"\n' + echoed("x", "UINT8", [-1])
PORTS += echoed("is_cpu", "BOOL", [1], "optional: true")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("regions") / "models"
    add_model(models, "host", PORTS, ECHO)
    add_model(models, "device", PORTS + parameter("FORCE_CPU_ONLY_INPUT_TENSORS", "no"), ECHO)
    with serving(models, "--allow-client-shm") as server:
        yield server


@pytest.fixture
def region(client):
    """The address of 4 MiB of ones, registered as "r", and their handle."""
    address = cu.allocate(4 * MIB, 1)
    cu.call("cuIpcGetMemHandle", byref(handle := cu.IpcHandle()), address)
    client.register_cuda_shared_memory("r", text := base64.b64encode(handle), 0, 4 * MIB)
    yield address, text
    client.unregister_cuda_shared_memory()
    cu.free(address)


@pytest.mark.parametrize("size", [5, MIB])
@pytest.mark.parametrize("model", ["host", "device"])
def test_a_tensor_comes_from_a_region_and_goes_back(client, protocol, region, model, size):
    address, _ = region
    cu.fill(0, address + 7, size, 9)
    cu.call("cuStreamSynchronize", 0)
    x = protocol.InferInput("x", [size], "UINT8")
    x.set_shared_memory("r", size, offset=7)
    outputs = [protocol.InferRequestedOutput(name) for name in ("out_x", "out_is_cpu")]
    outputs[0].set_shared_memory("r", size + 1, offset=2 * MIB)
    result = client.infer(model, [x], outputs=outputs)
    assert result.as_numpy("out_is_cpu").item() == (model == "host")
    assert cu.read(address + 2 * MIB, size) == {9}
    assert cu.read(address + 2 * MIB - 1, 1) == cu.read(address + 2 * MIB + size, 1) == {1}


def test_a_region_that_cannot_be_is_refused_and_the_others_stay(server, client, region):
    _, handle = region
    for arguments, phrase in [
        (("r", handle, 0, MIB), "already in manager"),
        (("s", handle, 0, 1 << 40), "past the end of its allocation"),
        (("s", handle, 99, MIB), "there is no device 99"),
        (("s", base64.b64encode(bytes(64)), 0, MIB), "failed to register"),
        (("s", base64.b64encode(bytes(999)), 0, MIB), "no handles of 999 bytes"),
    ]:
        with pytest.raises(InferenceServerException, match=phrase):
            client.register_cuda_shared_memory(*arguments)
    listed = [{"name": "r", "device_id": 0, "byte_size": 4 * MIB}]
    assert server.ask("/v2/cudasharedmemory/status") == (200, listed)
    body = {"inputs": [{"name": "x", "datatype": "UINT8", "shape": [2], **in_region("r", 2)}]}
    assert server.ask("host/infer", body)[1]["outputs"][0]["data"] == [1, 1]
    client.unregister_cuda_shared_memory("r")
    assert server.ask("host/infer", body)[0] == 404
