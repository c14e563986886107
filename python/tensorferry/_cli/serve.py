"""`tensorferry serve`."""

import contextlib
import json
import resource
import signal
from collections.abc import Callable, Sequence

from tensorferry import _native
from tensorferry._server.options import parse_options


def serve(arguments: Sequence[str], on_ready: Callable[[str | None], None] = lambda _: None) -> int:
    options = parse_options(arguments)
    # The server takes the signal over, and would also call Python's handler.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Each connection is a descriptor. The hard limit may be above what the kernel grants.
    with contextlib.suppress(ValueError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    _native.serve(json.dumps(options), on_ready)
    return 0
