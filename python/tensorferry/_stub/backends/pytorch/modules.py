"""Models that have a `forward` and no description: TorchScript, and an `nn.Module` in model.py."""

import importlib
import inspect
import os
import typing
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorferry._stub import setup
from tensorferry._stub.backends import cache
from tensorferry._stub.backends.ports import Config, Port
from tensorferry._stub.backends.pytorch.binding import REQUIRED, Arguments, Results
from tensorferry._stub.backends.pytorch.runner import TorchRunner, map_weights, save_weights, torch
from tensorferry._stub.execution import PlainError
from tensorferry._stub.importing import import_file


def _jit(name: str, *arguments: Any, **options: Any) -> Any:
    """Calls `torch.jit.load` or `save`, which newer versions have only in a private module."""
    for module in ("torch.jit", "torch.jit._serialization"):
        with warnings.catch_warnings(action="ignore"):
            try:
                function = getattr(importlib.import_module(module), name)
            except (ImportError, AttributeError):
                continue
            return function(*arguments, **options)
    raise PlainError(
        f"torch {torch.__version__} cannot read TorchScript; give the model an EXECUTION_ENV_PATH "
        "with torch 2.16 or older"
    )


def _state(module: Any) -> dict[str, Any]:
    parameters = module.named_parameters(remove_duplicate=False)
    return _dense(dict([*parameters, *module.named_buffers(remove_duplicate=False)]))


def _constants(module: Any) -> dict[str, Any]:
    """Freezing a module moves its weights into its graph."""
    nodes = module.graph.findAllNodes("prim::Constant")
    tensors = [
        it.t("value") for it in nodes if it.hasAttribute("value") and it.kindOf("value") == "t"
    ]
    return _dense({f"constant {index}": tensor for index, tensor in enumerate(tensors)})


def _dense(tensors: dict[str, Any]) -> dict[str, Any]:
    return {
        name: it
        for name, it in tensors.items()
        if it.layout == torch.strided and not it.is_quantized
    }


class ForwardRunner(TorchRunner):
    _module: Any
    _arguments: Callable[[dict[str, Any]], list[Any]]

    def _bind(
        self, ports: list[Port], defaults: dict[str, Any], is_dict: bool, takes_more: bool = False
    ) -> None:
        """`is_dict` if the first argument is a dict."""
        self._arguments = (lambda it: [it]) if is_dict else Arguments(ports, defaults, takes_more)

    def call(self, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
        return self._results(self._module(*self._arguments(inputs)), outputs)

    def bind(self, inputs: list[Port], outputs: list[Port]) -> None:
        self._results = Results(outputs)


class ScriptRunner(ForwardRunner):
    def __init__(self, file: Path, config: Config) -> None:
        super().__init__(file, config)
        self._is_optimized = not self.switch("DISABLE_OPTIMIZED_EXECUTION", False)
        # A model of KIND_MODEL places its own weights.
        places_itself = all(it["kind"] == "KIND_MODEL" for it in config["instance_group"])
        self._location = None if places_itself else self.device
        if self._location == torch.device("cpu"):
            self._module = cache.load_shared(self._write_copy, self._open_copy, self._open_file)
        else:
            self._module = self._open_file()
        if hasattr(self._module, "training"):
            self._module.eval()

    def _open_file(self) -> Any:
        return _jit("load", str(self.file), map_location=self._location)

    def _write_copy(self, folder: Path) -> None:
        """Splits the module into its weights and all the rest, which is quick to load."""
        module = self._open_file()
        state = _state(module)
        save_weights(state | _constants(module), folder)
        for tensor in state.values():
            tensor.data = tensor.new_empty(0)
        _jit("save", module, str(folder / "model.pt"))

    def _open_copy(self, folder: Path) -> Any:
        module = _jit("load", str(folder / "model.pt"))
        map_weights(_state(module) | _constants(module), folder)
        return module

    def bind(self, inputs: list[Port], outputs: list[Port]) -> None:
        super().bind(inputs, outputs)
        arguments = self._module.forward.schema.arguments[1:]
        defaults = {
            it.name: it.default_value if it.has_default_value() else REQUIRED for it in arguments
        }
        self._bind(
            inputs, defaults, is_dict=bool(arguments) and arguments[0].type.kind() == "DictType"
        )

    def call(self, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
        if self._is_optimized:
            return super().call(inputs, outputs)
        with torch.jit.optimized_execution(False):
            return super().call(inputs, outputs)


class ModuleRunner(ForwardRunner):
    def __init__(self, file: Path, config: Config) -> None:
        super().__init__(file, config)
        self._module = _build(import_file(Path(setup.current.version_folder), file))
        # A broken link must fail the load, and not leave the weights random.
        candidates = file.with_suffix(".pt"), file.with_name("model.pt")
        if weights := next(filter(os.path.lexists, candidates), None):
            self._module.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
        self._module.to(self.device).eval()

    def bind(self, inputs: list[Port], outputs: list[Port]) -> None:
        super().bind(inputs, outputs)
        every = inspect.signature(self._module.forward, eval_str=True).parameters.values()
        plain = [it for it in every if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
        defaults = {it.name: REQUIRED if it.default is it.empty else it.default for it in plain}
        first = plain[0].annotation if plain else None
        takes_more = any(it.kind == it.VAR_POSITIONAL for it in every)
        self._bind(inputs, defaults, dict in (first, typing.get_origin(first)), takes_more)


def _build(code: Any) -> Any:
    """An instance of the file's one class that takes no arguments and is no part of another."""
    modules: list[Any] = []
    for cls in set(filter(inspect.isclass, vars(code).values())):
        if issubclass(cls, torch.nn.Module) and cls.__module__ == code.__name__:
            parameters = inspect.signature(cls).parameters.values()
            if all(
                it.default is not it.empty or it.kind in (it.VAR_POSITIONAL, it.VAR_KEYWORD)
                for it in parameters
            ):
                modules.append(cls())
    parts = {type(part) for module in modules for part in list(module.modules())[1:]}
    parts.update(base for module in modules for base in type(module).__mro__[1:])
    whole = [it for it in modules if type(it) not in parts]
    if len(whole) != 1:
        found = ", ".join(sorted(type(it).__name__ for it in whole)) or "none"
        raise PlainError(f"it must define one nn.Module that takes no arguments, and has {found}")
    return whole[0]
