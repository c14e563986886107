"""`tensorferry doctor`: what a bug report needs, and what to do about each thing that fails.

Each check runs in a process of its own, so one that crashes or hangs costs no other its result.
"""

import concurrent.futures
import contextlib
import json
import os
import signal
import subprocess
import sys

from tensorferry._cli.doctor_checks import CHECK_PROCESSES, CHECKS, Finding

_TIMEOUT = 30


def _run(name: str) -> list[Finding]:
    command = [sys.executable, "-m", "tensorferry._cli.doctor_checks", name]
    try:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0
        )
    except OSError as error:
        return [Finding(name, "failed", f"the check could not start: {error}", CHECK_PROCESSES)]
    with process:
        try:
            output, errors = process.communicate(timeout=_TIMEOUT)
            last_words = errors.strip().rpartition("\n")[2]
            code = process.returncode
            ending = signal.strsignal(-code) if code < 0 else last_words or f"exit code {code}"
            failure = f"the check crashed: {ending}" if code else None
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            output, failure = process.communicate()[0], f"the check hung for {_TIMEOUT} s"
    # A driver may print too.
    lines = [line for line in output.splitlines() if line.startswith('["')]
    findings = [Finding(*json.loads(line)) for line in lines]
    if failure:
        findings.append(Finding(name, "failed", failure, CHECKS[name].advice))
    return findings


def examine(as_json: bool) -> int:
    with concurrent.futures.ThreadPoolExecutor(len(CHECKS)) as threads:
        findings = [finding for found in threads.map(_run, CHECKS) for finding in found]
    failures = sum(finding.status == "failed" for finding in findings)
    if as_json:
        print(json.dumps({"checks": [finding._asdict() for finding in findings]}, indent=2))
        return int(failures > 0)
    width = max(len(finding.name) for finding in findings)
    for name, status, detail, advice in findings:
        print(f"{status.upper() if advice else status:<7} {name:<{width}}  {detail}")
        if advice:
            print(f"{'':<{width + 10}}{advice}")
    print(f"\n{failures} of {len(findings)} checks failed." if failures else "\nAll is well.")
    return int(failures > 0)
