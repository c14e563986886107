"""Served models that compute with torch on the GPU. They need a real driver."""

import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually
from support.serving import (
    DECOUPLED,
    SCRIPTED_CONFIG,
    add_model,
    parameter,
    script,
    serving,
    tensor,
)

# A kernel's first launch would wait for the device, and hide a fault of order.
SETUP = """
import torch, tensorferry as ferry
from torch.utils.dlpack import from_dlpack, to_dlpack
device = f"cuda:{self.args['model_instance_device_id']}"
if not hasattr(self, "side"):
    self.side = torch.cuda.Stream(device)
    torch.zeros(8, dtype=torch.uint8, device=device).fill_(1).clone().add_(1)
    torch.cuda._sleep(1)
def plain():
    return torch.zeros(8, dtype=torch.uint8, device=device)
def in_arena():
    return from_dlpack(ferry.empty(8, "uint8", device)).zero_()
def late(target, byte):
    torch.cuda._sleep(40_000_000)
    return target.fill_(byte)
def out(tensor):
    return pb.InferenceResponse([pb.Tensor.from_dlpack("blob", tensor)])
"""

ON_GPU = SCRIPTED_CONFIG + "instance_group { kind: KIND_GPU gpus: 0 }\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, uploaded = (
        tmp_path_factory.mktemp("gpu"),
        parameter("FORCE_CPU_ONLY_INPUT_TENSORS", "no"),
    )
    add_model(folder / "models", "script", ON_GPU + uploaded)
    add_model(folder / "models", "stream", ON_GPU + DECOUPLED)
    add_model(
        folder / "models", "unplaced", SCRIPTED_CONFIG + "instance_group { kind: KIND_MODEL }"
    )
    with serving(folder / "models") as server:
        yield server


def code(text):
    return SETUP + textwrap.dedent(text)


def blob(server, text, *arguments):
    return server.output(code(text), *arguments)


@pytest.mark.parametrize("model", ["script", "unplaced"])
@pytest.mark.parametrize("output", ["plain()", "in_arena()"])
@pytest.mark.parametrize("wrap", ["", "to_dlpack"])
def test_each_client_gets_its_own_finished_output_from_a_side_stream(server, model, output, wrap):
    def ask(byte):
        late = f"with torch.cuda.stream(self.side): return [out({wrap}(late({output}, {byte})))]"
        return blob(server, late, model)

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(ask, range(1, 33))) == [[byte] * 8 for byte in range(1, 33)]


def test_a_stream_may_send_from_another_thread_and_reuse_its_buffer(server):
    frames = """
        sender, buffer, other = request.get_response_sender(), plain(), torch.cuda.Stream(device)
        def send():
            for byte in range(1, 6):
                torch.cuda.synchronize(device)
                with torch.cuda.stream(self.side):
                    response = out(late(buffer, byte))
                sender.send(response)
                with torch.cuda.stream(other):
                    buffer.fill_(99)
            sender.send(flags=FINAL)
        threading.Thread(target=send).start()
    """
    assert [it["blob"] for it in server.stream(code(frames))] == [[it] * 8 for it in range(1, 6)]


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("taken", ["data", "data.to_dlpack()"])
def test_torch_takes_an_input_on_the_gpu(server, taken, size):
    values = [it % 251 for it in range(size)]
    add_one = f"""
        data = pb.get_input_tensor_by_name(request, "data")
        assert (tensor := from_dlpack({taken})).is_cuda
        return [out(tensor + 1)]
    """
    data = tensor("data", "UINT8", [size], values)
    assert blob(server, add_one, "script", data) == [it + 1 for it in values]


def test_an_output_born_in_the_arena_is_not_copied_and_any_other_once(server):
    def copied():
        """On the device. The download for the client counts as the host's."""
        count = "ferry.default_arena().stats(device).copied_bytes"
        return int(server.run(code(f"return [text({count})]")))

    before = copied()
    assert blob(server, "return [out(in_arena().fill_(7))]") == [7] * 8
    assert copied() == before
    assert blob(server, "return [out(plain().fill_(7))]") == [7] * 8
    assert copied() == before + 8


def test_a_transposed_output_arrives_in_row_major_order(server):
    transposed = "return [out(torch.arange(6, device=device).to(torch.uint8).reshape(2, 3).T)]"
    assert blob(server, transposed) == [0, 3, 1, 4, 2, 5]


def test_a_worker_that_dies_with_a_kernel_running_is_replaced(server):
    status, answer = server.ask("script/infer", script(code("late(plain(), 1); os._exit(3)")))
    assert status == 503 and "code 3" in answer["error"]
    eventually(server.is_ready)
    assert blob(server, "return [out(late(plain(), 5))]") == [5] * 8
