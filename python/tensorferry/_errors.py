"""The exceptions. Each private one is also the built-in exception that callers would expect."""

import queue


class Error(Exception):
    """The base class of tensorferry's exceptions.

    Most are also the built-in exception that you would expect, such as `ValueError` or
    `TimeoutError`.
    """

    __module__ = "tensorferry"


class ArenaFullError(Error, MemoryError):
    """An arena has no room for more bytes or more members.

    The message says how many bytes were needed, and which processes hold the most. Drop tensors
    that you no longer need, or use an `Arena` with a higher `limit`.
    """

    __module__ = "tensorferry"


class CopyRequiredError(Error):
    """You passed `copy=False`, and a tensor cannot be sent without a copy.

    Create the tensor with `empty` or `share`, or allow the copy.
    """

    __module__ = "tensorferry"


class DeviceError(Error):
    """A device is unknown or unavailable, or it or its driver failed.

    The command `tensorferry devices` lists the devices, and says why a backend has none.
    """

    __module__ = "tensorferry"


class PeerDiedError(Error):
    """Another process died before it finished something that this one needs, such as a task."""

    __module__ = "tensorferry"


class BacklogError(ArenaFullError, queue.Full):
    """A `put` timed out while it waited for unread messages to make room."""


class DeniedError(Error, PermissionError):
    """An arena is another user's."""


class InvalidError(Error, ValueError):
    """An argument makes no sense, or a queue is closed."""


class MissingArenaError(Error, FileNotFoundError):
    """No arena has the name."""


class MissingKeyError(Error, KeyError):
    """Nothing is stored under the key."""

    def __str__(self) -> str:
        # `KeyError` would put the whole sentence in quotes.
        return Exception.__str__(self)


class OutOfMemoryError(Error, MemoryError):
    """The host or a device has no memory left."""


class SystemCallError(Error, OSError):
    """A system call failed."""


class TimedOutError(Error, TimeoutError):
    """The time ran out."""


def log_failure(culprit: str, error: BaseException) -> None:
    """For an exception that has no caller to go to."""
    import logging

    logging.getLogger("tensorferry").error("%s raised an exception", culprit, exc_info=error)
