"""`tensorferry top`: who holds an arena's memory, or how a server's models are doing."""

import dataclasses
import http.client
import io
import json
import re
import signal
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorferry._errors import Error
from tensorferry._native import Arena

REFRESH_INTERVAL = 1.0
MAX_ROWS = 15
TIMEOUT = 10
CLEAR_SCREEN = "\x1b[H\x1b[2J"


def _command(pid: int) -> str:
    try:
        words = Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return ""
    return words.rstrip(b"\0").replace(b"\0", b" ").decode(errors="replace")


def _largest_first(rows: Iterator[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: (-row["bytes"], str(row.get("key")), row.get("pid")))


def read_usage(name: str) -> dict[str, Any]:
    """Joins only for a moment, so that looking does not keep the arena alive."""
    arena = Arena.open(name, create=False)
    totals = dataclasses.asdict(arena.stats())
    members, queues, store = arena._usage()
    return {
        "name": name,
        "limit": arena.limit,
        **totals,
        "members": _largest_first(
            {"pid": pid, "bytes": held, "unshared_bytes": alone, "command": _command(pid)}
            for pid, held, alone in members
        ),
        "queues": _largest_first(
            {"key": key, "depth": depth, "maxsize": maxsize, "bytes": unread}
            for key, depth, maxsize, unread in queues
        ),
        "store": _largest_first(
            {"key": key, "version": version, "bytes": stored} for key, version, stored in store
        ),
    }


def read_models(address: str) -> dict[tuple[str, str], dict[str, Any]]:
    url = re.sub(r"^(http://)?(.*?)(/metrics)?/?$", r"http://\2/top", address, count=1)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            url, None, TIMEOUT
        ) as it:
            return {(row["name"], row["version"]): row for row in json.load(it)["models"]}
    except (OSError, ValueError, KeyError, http.client.HTTPException) as error:
        raise Error(f"{address} is not the metrics port of a running server: {error}") from None


def watch_models(address: str) -> Iterator[dict[str, Any]]:
    """Rates need two readings, so each result takes one interval."""
    before, then = read_models(address), time.monotonic()
    while True:
        time.sleep(REFRESH_INTERVAL)
        models, now = read_models(address), time.monotonic()
        rows = [_model_row(it, before.get(key, it), now - then) for key, it in models.items()]
        yield {"address": address, "models": sorted(rows, key=lambda row: -row["rate"])}
        before, then = models, now


def _model_row(now: dict[str, Any], before: dict[str, Any], seconds: float) -> dict[str, Any]:
    successes, failures, executions, items = (
        max(0, now[it] - before[it])
        for it in ("successes", "failures", "executions", "executed_items")
    )
    return {
        "model": f"{now['name']}/{now['version']}",
        "rate": successes / seconds,
        "error_rate": failures / seconds,
        "batch_size": items / executions if executions else None,
        "workers": len(now["pids"]),
        "bytes": now["memory_bytes"],
        **{it: now[it] for it in ("p50_seconds", "p99_seconds", "queued", "pids")},
    }


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def _cell(field: str, value: object) -> str:
    if isinstance(value, float):
        return f"{value * 1e3:,.2f} ms" if field.endswith("seconds") else f"{value:,.1f}"
    if isinstance(value, int):
        return _size(value) if field.endswith("bytes") else str(value)
    # A key is anybody's text, and must not steer the terminal.
    text = "-" if value is None else str(value)
    text = "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)
    return text if len(text) <= 60 else text[:57] + "..."


def _table(rows: Sequence[dict[str, Any]], headings: dict[str, str]) -> Iterator[str]:
    """The last column is text, and the others are numbers."""
    if not rows:
        return
    yield ""
    cells = ([_cell(field, row[field]) for field in headings] for row in rows[:MAX_ROWS])
    for *numbers, text in (headings.values(), *cells):
        yield "".join(f"{number:>11}" for number in numbers) + f"  {text}"
    if rest := rows[MAX_ROWS:]:
        yield f"  and {len(rest):,} more, with {_size(sum(row['bytes'] for row in rest))}"


def render_models(it: dict[str, Any]) -> str:
    headings = {"rate": "REQUESTS/S", "error_rate": "ERRORS/S", "p50_seconds": "P50"}
    headings |= {"p99_seconds": "P99", "queued": "QUEUE", "batch_size": "BATCH"}
    headings |= {"workers": "WORKERS", "bytes": "MEMORY", "model": "MODEL"}
    title = f"{it['address']}: {len(it['models'])} loaded"
    return "\n".join([title, *_table(it["models"], headings)])


def watch_arena(name: str) -> Iterator[dict[str, Any]]:
    while True:
        yield read_usage(name)
        time.sleep(REFRESH_INTERVAL)


def render(it: dict[str, Any]) -> str:
    live, reserved, limit, copied = (
        _size(it[field]) for field in ("live_bytes", "reserved_bytes", "limit", "copied_bytes")
    )
    members = {"pid": "PID", "bytes": "HOLDS", "unshared_bytes": "ALONE", "command": "COMMAND"}
    queues = {"depth": "DEPTH", "maxsize": "MAXSIZE", "bytes": "UNREAD", "key": "QUEUE"}
    lines = [
        f"{it['name']}: {live} live, {reserved} reserved of {limit}, {copied} copied",
        *_table(it["members"], members),
        *_table(it["queues"], queues),
        *_table(it["store"], {"version": "VERSION", "bytes": "STORED", "key": "KEY"}),
    ]
    return "\n".join(lines)


def _is_server(name: str) -> bool:
    """An arena's name may look like an address too."""
    if not re.fullmatch(r"http://.*|[^/]+:\d+(/metrics)?", name):
        return False
    try:
        Arena.open(name, create=False)
    except Error:
        return True
    return False


def top(name: str, as_json: bool) -> int:
    """On a terminal it redraws until Ctrl-C or an error. Elsewhere it prints once."""
    # As other tools do under `| head`.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    is_server = _is_server(name)
    readings, show = (
        (watch_models(name), render_models) if is_server else (watch_arena(name), render)
    )
    while not as_json and sys.stdout.isatty():
        print(CLEAR_SCREEN + show(next(readings)), flush=True)
    print(json.dumps(next(readings), indent=2) if as_json else show(next(readings)))
    return 0
