"""Before this process exits, its devices finish what it sent and its borrowers what it lent."""

import atexit
import os

from tensorferry._native import drain_fences, end_loans

_registered_in = 0
_drained_in = 0
_lent_in = 0


def _drain() -> None:
    global _drained_in
    _drained_in = os.getpid()
    drain_fences()


def note_fence() -> None:
    """Called after each `put` whose message a device has yet to write."""
    global _registered_in
    if _drained_in == (pid := os.getpid()):
        drain_fences()
    elif _registered_in != pid:
        from multiprocessing.util import Finalize

        _registered_in = pid
        atexit.register(_drain)
        # A forked `multiprocessing` child skips `atexit`, but runs this.
        Finalize(None, _drain, exitpriority=-1000)


def note_loan() -> None:
    """Called after each `lend`."""
    global _lent_in
    if _lent_in != (pid := os.getpid()):
        from multiprocessing.util import Finalize

        _lent_in = pid
        # This runs after `multiprocessing` has ended the daemons, which may be the borrowers.
        Finalize(None, end_loans, exitpriority=-1001)
