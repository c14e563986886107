"""What a worker does with signals and with the terminal."""

import contextlib
import faulthandler
import fcntl
import os
import signal
import termios


def leave_stops_to_the_server() -> None:
    """A service manager signals every process, and the server needs us while it drains."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # Not SIG_IGN, which programs that the model runs would inherit.
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def dump_stacks_on_crash() -> None:
    """The server logs what comes through this pipe. It ends a hung worker with SIGSTKFLT."""
    pipe = int(os.environ.pop("TENSORFERRY_STACKS_FD"))
    os.set_inheritable(pipe, False)
    faulthandler.enable(pipe)
    faulthandler.register(signal.SIGSTKFLT, pipe, chain=True)


def take_standard_input() -> None:
    """Under `--dev` the server passes its own, for the debugger."""
    if (number := os.environ.pop("TENSORFERRY_STDIN_FD", None)) is None:
        return
    os.dup2(int(number), 0)
    os.close(int(number))
    # We are a background job of this terminal, which would stop us for reading, unless we leave.
    with contextlib.suppress(OSError):
        fcntl.ioctl(0, termios.TIOCNOTTY)
