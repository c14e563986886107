"""`tensorferry check-plugin`: the conformance suite, in a process that may crash or hang."""

import collections
import functools
import multiprocessing
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from tensorferry._cli.check_handoff import CHECKS
from tensorferry._devices.registry import resolve
from tensorferry._errors import Error

_TIMEOUT = 60


def _checks(target: str) -> Iterator[tuple[str, Callable[[], None], set[str]]]:
    """Each check's title, the check itself, and the abilities that the backend lacks for it."""
    kind = resolve(target)
    has = set(kind.abilities)
    for device in kind.devices():
        for name, abilities in kind.checks():
            run = functools.partial(device._check, name)
            yield f"{device}: {name.replace('_', ' ')}", run, set(abilities) - has
    for check, needs in CHECKS:
        run = functools.partial(check, target, device)
        yield f"{device}: {check.__name__.replace('_', ' ')}", run, needs - has


def _run_from(target: str, first: int, report: Connection) -> None:
    """Reports each check as it begins and as it ends."""
    try:
        checks = list(_checks(target))
    except Error as error:
        report.send(("unusable", str(error)))
        return
    for title, run, lacking in checks[first:]:
        report.send(("began", title))
        needs = f"it needs {' and '.join(sorted(lacking))}"
        try:
            report.send(("skipped", needs) if lacking else ("passed", run()))
        except Exception as error:
            report.send(("FAILED", str(error) or repr(error)))
    report.send(("finished", None))


def _outcomes(target: str) -> Iterator[tuple[str, str, str | None]]:
    """Each check's title, verdict and reason. A crash fails one check, and the rest still run."""
    context, done = multiprocessing.get_context("spawn"), 0
    while True:
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_run_from, args=(target, done, theirs))
        process.start()
        theirs.close()
        title, reason = None, f"it hung for {_TIMEOUT} s"
        try:
            while ours.poll(_TIMEOUT):
                verdict, text = ours.recv()
                if verdict == "finished":
                    return
                if verdict == "unusable":
                    raise Error(text)
                if verdict == "began":
                    title = text
                else:
                    yield str(title), verdict, text
                    title, done = None, done + 1
        except EOFError:
            process.join(_TIMEOUT)
            reason = f"its process ended with status {process.exitcode}"
        finally:
            process.kill()
            process.join()
        if title is None:
            raise Error(f"cannot load {target}: {reason}")
        yield title, "FAILED", reason
        done += 1


def check_plugin(target: str) -> int:
    counts: collections.Counter[str] = collections.Counter()
    for title, verdict, reason in _outcomes(target):
        counts[verdict] += 1
        print(f"{verdict:8}{title}" + (f": {reason}" if reason else ""), flush=True)
    print(f"{counts['passed']} passed, {counts['FAILED']} failed, {counts['skipped']} skipped")
    return 1 if counts["FAILED"] else 0
