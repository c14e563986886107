"""What a model asks of the process that it runs in. A worker replaces these at its start."""

import json
import logging
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from tensorferry import Device
from tensorferry._native import Link

from ._errors import TritonModelException, instance, text


class LogLevel(IntEnum):
    INFO = 0
    WARNING = 1
    ERROR = 2
    VERBOSE = 3


# Inside `Logger`, the name is that of its attribute.
_Level = LogLevel


def _log_alone(level: LogLevel, message: str) -> None:
    ours = (logging.INFO, logging.WARNING, logging.ERROR, logging.DEBUG)[level]
    logging.getLogger("triton_python_backend_utils").log(ours, "%s", message)


log: Callable[[LogLevel, str], None] = _log_alone
version_folder: str | None = None
# The name and the version of the model.
model = ("", "")
device: Device | None = None
# Those that the server is known to have too: the instance's, and any that it sent a tensor on.
backends: set[str] = set()
link: Link | None = None
# The model's name, until its `initialize` has returned.
loading: str | None = None


def server(what: str) -> Link:
    if link is None:
        raise TritonModelException(f"{what} needs a server; in a test, patch it")
    return link


def ask(what: str, question: object) -> Any:
    """The server's answer, for any thread. Both are what JSON can hold."""
    code, answer = server(what).ask(json.dumps(question))
    if code is not None:
        raise TritonModelException(answer)
    return json.loads(answer)


class Logger:
    """Writes to the server's log or, with no server, to the `logging` module.

    The levels for `log` are this class's constants: `INFO`, `WARNING`, `ERROR` and `VERBOSE`.
    """

    INFO = LogLevel.INFO
    WARNING = LogLevel.WARNING
    ERROR = LogLevel.ERROR
    VERBOSE = LogLevel.VERBOSE
    LogLevel = LogLevel

    @staticmethod
    def log(message: str, level: _Level = INFO) -> None:
        """Writes one entry, if its level is on."""
        log(instance(level, LogLevel, "level"), text(message, "a log message"))

    @staticmethod
    def log_info(message: str) -> None:
        """Logs at `INFO`."""
        Logger.log(message, LogLevel.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        """Logs at `WARNING`."""
        Logger.log(message, LogLevel.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        """Logs at `ERROR`."""
        Logger.log(message, LogLevel.ERROR)

    @staticmethod
    def log_verbose(message: str) -> None:
        """Logs at `VERBOSE`, which needs `--log-verbose`."""
        Logger.log(message, LogLevel.VERBOSE)


def get_model_dir() -> str:
    """The folder of the model version that this process serves."""
    if version_folder is None:
        raise TritonModelException("get_model_dir() needs a server; in a test, patch it")
    return version_folder
