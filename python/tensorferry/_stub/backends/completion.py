"""Completing a config from a file that describes its own inputs and outputs."""

import contextlib
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry._stub.backends.ports import FREE, Config, Port, declared, find
from tensorferry._stub.backends.runner import Runner
from tensorferry._stub.execution import PlainError
from triton_python_backend_utils import Tensor, triton_string_to_numpy

DEFAULT_MAX_BATCH_SIZE = 4

# The size that a trial gives to a free dimension.
TRIAL_SIZE = 16

# A model's loop may never end on a trial's values.
TRIAL_SECONDS = 30


def _is_whole(port: Config) -> bool:
    return port["data_type"] != "TYPE_INVALID" and bool(port["dims"])


def is_complete(config: Config) -> bool:
    return all(config[side] and all(map(_is_whole, config[side])) for side in ("input", "output"))


def complete(config: Config, runner: Runner) -> None:
    if runner.inputs is None or runner.outputs is None:
        return
    described = {"input": runner.inputs, "output": runner.outputs}
    if "sequence_batching" not in config:
        _choose_batching(config, runner, described)
    for side, ports in described.items():
        names = [it.name for it in declared(config, side)]
        # A config that lists outputs means those alone.
        if side == "input" or not config[side]:
            absent = [it for it in ports if not it.is_optional and not any(map(it.has_name, names))]
            config[side] += [
                {"name": it.name, "data_type": "TYPE_INVALID", "dims": []} for it in absent
            ]
        for it in config[side]:
            _fill_in(it, find(it["name"], ports, side), side, config["max_batch_size"] > 0)


def _fill_in(stated: Config, port: Port, side: str, batches: bool) -> None:
    if stated["data_type"] == "TYPE_INVALID":
        if not port.datatype.startswith("TYPE_"):
            raise PlainError(f"{side} '{port.name}' is {port.datatype}, which cannot be served")
        stated["data_type"] = port.datatype
    if not stated["dims"]:
        if port.shape is None:
            raise PlainError(f"the shape of {side} '{port.name}' is unknown; give it in the config")
        stated["dims"] = list(port.shape[batches:])
        if not stated["dims"]:
            stated["dims"], stated["reshape"] = [1], {"shape": []}


def _choose_batching(config: Config, runner: Runner, described: dict[str, list[Port]]) -> None:
    size = config["max_batch_size"] or runner.number(
        "default-max-batch-size", DEFAULT_MAX_BATCH_SIZE
    )
    if config["max_batch_size"] and "dynamic_batching" in config:
        return
    for side, ports in described.items():
        if not all(it.is_optional or (it.shape or ())[:1] == (FREE,) for it in ports):
            return
        for it in config[side]:
            # Dims that have the first dimension too say that it is no batch.
            dims = it["reshape"]["shape"] if it.get("reshape") else it["dims"]
            if len(dims) == len(find(it["name"], ports, side).shape or ()):
                return
    timer = threading.Timer(TRIAL_SECONDS, runner.interrupt)
    timer.start()
    try:
        batches = size > 0 and _rows_are_independent(runner, *described.values())
    finally:
        timer.cancel()
        timer.join()
    if batches and not runner.is_interrupted:
        config["max_batch_size"] = size
        if size > 1:
            config.setdefault("dynamic_batching", {})


def _rows_are_independent(runner: Runner, inputs: list[Port], outputs: list[Port]) -> bool:
    """Whether two rows give the same results alone as between others, however extreme those are.

    A free first dimension may be time, or the model may normalize or quantize over all of it.
    """
    inputs, random = [it for it in inputs if not it.is_optional], np.random.default_rng(0)

    def sample(port: Port, rows: int, fill: float | None = None) -> NDArray[Any]:
        shape = (rows, *(TRIAL_SIZE if it == FREE else it for it in (port.shape or ())[1:]))
        dtype = np.dtype(triton_string_to_numpy(port.datatype))
        if dtype.kind == "O":
            return np.char.mod(b"%d", random.integers(0, 100, shape)).astype(object)
        if dtype.kind == "f":
            values = random.random(shape) if fill is None else np.full(shape, fill)
        else:
            # Token ids and masks are valid as 0 and 1.
            whole = None if fill is None else np.clip(np.nan_to_num(fill, nan=1), -1, 100)
            values = random.integers(0, 2, shape) if whole is None else np.full(shape, int(whole))
        return values.astype(dtype)

    def run(arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
        values = {
            it.name: runner.take(Tensor(it.name, a.copy()))
            for it, a in zip(inputs, arrays, strict=True)
        }
        results = runner.run(values, [it.name for it in outputs])
        return [np.array(it.cpu() if hasattr(it, "cpu") else it) for it in results]

    def run_between(fill: float | None) -> list[NDArray[Any]]:
        around = zip(inputs, rows, strict=True)
        return run(
            [np.concatenate([sample(it, 1, fill), a, sample(it, 1, fill)]) for it, a in around]
        )

    with np.errstate(all="ignore"):
        try:
            runner.bind(inputs, outputs)
            rows = [sample(port, 2) for port in inputs]
            alone, joined = run(rows), [run_between(None)]
        except Exception:
            return False
        for fill in (0.0, 1e30, -1e30, np.nan):
            # A batch that fails is run request by request, so an error changes no result.
            with contextlib.suppress(Exception):
                joined.append(run_between(fill))
        return all(
            _is_middle(*pair) for results in joined for pair in zip(alone, results, strict=True)
        )


def _is_middle(alone: NDArray[Any], joined: NDArray[Any]) -> bool:
    if alone.shape[:1] != (2,) or joined.shape != (4, *alone.shape[1:]):
        return False
    if alone.dtype.kind != "f":
        return np.array_equal(alone, joined[1:3])
    # A kernel may add in another order for another batch size.
    tolerance = max(1e-5, 4 * float(np.finfo(alone.dtype).eps)) * float(
        np.abs(alone).max(initial=0)
    )
    return bool(np.all(np.abs(alone - joined[1:3]) <= tolerance))
