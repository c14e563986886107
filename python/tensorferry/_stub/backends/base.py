"""The `TritonPythonModel` that all built-in backends share."""

import contextlib
import ctypes
import gc
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensorferry._stub import setup
from tensorferry._stub.backends.completion import complete, is_complete
from tensorferry._stub.backends.ports import Config, declared
from tensorferry._stub.backends.runner import Runner
from tensorferry._stub.execution import PlainError
from triton_python_backend_utils import (
    InferenceRequest,
    InferenceResponse,
    Logger,
    ModelConfig,
    Tensor,
    TritonError,
)

Give = Callable[[str, Any], Tensor]


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, PlainError) else f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def _naming_the_file() -> Iterator[Path]:
    try:
        yield Path(setup.current.model_file)
    except Exception as error:
        raise PlainError(f"{setup.current.model_file}: {_cause(error)}") from None


class FrameworkModel:
    @staticmethod
    def open(file: Path, config: Config) -> Runner:
        """Loads the file. Each backend has its own."""
        raise NotImplementedError

    @classmethod
    def auto_complete_config(cls, model_config: ModelConfig) -> ModelConfig:
        config = model_config.as_dict()
        if not is_complete(config):
            # This runner serves nothing, since a trial may have changed the model's buffers.
            with _naming_the_file() as file:
                complete(config, cls.open(file, config))
        return model_config

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        with _naming_the_file() as file:
            if config.get("model_transaction_policy", {}).get("decoupled"):
                raise PlainError(f"backend '{config['backend']}' cannot be decoupled")
            if any(it["allow_ragged_batch"] for it in config["input"]):
                raise PlainError(f"backend '{config['backend']}' has no allow_ragged_batch")
            self._runner = self.open(file, config)
            self._runner.bind_config()
        self._outputs = [port.name for port in declared(config, "output")]
        self._batches = config["max_batch_size"] > 0
        # A config may give a scalar the dims [1].
        self._scalars = [name for name, it in self._runner.bound_inputs.items() if it.shape == ()]
        self._vectors = {port.name for port in declared(config, "output") if port.shape == (1,)}
        # A model that keeps its sequences' state itself must see each batch whole, and once.
        self._may_retry = bool(config.get("sequence_batching", {"state": True})["state"])
        # Loading leaves as much freed heap as the weights are large.
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        if len(requests) == 1:
            return self._answer(requests, self._runner.give)
        # Sequences whose states have grown to different sizes cannot be joined.
        groups: dict[object, list[InferenceRequest]] = {}
        for request in requests:
            shapes = frozenset((it.name(), *it.shape()[1:]) for it in request.inputs())
            groups.setdefault(shapes if self._batches else request, []).append(request)
        answers: dict[InferenceRequest, InferenceResponse] = {}
        give = self._runner.give if len(groups) == 1 else self._runner.give_copy
        for group in groups.values():
            answers.update(zip(group, self._answer(group, give), strict=True))
        return [answers[request] for request in requests]

    def _answer(self, requests: list[InferenceRequest], give: Give) -> list[InferenceResponse]:
        try:
            if len(requests) == 1:
                return self._run_one(requests[0], give)
            return self._run_joined(requests, give)
        except Exception as error:
            message = f"model '{setup.current.model_name}' failed: {_cause(error)}"
        if len(requests) > 1 and self._may_retry:
            # One request's bad values must not fail the others.
            return [self._answer([request], self._runner.give_copy)[0] for request in requests]
        Logger.log_error(message)
        return [InferenceResponse(error=TritonError(message)) for _ in requests]

    def _run_one(self, request: InferenceRequest, give: Give) -> list[InferenceResponse]:
        """For a tiny model these lines take as long as the run, so they use plain loops."""
        runner, inputs, outputs = self._runner, {}, []
        for tensor in request.inputs():
            inputs[tensor.name()] = last = runner.take(tensor)
        for name in self._scalars:
            if name in inputs:
                inputs[name] = inputs[name].reshape(())
        names = self._outputs if len(self._outputs) == 1 else self._wanted([request])
        for index, value in enumerate(runner.run(inputs, names)):
            if self._batches:
                _check_rows(names[index], value, len(last))
            elif value.ndim == 0 and names[index] in self._vectors:
                value = value.reshape(1)
            outputs.append(give(names[index], value))
        return [InferenceResponse(outputs)]

    def _run_joined(self, requests: list[InferenceRequest], give: Give) -> list[InferenceResponse]:
        runner, names = self._runner, self._wanted(requests)
        parts = [{it.name(): runner.take(it) for it in request.inputs()} for request in requests]
        inputs = {name: runner.join([part[name] for part in parts]) for name in parts[0]}
        outputs = dict(zip(names, runner.run(inputs, names), strict=True))
        bounds = [0, *itertools.accumulate(len(part.popitem()[1]) for part in parts)]
        for name, value in outputs.items():
            _check_rows(name, value, bounds[-1])
        return [
            InferenceResponse([give(name, it[start:end]) for name, it in outputs.items()])
            for start, end in itertools.pairwise(bounds)
        ]

    def _wanted(self, requests: list[InferenceRequest]) -> list[str]:
        wanted = set().union(*(request.requested_output_names() for request in requests))
        return [name for name in self._outputs if name in wanted]


def _check_rows(name: str, output: Any, rows: int) -> None:
    if output.shape[:1] != (rows,):
        raise PlainError(
            f"output '{name}' has shape {list(output.shape)} for a batch of {rows}; if its first "
            "dimension is no batch, set max_batch_size to 0"
        )
