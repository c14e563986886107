"""`tensorferry serve`, and `tensorferry demo --serve`, which serves two small models."""

import contextlib
import json
import resource
import signal
from collections.abc import Callable, Sequence
from pathlib import Path

from tensorferry import _native
from tensorferry._server.options import parse_options, with_environment


def serve(arguments: Sequence[str], on_ready: Callable[[str | None], None] = lambda _: None) -> int:
    options = parse_options(with_environment(arguments))
    # The server takes the signal over, and would also call Python's handler.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Each connection is a descriptor. The hard limit may be above what the kernel grants.
    with contextlib.suppress(ValueError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    _native.serve(json.dumps(options), on_ready)
    return 0


def _suggest(address: str | None) -> None:
    if address is None:
        return
    models = f"http://{address}/v2/models"
    print(
        "Try these in another terminal. Ctrl-C stops the server.\n\n"
        f"""  curl {models}/add/generate -d '{{"a": [1, 2, 3], "b": [10, 20, 30]}}'\n"""
        f"""  curl -N {models}/words/generate_stream -d '{{"text": "one word at a time"}}'\n""",
        flush=True,
    )


def demo(arguments: Sequence[str]) -> int:
    return serve(
        ["--model-repository", str(Path(__file__).with_name("models")), *arguments], _suggest
    )
