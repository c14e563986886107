"""A Ray Serve application whose replicas each run a `ferry.Server`."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from ray import serve
from starlette.requests import Request

import tensorferry as ferry
from tensorferry._server.options import options_from_keywords
from tensorferry.ray._ingress import Ingress
from tensorferry.ray._parcel import Parcel

_Path = str | os.PathLike[str]
_Inputs = Mapping[str, Any] | Parcel[Mapping[str, Any]]

# Serve's own default of five would starve a dynamic batcher, and let five streams fill a replica.
_ONGOING_REQUESTS = 256


class Replica:
    def __init__(self, model_repository: _Path | list[_Path], settings: dict[str, Any]) -> None:
        self._server = ferry.Server(model_repository, **settings)
        self._ingress = Ingress(str(self._server.http_address))

    async def __call__(self, request: object = None, *_: object, **__: object) -> Any:
        if not isinstance(request, Request):
            raise TypeError("a handle is called as handle.infer.remote(model, inputs)")
        return await self._ingress.forward(request)

    async def infer(self, model: str, inputs: _Inputs, **options: Any) -> Any:
        """As `Server.infer`. Inputs that come in a parcel are answered with one."""
        outputs = await self._server.infer(model, await _opened(inputs), **options)
        return await _answer(outputs, inputs)

    async def stream(self, model: str, inputs: _Inputs, **options: Any) -> AsyncIterator[Any]:
        """As `Server.stream`, for a handle with `options(stream=True)`."""
        with self._server.stream(model, await _opened(inputs), **options) as responses:
            async for outputs in responses:
                yield await _answer(outputs, inputs)

    def check_health(self) -> None:
        if not self._server.is_ready():
            raise ferry.Error("a model of this replica has no living worker")

    async def __del__(self) -> None:
        """Serve awaits this when it stops the replica, even one whose models did not load."""
        if hasattr(self, "_ingress"):
            await self._ingress.close()
            await asyncio.to_thread(self._server.close)


async def _opened(inputs: _Inputs) -> Mapping[str, Any]:
    return await asyncio.to_thread(inputs.open) if isinstance(inputs, Parcel) else inputs


async def _answer(outputs: Any, inputs: _Inputs) -> Any:
    if isinstance(inputs, Parcel):
        return await asyncio.to_thread(Parcel, outputs)
    # The caller may have no device, or other ones.
    for name, tensor in outputs.items():
        if isinstance(tensor, ferry.Tensor) and tensor.device.type != "cpu":
            outputs[name] = tensor.to("cpu")
    return outputs


def deployment(
    model_repository: _Path | Iterable[_Path],
    *,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Returns an application for `ray.serve.run` that serves a Triton model repository.

    `options` are those of `ray.serve.deployment`, such as `num_replicas` and `ray_actor_options`.
    `settings` are those of `ferry.Server`, and an unknown one raises `ValueError`. Every node needs
    the repository at the same path. A relative path may be in the job's `working_dir`.

    Serve's ingress has the KServe HTTP routes. A handle has the methods `infer` and `stream`, which
    take the same arguments as those of `ferry.Server`.
    """
    is_one = isinstance(model_repository, str | os.PathLike)
    repository: Any = model_repository if is_one else list(model_repository)  # type: ignore[arg-type]
    settings = {"http_port": 0, **(settings or {})}
    # A mistake shows here, and not in a replica that starts over and over.
    options_from_keywords(model_repository=repository, **settings)

    actor = dict(options.pop("ray_actor_options", None) or {})
    environment = dict(actor.get("runtime_env") or {})
    # Otherwise Ray shows every device to a replica that it gave none.
    hidden = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}
    environment["env_vars"] = hidden | environment.get("env_vars", {})
    options = {"name": "tensorferry", "max_ongoing_requests": _ONGOING_REQUESTS, **options}
    options["ray_actor_options"] = actor | {"runtime_env": environment}
    return serve.deployment(Replica, **options).bind(repository, settings)
