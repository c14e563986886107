"""What all of PyTorch's kinds of file have in common: tensors, devices and settings."""

import re
from abc import abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from tensorferry._stub.backends.completion import TRIAL_SIZE
from tensorferry._stub.backends.ports import FREE, Config, Port, datatype, declared
from tensorferry._stub.backends.runner import Runner, import_framework
from tensorferry._stub.execution import PlainError
from triton_python_backend_utils import Tensor, triton_string_to_numpy
from triton_python_backend_utils._datatypes import BF16

torch = import_framework("torch", "torch")

# How torch's operators and AOTInductor's checks complain of an input, whatever its values.
_ABOUT_TYPES = re.compile(r"dtype|scalar type|type .* should be the same|unmatched", re.IGNORECASE)
_ABOUT_SHAPES = re.compile(
    r"cannot be multiplied|channels, but got|Expected \dD|normalized_shape|input_size"
    r"|(must match the size of tensor b \(|is invalid for input of size )[1-9]"
)


def datatype_of(value: Any) -> str:
    return datatype(str(value.dtype).removeprefix("torch.").replace("object", "string"))


def save_weights(tensors: dict[str, Any], folder: Path) -> None:
    torch.save({name: it.data for name, it in tensors.items()}, folder / "weights")


def map_weights(tensors: dict[str, Any], folder: Path) -> None:
    """Points tensors at those that `save_weights` wrote. A write changes only this process."""
    saved = torch.load(folder / "weights", mmap=True, weights_only=True)
    for name, tensor in tensors.items():
        tensor.data = saved[name]


class TorchRunner(Runner):
    """Its values are torch tensors, and NumPy arrays for strings."""

    def __init__(self, file: Path, config: Config) -> None:
        super().__init__(file, config)
        self.device = self._choose_device()
        if (threads := self.number("INTRA_OP_THREAD_COUNT", 0)) > 0:
            torch.set_num_threads(threads)
        # torch allows this only once.
        if (
            0
            < (threads := self.number("INTER_OP_THREAD_COUNT", 0))
            != torch.get_num_interop_threads()
        ):
            torch.set_num_interop_threads(threads)
        torch.backends.cudnn.enabled = not self.switch("DISABLE_CUDNN", False)
        self._mode = torch.inference_mode if self.switch("INFERENCE_MODE", True) else torch.no_grad

    def gpu_obstacle(self) -> str | None:
        return None if torch.backends.cuda.is_built() else "this build of torch has no CUDA"

    def _choose_device(self) -> Any:
        if (gpu := self.choose_gpu(self.gpu_obstacle())) is None:
            return torch.device("cpu")
        torch.cuda.set_device(gpu)
        return torch.device("cuda", gpu)

    @abstractmethod
    def call(self, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
        """Like `run`, but it may return anything that the model did."""

    def bind_config(self) -> None:
        super().bind_config()
        self._types = {port.name: port.datatype for port in declared(self.config, "output")}

    def run(self, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
        with self._mode():
            results = self.call({name: self._place(it) for name, it in inputs.items()}, outputs)
        return [_as_value(name, it) for name, it in zip(outputs, results, strict=True)]

    def _place(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return [it.decode() for it in value.flat]
        return value.to(self.device)

    def take(self, tensor: Tensor) -> Any:
        if tensor.triton_dtype() == BF16 or not tensor.is_cpu():
            return torch.from_dlpack(tensor)
        array = tensor.as_numpy()
        return array if array.dtype.kind == "O" else torch.from_numpy(array)

    def join(self, values: list[Any]) -> Any:
        if isinstance(values[0], np.ndarray):
            return np.concatenate(values)
        # A state that came back from the GPU may meet an initial one on the host.
        is_mixed = len({it.device for it in values}) > 1
        return torch.cat([it.to(self.device) for it in values] if is_mixed else values)

    def give(self, name: str, value: Any) -> Tensor:
        if datatype_of(value) != self._types[name]:
            raise PlainError(
                f"output '{name}' is {datatype_of(value)}, but {self._types[name]} in the config"
            )
        if isinstance(value, np.ndarray):
            return Tensor(name, value)
        value = value.detach().resolve_conj().resolve_neg()
        if value.is_cpu and value.dtype != torch.bfloat16:
            return Tensor(name, value.numpy())
        return Tensor.from_dlpack(name, value)

    def give_copy(self, name: str, value: Any) -> Tensor:
        # It may be a view of one of the model's buffers.
        return self.give(name, value if isinstance(value, np.ndarray) else value.clone())

    def try_out(self) -> None:
        """Runs the model on zeros, and raises if that shows the config to be wrong."""
        self.bind_config()
        inputs, outputs = declared(self.config, "input"), declared(self.config, "output")
        batches = self.config["max_batch_size"] > 0
        is_fixed = all(FREE not in (it.shape or ())[batches:] for it in inputs)
        try:
            results = self.run(
                {it.name: _zeros(it, batches) for it in inputs}, [it.name for it in outputs]
            )
        except PlainError:
            raise
        except Exception as error:
            # Zeros may be what the model refuses, and so may our size for a free dimension.
            cause = str(error).strip().rpartition("\nRuntimeError: ")[2]
            are_floats = all(it.datatype.startswith("TYPE_FP") for it in inputs)
            is_of_shapes = is_fixed and are_floats and _ABOUT_SHAPES.search(cause)
            if type(error) is RuntimeError and (is_of_shapes or _ABOUT_TYPES.search(cause)):
                shown = ", ".join(f"'{it.name}' {it}" for it in inputs)
                raise PlainError(f"it cannot take the config's inputs, {shown}: {cause}") from None
            return
        for port, value in zip(outputs, results, strict=True):
            actual = Port(port.name, datatype_of(value), tuple(value.shape))
            sizes = zip(port.shape or (), value.shape, strict=False)
            differs = len(port.shape or ()) != value.ndim and (port.shape, value.ndim) != ((1,), 0)
            differs |= is_fixed and any(ours not in (theirs, FREE) for ours, theirs in sizes)
            if differs or actual.datatype != port.datatype:
                raise PlainError(
                    f"output '{port.name}' is {actual} in a trial run, but {port} in the config"
                )


def _as_value(name: str, result: Any) -> Any:
    if isinstance(result, list) and all(isinstance(it, str) for it in result):
        return np.array(result, object)
    if not isinstance(result, torch.Tensor):
        raise PlainError(f"output '{name}' is a {type(result).__name__}, not a tensor")
    return result


def _zeros(port: Port, batches: bool) -> Any:
    shape = [TRIAL_SIZE if it == FREE else it for it in port.shape or ()]
    shape[:batches] = [1] * batches
    if port.datatype == "TYPE_STRING":
        return np.full(shape, b"", object)
    if port.datatype == "TYPE_BF16":
        return torch.zeros(shape, dtype=torch.bfloat16)
    return torch.from_numpy(np.zeros(shape, triton_string_to_numpy(port.datatype)))
