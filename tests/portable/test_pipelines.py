"""Device tensors from one model to the next."""

import textwrap

import numpy as np
import pytest
from support import TIMEOUT, WITH_PLUGINS, eventually
from support.orderings import bytes_in
from support.pipelines import add_caller, add_ensemble
from support.serving import add_model, parameter

import tensorferry as ferry

SIZE = 1 << 16
ON_DEVICE = "instance_group { kind: KIND_GPU gpus: 0 }\n"
TAKES_DEVICE = ON_DEVICE + parameter("FORCE_CPU_ONLY_INPUT_TENSORS", "no")

# Adds one to its input, in place and late, on a side stream.
BUMP = """
def execute(self, requests):
    import tensorferry as ferry
    x = ferry.from_dlpack(requests[0].inputs()[0])
    bumped = ferry.from_dlpack(x.to("cpu").numpy() + 1).to(x.device)
    ferry.backend(x.device).synchronize(x.device)
    with ferry.Stream(x.device) as side:
        side._sleep(0.02)
        return [pb.InferenceResponse([pb.Tensor.from_dlpack("y", x.copy_(bumped))])]
"""
PASS = """
def execute(self, requests):
    return [pb.InferenceResponse([pb.Tensor.from_dlpack("y", requests[0].inputs()[0])])]
"""
PORTS = """
backend: "python"
input { name: "x" data_type: TYPE_UINT8 dims: [-1] }
output { name: "y" data_type: TYPE_UINT8 dims: [-1] }
"""


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("device_pipelines")
    add_caller(folder, "caller", TAKES_DEVICE)
    add_caller(folder, "plain", ON_DEVICE)
    add_model(folder, "bump", PORTS + TAKES_DEVICE, BUMP)
    add_model(folder, "pass", PORTS + TAKES_DEVICE, PASS)
    add_ensemble(folder, "relay", "pass x=x -> y=a", "pass x=a -> y=y", datatype="UINT8")
    chain = "bump x=x -> y=a", "bump x=a -> y=b", "bump x=b -> y=y"
    add_ensemble(folder, "chain", *chain, datatype="UINT8")
    fork = "bump x=x -> y=y", "chain x=x -> y=z"
    add_ensemble(folder, "fork", *fork, outputs="y z", datatype="UINT8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", WITH_PLUGINS["PYTHONPATH"])
        name = request.config.getoption("device")
        with ferry.Server(folder, device_type=name, arena_size=256 << 20) as server:
            yield server


@pytest.fixture
def ones(server, device):
    return ferry.empty(SIZE, "uint8", device, server.arena).copy_(np.ones(SIZE, "u1"))


def said(server, code, data):
    inputs = {"code": [textwrap.dedent(code)], "data": data}
    return server.infer("caller", inputs).wait(TIMEOUT)["text"][0].decode()


def test_a_device_tensor_passes_through_an_ensemble_uncopied(server, device, ones):
    before = server.arena.stats().copied_bytes
    y = server.infer("relay", {"x": ones}).wait(TIMEOUT)["y"]
    assert (y.device, y.data_ptr) == (device, ones.data_ptr)
    assert server.arena.stats().copied_bytes == before


def test_each_step_sees_the_finished_work_of_the_last_and_all_is_freed(server, device, ones):
    y = server.infer("chain", {"x": ones}).wait(TIMEOUT)["y"]
    assert (y.device, bytes_in(y)) == (device, {4})
    del y
    eventually(lambda: server.arena.stats(device).live_bytes == SIZE)


def test_each_branch_has_its_own_copy_on_the_device(server, device, ones):
    outputs = server.infer("fork", {"x": ones}).wait(TIMEOUT)
    assert [(it.device, bytes_in(it)) for it in outputs.values()] == [(device, {2}), (device, {4})]


def test_a_call_keeps_a_tensor_on_its_device_and_the_callers_own_unchanged(server, device, ones):
    code = """
    import tensorferry as ferry
    x = pb.Tensor.from_dlpack("x", pb.get_input_tensor_by_name(request, "data"))
    (y,) = pb.InferenceRequest("", 0, [x], [], "bump").exec().output_tensors()
    both = [ferry.from_dlpack(it) for it in (x, y)]
    return [text([(str(it.device), int(it.to("cpu").numpy()[-1])) for it in both])]
    """
    assert said(server, code, ones) == str([(str(device), 1), (str(device), 2)])


def test_a_model_that_takes_no_device_inputs_gets_them_on_the_host(server, ones):
    callee = "return [text(given(request).sum())]"
    code = f"""
    data = pb.get_input_tensor_by_name(request, "data")
    assert not data.is_cpu()
    return [call("plain", {callee!r}, data).exec()]
    """
    assert said(server, code, ones) == str(SIZE)


def test_preferred_memory_moves_the_outputs_of_a_call(server, ones):
    code = """
    x = pb.Tensor.from_dlpack("x", pb.get_input_tensor_by_name(request, "data"))
    to_host = pb.PreferredMemory(pb.TRITONSERVER_MEMORY_CPU)
    down = pb.InferenceRequest("", 0, [x], [], "bump", preferred_memory=to_host).exec()
    to_device = pb.PreferredMemory(pb.TRITONSERVER_MEMORY_GPU, 0)
    up = call("plain", "return [blob(np.ones(3, 'u1'))]", preferred_memory=to_device).exec()
    return [text((int(down.output_tensors()[0].as_numpy()[0]), up.output_tensors()[0].is_cpu()))]
    """
    assert said(server, code, ones) == "(2, False)"
