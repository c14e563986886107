"""What a backend writes: one loaded model, and how to run it."""

import importlib
import sys
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from tensorferry._stub import setup
from tensorferry._stub.backends.ports import Config, Port, declared, match
from tensorferry._stub.execution import PlainError
from triton_python_backend_utils import Logger, Tensor

_TRUTHS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def import_framework(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise PlainError(
            f"{setup.current.model_file} needs {module}, which {sys.executable} lacks; run "
            f"`pip install 'tensorferry[{extra}]'`, or install {module} in the model's "
            "EXECUTION_ENV_PATH"
        ) from None


class Runner(ABC):
    """It works on *values*: NumPy arrays, unless it overrides `take`, `join` and `give`."""

    # As the file describes them, if it does.
    inputs: list[Port] | None = None
    outputs: list[Port] | None = None
    is_interrupted = False

    def __init__(self, file: Path, config: Config) -> None:
        self.file, self.config = file, config
        self.bound_inputs: dict[str, Port] = {}

    def bind(self, inputs: list[Port], outputs: list[Port]) -> None:
        """Checks the config's ports against the model's. `run` then goes by their names."""
        assert self.inputs is not None and self.outputs is not None
        self.bound_inputs = match(inputs, self.inputs, "input")
        self.bound_outputs = match(outputs, self.outputs, "output")

    def bind_config(self) -> None:
        self.bind(declared(self.config, "input"), declared(self.config, "output"))

    @abstractmethod
    def run(self, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
        """A value for each of `outputs`."""

    def interrupt(self) -> None:
        """From another thread: fails this run and all later ones, if the framework can."""
        self.is_interrupted = True

    def take(self, tensor: Tensor) -> Any:
        return tensor.as_numpy()

    def join(self, values: list[Any]) -> Any:
        return np.concatenate(values)

    def give(self, name: str, value: Any) -> Tensor:
        return Tensor(name, value)

    def give_copy(self, name: str, value: Any) -> Tensor:
        """For an output that is sent only after another run, which must not change it."""
        return self.give(name, value)

    def setting(self, key: str) -> str | None:
        """One of the model's `parameters`, or else what `--backend-config` says."""
        stated = self.config["parameters"].get(key, {}).get("string_value")
        text = setup.current.backend_config.get(key) if stated is None else stated
        return None if text is None else text.strip()

    def number(self, key: str, default: int) -> int:
        try:
            return int(self.setting(key) or default)
        except ValueError:
            raise PlainError(f"{key} is '{self.setting(key)}', not a whole number") from None

    def switch(self, key: str, default: bool) -> bool:
        text = self.setting(key) or str(default)
        if text.lower() not in _TRUTHS:
            raise PlainError(f"{key} is '{text}', which is neither true nor false")
        return _TRUTHS[text.lower()]

    def choose_gpu(self, obstacle: str | None) -> int | None:
        """The number of the instance's GPU, or `None` for the host. `obstacle` says why the
        framework can use no GPU, if it cannot."""
        if setup.current.device is None:
            return None
        kind, index = setup.current.device
        obstacle = obstacle if kind == "cuda" else f"this backend cannot use {kind} devices"
        if obstacle is None:
            return index
        if not setup.current.is_device_optional:
            raise PlainError(f"the instance has KIND_GPU, but {obstacle}")
        Logger.log_warn(f"the model runs on the CPU, because {obstacle}")
        return None
