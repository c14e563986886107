"""Runs a model.onnx with ONNX Runtime."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

import tensorferry as ferry
from tensorferry._stub.backends import cache
from tensorferry._stub.backends.base import FrameworkModel
from tensorferry._stub.backends.ports import FREE, Config, Port, datatype
from tensorferry._stub.backends.runner import Runner, import_framework
from tensorferry._stub.execution import PlainError
from triton_python_backend_utils import Tensor, triton_string_to_numpy

ort = import_framework("onnxruntime", "onnx")

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

# Triton's numbers for `optimization { graph { level } }`.
LEVELS = {
    -1: "ORT_ENABLE_BASIC",
    0: "ORT_ENABLE_ALL",
    1: "ORT_ENABLE_EXTENDED",
    2: "ORT_DISABLE_ALL",
}

# From this size on, an output is worth having written straight into the arena.
MIN_BOUND_BYTES = 64 << 10


def _port(node: Any, is_optional: bool = False) -> Port:
    element = node.type.removeprefix("optional(").removeprefix("tensor(").rstrip(")")
    element = {"float": "float32", "double": "float64"}.get(element, element)
    shape = tuple(it if isinstance(it, int) and it >= 0 else FREE for it in node.shape)
    is_optional |= node.type.startswith("optional(")
    # NumPy has no such type, and the runtime's Python interface takes nothing else.
    return Port(
        node.name, element if element == "bfloat16" else datatype(element), shape, is_optional
    )


def _allowed_threads() -> int:
    """The runtime does not read this variable itself. Zero leaves the choice to it."""
    text = os.getenv("OMP_NUM_THREADS", "")
    return int(text) if text.isdecimal() else 0


class OnnxRunner(Runner):
    def __init__(self, file: Path, config: Config) -> None:
        super().__init__(file / "model.onnx" if file.is_dir() else file, config)
        has_cuda = CUDA in ort.get_available_providers()
        gpu = self.choose_gpu(
            None if has_cuda else "onnxruntime has no CUDA; install onnxruntime-gpu"
        )
        if gpu is None:
            self._session = cache.load_shared(self._write_copy, self._open_copy, self._open_file)
        else:
            self._session = self._open(
                self.file, self._options(), [(CUDA, {"device_id": gpu}), CPU]
            )
            if CUDA not in self._session.get_providers():
                self.choose_gpu("onnxruntime could not start CUDA, as its own log explains")
        session, self._run_options = self._session, ort.RunOptions()
        self.inputs = [*map(_port, session.get_inputs())]
        self.inputs += [
            _port(it, is_optional=True) for it in session.get_overridable_initializers()
        ]
        self.outputs = [*map(_port, session.get_outputs())]
        self._dimensions = {
            it.name: it.shape for it in session.get_inputs() + session.get_outputs()
        }

    def _options(self) -> Any:
        options = ort.SessionOptions()
        options.intra_op_num_threads = self.number("intra_op_thread_count", _allowed_threads())
        options.inter_op_num_threads = self.number("inter_op_thread_count", 0)
        if self.switch("execution_mode", False):
            options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
        options.enable_cpu_mem_arena = self.switch("enable_mem_arena", True)
        options.enable_mem_pattern = self.switch("enable_mem_pattern", True)
        level = self.config["optimization"].get("graph", {}).get("level", 0)
        options.graph_optimization_level = getattr(
            ort.GraphOptimizationLevel, LEVELS.get(level, LEVELS[0])
        )
        for key, value in self.config["parameters"].items():
            if key.startswith("session."):
                options.add_session_config_entry(key, value["string_value"])
        return options

    def _open(self, file: Path, options: Any, providers: list[Any]) -> Any:
        # A fallback would silently move the model to another provider.
        return ort.InferenceSession(str(file), options, providers, enable_fallback=False)

    def _open_file(self) -> Any:
        return self._open(self.file, self._options(), [CPU])

    def _write_copy(self, folder: Path) -> None:
        """The runtime maps an optimized model's external weights, packed for its kernels."""
        options = self._options()
        options.optimized_model_filepath = str(folder / "model.onnx")
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
        options.add_session_config_entry(
            "session.save_external_prepacked_constant_initializers", "1"
        )
        # It would warn that the copy suits only this machine.
        options.log_severity_level = 3
        self._open(self.file, options, [CPU])

    def _open_copy(self, folder: Path) -> Any:
        options = self._options()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return self._open(folder / "model.onnx", options, [CPU])

    def bind(self, inputs: list[Port], outputs: list[Port]) -> None:
        # The runtime gives a scalar and an unknown shape alike as no dimensions.
        plain = {it.name for it in inputs + outputs if it.shape not in ((), (1,))}
        self.inputs, self.outputs = (
            [
                Port(it.name, it.datatype, None, it.is_optional)
                if it.shape == () and it.name in plain
                else it
                for it in ports or []
            ]
            for ports in (self.inputs, self.outputs)
        )
        super().bind(inputs, outputs)
        has_strings = any(it.datatype == "TYPE_STRING" for it in inputs + outputs)
        may_be_large = (
            FREE in (it.shape or ()) or math.prod(it.shape or ()) > MIN_BOUND_BYTES // 8
            for it in self.bound_outputs.values()
        )
        self._binds_outputs = not has_strings and any(may_be_large)

    def interrupt(self) -> None:
        super().interrupt()
        self._run_options.terminate = True

    def take(self, tensor: Tensor) -> Any:
        array = tensor.as_numpy()
        if array.dtype.kind != "O":
            return array
        # The runtime would take the `repr` of bytes.
        try:
            return np.array([it.decode() for it in array.flat], object).reshape(array.shape)
        except UnicodeDecodeError:
            raise PlainError(
                f"input '{tensor.name()}' is not UTF-8, as ONNX's strings are"
            ) from None

    def run(self, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
        targets = self._allocate(inputs, outputs) if self._binds_outputs else None
        if not targets:
            return self._session.run(outputs, inputs, self._run_options)  # type: ignore[no-any-return]
        try:
            return self._run_into(targets, inputs, outputs)
        except RuntimeError:
            results: list[Any] = self._session.run(outputs, inputs, self._run_options)
            # So the inputs were good, and the file's names for its dimensions are not.
            self._binds_outputs = False
            return results

    def _allocate(self, inputs: dict[str, Any], outputs: list[str]) -> dict[str, Any]:
        """Arrays in the arena for the large outputs whose shapes follow from the inputs'."""
        sizes: dict[object, int] = {}
        targets = {}
        for name, array in inputs.items():
            sizes.update(zip(self._dimensions.get(name, ()), array.shape, strict=False))
        # The runtime would leave unwritten an output that is one of the inputs.
        for name in (it for it in outputs if it not in inputs):
            shape = [
                it if isinstance(it, int) else sizes.get(it or object(), 0)
                for it in self._dimensions[name]
            ]
            dtype = np.dtype(triton_string_to_numpy(self.bound_outputs[name].datatype))
            if all(shape) and math.prod(shape) * dtype.itemsize >= MIN_BOUND_BYTES:
                try:
                    targets[name] = ferry.empty(shape, dtype.name).numpy()
                except ferry.ArenaFullError:
                    break
        return targets

    def _run_into(
        self, targets: dict[str, Any], inputs: dict[str, Any], outputs: list[str]
    ) -> list[Any]:
        binding = self._session.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        for name in outputs:
            if (target := targets.get(name)) is None:
                binding.bind_output(name)
            else:
                binding.bind_output(name, "cpu", 0, target.dtype, target.shape, target.ctypes.data)
        self._session.run_with_iobinding(binding, self._run_options)
        values = zip(outputs, binding.get_outputs(), strict=True)
        return [
            targets[name] if name in targets else np.array(value.numpy()) for name, value in values
        ]


class TritonPythonModel(FrameworkModel):
    open = OnnxRunner
