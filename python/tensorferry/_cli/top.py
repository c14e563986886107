"""`tensorferry top`: who holds an arena's memory."""

import dataclasses
import io
import json
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorferry._native import Arena

REFRESH_INTERVAL = 1.0
MAX_ROWS = 15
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


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def _cell(field: str, value: object) -> str:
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


def top(name: str, as_json: bool) -> int:
    """On a terminal it redraws until Ctrl-C, or until the arena ends. Elsewhere it prints once."""
    # As other tools do under `| head`.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    while not as_json and sys.stdout.isatty():
        print(CLEAR_SCREEN + render(read_usage(name)), flush=True)
        time.sleep(REFRESH_INTERVAL)
    print(json.dumps(read_usage(name), indent=2) if as_json else render(read_usage(name)))
    return 0
