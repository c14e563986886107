"""The built-in model backends on KIND_GPU. They need a real driver."""

import numpy as np
import pytest
import torch
from support import TIMEOUT
from torch.jit import _script

import tensorferry as ferry

CONFIG = """
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 8192 }
output { name: "OUTPUT__0" data_type: TYPE_FP32 dims: 8192 }
instance_group { kind: KIND_GPU gpus: 0 }
"""
BATCHED = CONFIG + "dynamic_batching { max_queue_delay_microseconds: 100000 }"
STATEFUL = (
    CONFIG
    + """sequence_batching { max_sequence_idle_microseconds: 60000000
    state { input_name: "total" output_name: "OUTPUT__1" data_type: TYPE_FP32 dims: 8192 } }"""
)
ROWS = np.random.default_rng(0).integers(0, 100, (4, 1, 8192)).astype("float32")


class Scale(torch.nn.Module):
    """It fails unless its weights and its input are on one device."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.full((8192,), 3.0))

    def forward(self, x):
        return x * self.weights


class Sum(torch.nn.Module):
    def forward(self, x, total):
        return total + x, total + x


def add(repository, config, file):
    (folder := repository / "m/1").mkdir(parents=True)
    (repository / "m/config.pbtxt").write_text(config)
    return str(folder / file)


@pytest.mark.parametrize("file", ["model.pt", "model.pt2", "model.onnx"])
def test_each_request_of_a_batch_gets_its_rows_from_the_gpu(repository, file):
    path, example = add(repository, BATCHED, file), (torch.ones(2, 8192),)
    program = torch.export.export(Scale(), example, dynamic_shapes=[{0: torch.export.Dim("rows")}])
    if file == "model.pt":
        _script.script(Scale()).save(path)
    elif file == "model.pt2":
        torch.export.save(program, path)
    else:
        pytest.importorskip("onnxscript")
        if (
            "CUDAExecutionProvider"
            not in pytest.importorskip("onnxruntime").get_available_providers()
        ):
            pytest.skip("onnxruntime has no CUDA")
        torch.onnx.export(program, f=path, output_names=["OUTPUT__0"])
    with ferry.Server(repository) as server:
        answers = [server.infer("m", {"x": x}) for x in ROWS]
        for x, answer in zip(ROWS, answers, strict=True):
            output = torch.from_dlpack(answer.wait(TIMEOUT)["OUTPUT__0"])
            assert (
                output.is_cuda == (file != "model.onnx") and (output.cpu().numpy() == 3 * x).all()
            )


def test_a_state_on_the_gpu_is_batched_with_a_new_sequences_zeros(repository):
    _script.script(Sum()).save(add(repository, STATEFUL, "model.pt"))
    with ferry.Server(repository) as server:
        steps = [(1, True), (1, False), (2, True), (1, False), (2, False)]
        answers = [
            server.infer(
                "m", {"x": ROWS[0]}, parameters={"sequence_id": number, "sequence_start": is_first}
            )
            for number, is_first in steps
        ]
        for times, answer in zip([1, 2, 1, 3, 2], answers, strict=True):
            output = torch.from_dlpack(answer.wait(TIMEOUT)["OUTPUT__0"])
            assert (output.cpu().numpy() == times * ROWS[0]).all()
