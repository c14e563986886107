"""A worker's main thread: it takes the server's orders and runs the model's hooks."""

import contextlib
import gc
import io
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import CoroutineType
from typing import Any

import tensorferry as ferry
from tensorferry._native import Link
from tensorferry._stub import bytecode, setup, signals
from tensorferry._stub.execution import Execution, exit_now, explain, run_coroutine
from tensorferry._stub.importing import import_as, import_file
from tensorferry._stub.watchdog import Watchdog
from triton_python_backend_utils import Logger, ModelConfig, _calls, _host

# After this long with no order, collect the senders that only a reference cycle keeps.
MIN_GC_INTERVAL = 2.0
# They are collected at least this often, however busy the worker is.
MAX_GC_INTERVAL = 60.0


class Worker:
    """Each public method is a hook, and takes and returns what JSON can hold."""

    def __init__(self, link: Link, name: str) -> None:
        self._link, self._name = link, name
        self._model_class: Any = None
        self._model: Any = None
        self._execution: Execution
        self._pid, self._watchdog = os.getpid(), Watchdog()

    def load(self, fields: dict[str, Any]) -> dict[str, bool]:
        given = setup.current = setup.Setup(**fields)
        folder, file = Path(given.version_folder), Path(given.file)
        _host.link, _host.log, _host.version_folder = self._link, self._link.log, str(folder)
        _host.loading = given.model_name
        ferry.default_arena()._set_tenant(given.model_name)
        if given.device is not None:
            # Not made current. That would start the driver, and the model may have no use for it,
            # or want first to fork or to set CUDA_VISIBLE_DEVICES.
            _host.device = ferry.Device("{}:{}".format(*given.device))
            _host.backends.add(_host.device.type)
        # As under Triton: both folders and the current one are importable; the module is `1.model`.
        bytecode.keep_fresh(folder.parent)
        sys.path += [str(folder), str(folder.parent), ""]
        sys.path += [str(file.parent)] * (given.file != given.model_file)
        if given.check_only:
            from tensorferry._stub.inspection import inspect_model

            if (stand_in := inspect_model()) is not None:
                self._model_class = stand_in
                return {"auto_complete_config": False, "is_ready": False}
        if given.file == given.model_file:
            module = import_file(folder, file)
        else:
            # Not under its folder's name, which may be that of its framework.
            module = import_as("model_backend", file)
        if not hasattr(getattr(module, "TritonPythonModel", None), "execute"):
            raise ImportError(f"{file} has no class TritonPythonModel with an execute")
        self._model_class = module.TritonPythonModel
        return {it: hasattr(self._model_class, it) for it in ("auto_complete_config", "is_ready")}

    def complete(self, config: dict[str, Any]) -> dict[str, Any]:
        completed = self._model_class.auto_complete_config(ModelConfig(json.dumps(config)))
        if not isinstance(completed, ModelConfig):
            raise TypeError(f"auto_complete_config must return its ModelConfig, not {completed!r}")
        return completed.as_dict()

    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        _host.model = arguments["model_name"], arguments["model_version"]
        if config["backend"] != "python":
            arguments["backend_config"] = json.dumps(setup.current.backend_config)
        self._model = self._model_class()
        self._call("initialize", arguments)
        _host.loading = None
        _calls.early_threads.update(threading.enumerate())
        _calls.allowed = True
        self._execution = Execution(self._link, self._model, self._name, config)
        if hasattr(self._model, "is_ready"):
            threading.Thread(target=self._answer_probes, name="is_ready", daemon=True).start()

    def loaded(self, _: None) -> dict[str, Any] | None:
        """The warm-up is over too. Returns the chat template of the model's `tokenizer`, if it has
        one of Hugging Face's, with the special tokens."""
        self._watchdog.is_loading = False
        tokenizer = getattr(self._model, "__dict__", {}).get("tokenizer")
        if not isinstance(template := getattr(tokenizer, "chat_template", None), str | dict):
            return None
        tokens = getattr(tokenizer, "special_tokens_map", {})
        return {name: str(it) for name, it in tokens.items()} | {"chat_template": template}

    def finalize(self, _: None) -> None:
        _calls.allowed = False
        self._call("finalize")

    def _call(self, hook: str, *arguments: object) -> object:
        result = getattr(self._model, hook)(*arguments) if hasattr(self._model, hook) else None
        return run_coroutine(result) if isinstance(result, CoroutineType) else result

    def _answer_probes(self) -> None:
        import asyncio

        while True:
            self._link.wait_for_probe()
            try:
                ready = self._model.is_ready()
                if isinstance(ready, CoroutineType):
                    ready = asyncio.run(ready)
                if not isinstance(ready, bool):
                    raise TypeError(f"is_ready must return a bool, not {type(ready).__name__}")
            except Exception as error:
                Logger.log_error(f"is_ready failed: {explain(error)}")
                ready = False
            self._link.answer_probe(ready)

    def _run_hook(self, hook: Callable[[Any], object], argument: str) -> None:
        try:
            result = json.dumps(hook(json.loads(argument)))
        except BaseException as error:
            if os.getpid() != self._pid:
                # A child that the model forked is ending.
                exit_now(error)
            self._link.answer_hook(False, _explain_with_causes(error))
        else:
            self._link.answer_hook(True, result)

    def _run(self) -> None:
        link, timeout, collected_at = self._link, MIN_GC_INTERVAL, time.monotonic()
        while True:
            order = link.receive(timeout)
            if order is None or time.monotonic() - collected_at > MAX_GC_INTERVAL:
                if link.has_open_requests():
                    gc.collect()
                collected_at = time.monotonic()
            if order is None:
                timeout = min(2 * timeout, MAX_GC_INTERVAL)
            elif isinstance(order[0], int):
                self._execution.run(*order)
                timeout = MIN_GC_INTERVAL
            else:
                self._run_hook(getattr(self, order[0]), order[1])
                if order[0] == "finalize":
                    return


def _explain_with_causes(error: BaseException) -> str:
    chain = [error]
    while True:
        cause = error.__cause__ if error.__suppress_context__ else error.__context__
        if cause is None or any(cause is it for it in chain):
            return "\nCaused by ".join(map(explain, chain))
        chain.append(error := cause)


def work(server: int, name: str) -> None:
    link = Link()
    if os.getppid() != server:
        return
    signals.leave_stops_to_the_server()
    signals.dump_stacks_on_crash()
    signals.take_standard_input()
    # As under Triton. Code that began as a script still calls `parse_args`.
    sys.argv[:] = [""]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    pid = os.getpid()
    try:
        Worker(link, name)._run()
    except BaseException as error:
        is_plain_exit = isinstance(error, SystemExit) and isinstance(error.code, int | None)
        if os.getpid() == pid and not is_plain_exit:
            with contextlib.suppress(ferry.Error):
                Logger.log_error(explain(error))
                error = SystemExit(1)
        exit_now(error)
