"""The two kinds of model.pt2: an exported program, and a package that AOTInductor has compiled."""

import dataclasses
import importlib
import os
from pathlib import Path
from typing import Any

from tensorferry._stub import setup
from tensorferry._stub.backends import cache
from tensorferry._stub.backends.ports import FREE, Config, Port, find
from tensorferry._stub.backends.pytorch.runner import (
    TorchRunner,
    datatype_of,
    map_weights,
    save_weights,
    torch,
)
from tensorferry._stub.execution import PlainError

pytree = importlib.import_module("torch.utils._pytree")

# The compiler takes a free dimension to be at least 2, and its checks hold inputs to that.
_NEEDS_TWO_ROWS = "too small at 0, expected it to be >= 2, but got: 1"


def _leaf_names(spec: Any, side: str) -> list[tuple[str, str]]:
    """The two names of each leaf: `INPUT__1`, and a path such as `KWARGS[mask]`."""
    tree = pytree.tree_unflatten(range(spec.num_leaves), spec)
    names = []
    for path, number in pytree.tree_flatten_with_path(tree)[0]:
        keys = [dataclasses.astuple(key)[0] for key in path]
        root = ("ARGS", "KWARGS")[keys.pop(0)] if side == "input" else "RESULT"
        names.append(
            (number, f"{side.upper()}__{number}", root + "".join(f"[{it}]" for it in keys))
        )
    return [it[1:] for it in sorted(names)]


class TreeRunner(TorchRunner):
    """The model takes and returns nested containers, whose leaves are its inputs and outputs."""

    _function: Any
    _in_spec: Any
    # What is passed where the config has no input.
    _leaves: list[Any]

    def _place_ports(self, inputs: dict[str, Port], outputs: dict[str, Port]) -> None:
        self._input_places, self._output_places = (
            {name: int(port.name.rpartition("__")[2]) for name, port in ports.items()}
            for ports in (inputs, outputs)
        )

    def call(self, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
        leaves = self._leaves.copy()
        for name, value in inputs.items():
            leaves[self._input_places[name]] = value
        arguments, keywords = pytree.tree_unflatten(leaves, self._in_spec)
        results = pytree.tree_leaves(self._function(*arguments, **keywords))
        return [results[self._output_places[name]] for name in outputs]


class ExportedRunner(TreeRunner):
    def __init__(self, file: Path, config: Config) -> None:
        super().__init__(file, config)
        move = importlib.import_module("torch.export.passes").move_to_device_pass
        program = move(torch.export.load(file), self.device)
        if self.device.type == "cpu":
            state = {
                name: it for name, it in program.state_dict.items() if it.layout == torch.strided
            }
            cache.load_shared(
                lambda folder: save_weights(state, folder),
                lambda folder: map_weights(state, folder),
                lambda: None,
            )
        self._function, self._in_spec = program.module(), program.call_spec.in_spec
        signature = program.graph_signature
        examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
        inputs = [it.arg for it in signature.input_specs if it.kind.name == "USER_INPUT"]
        outputs = [it.arg for it in signature.output_specs if it.kind.name == "USER_OUTPUT"]
        # The export has fixed the arguments that are no tensors.
        self._leaves = [getattr(it, "value", None) for it in inputs]
        self.inputs = _ports(inputs, _leaf_names(self._in_spec, "input"), examples, True)
        self.outputs = _ports(outputs, _leaf_names(program.call_spec.out_spec, "output"), examples)

    def bind(self, inputs: list[Port], outputs: list[Port]) -> None:
        super().bind(inputs, outputs)
        self._place_ports(self.bound_inputs, self.bound_outputs)


def _ports(
    arguments: list[Any],
    names: list[tuple[str, str]],
    examples: dict[str, Any],
    has_own_names: bool = False,
) -> list[Port]:
    ports = []
    for argument, (name, path) in zip(arguments, names, strict=True):
        if isinstance(example := examples.get(argument.name), torch.Tensor):
            shape = tuple(it if isinstance(it, int) else FREE for it in example.shape)
            aliases = (path, argument.name) if has_own_names else (path,)
            ports.append(Port(name, datatype_of(example), shape, aliases=aliases))
    return ports


class CompiledRunner(TreeRunner):
    def __init__(self, file: Path, config: Config) -> None:
        # Or compiled code reads an input of another type or shape as if it were right.
        os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1"
        inductor = importlib.import_module("torch._inductor")
        _, index = setup.current.device or (None, -1)
        self._function = inductor.aoti_load_package(str(file), device_index=index)
        self._built_for = self._function.get_metadata()["AOTI_DEVICE_KEY"]
        super().__init__(file, config)
        if self._built_for != self.device.type:
            raise PlainError(
                f"it was compiled for {self._built_for}, but the instance is on {self.device}"
            )
        self._in_spec, self._out_spec = map(
            pytree.treespec_loads, self._function.loader.get_call_spec()
        )
        self._leaves = [None] * self._in_spec.num_leaves

    def gpu_obstacle(self) -> str | None:
        return "it was compiled for the CPU" if self._built_for == "cpu" else super().gpu_obstacle()

    def bind(self, inputs: list[Port], outputs: list[Port]) -> None:
        bound = []
        for side, ports, spec in (
            ("input", inputs, self._in_spec),
            ("output", outputs, self._out_spec),
        ):
            leaves = [
                Port(name, "", None, aliases=(path,)) for name, path in _leaf_names(spec, side)
            ]
            bound.append({port.name: find(port.name, leaves, side) for port in ports})
        self._place_ports(*bound)
        required = sorted(self._input_places[it.name] for it in inputs if not it.is_optional)
        if required != list(range(len(self._leaves))) or len(required) != len(inputs):
            raise PlainError(f"the config must have each of its {len(self._leaves)} inputs once")

    def call(self, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
        try:
            return super().call(inputs, outputs)
        except RuntimeError as error:
            if not (self.config["max_batch_size"] and _NEEDS_TWO_ROWS in str(error)):
                raise
        doubled = {name: torch.cat([it, it]) for name, it in inputs.items()}
        return [it[:1] for it in super().call(doubled, outputs)]
