"""Comparing what our server answers with what the real tritonserver does, on one repository.

`make test-parity` runs Triton and writes its answers to `recorded/`. Any other run reads them
from there. After changing a request, record again: never edit those files.
"""

import contextlib
import gzip
import hashlib
import json
import os
import re
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

import grpc
from support import ROOT, TIMEOUT, eventually
from support.serving import JSON_LENGTH, Endpoint, Server, serve_command

sys.path.append(str(ROOT / "testing"))

import real_triton

IS_RECORDING = os.environ.get("TENSORFERRY_TEST_TRITON") == "real"


class Record:
    """Triton's answers to each test of one file, in the order in which the test asks."""

    def __init__(self, name):
        self.file = Path(__file__).with_name("recorded") / f"{name}.json"
        self.tests = json.loads(self.file.read_text()) if self.file.exists() else {}

    @contextlib.contextmanager
    def of(self, test):
        if IS_RECORDING:
            self.answers = self.tests[test] = []
        else:
            self.answers = list(self.tests.get(test, []))
        yield
        assert IS_RECORDING or not self.answers, "the test did not ask for all that is recorded"

    def next(self):
        assert self.answers, "Triton's answer is not recorded: run `make test-parity`"
        return self.answers.pop(0)

    def save(self):
        """With one answer to a line."""

        def entry(test, answers):
            lines = ",\n".join(f"  {json.dumps(answer, sort_keys=True)}" for answer in answers)
            return f"{json.dumps(test)}: [\n{lines}]"

        self.file.write_text("{\n" + ",\n".join(entry(*it) for it in self.tests.items()) + "\n}\n")


def as_recorded(answer):
    """The answer as JSON holds it, less the random names of shared files."""

    def describe(value):
        if isinstance(value, grpc.StatusCode):
            return value.name
        return value.hex() if len(value) <= 64 else f"sha256:{hashlib.sha256(value).hexdigest()}"

    text = json.dumps(answer, default=describe)
    return json.loads(re.sub("tensorferry-test-[0-9a-f]{32}", "tensorferry-test", text))


class Triton(Endpoint):
    def __init__(self, process, ports, log):
        super().__init__(*(f"127.0.0.1:{port}" for port in ports))
        self.process, self._log = process, log

    @property
    def log(self):
        return self._log.read_text()


@dataclass
class Both:
    ours: Server
    triton: Triton | None
    record: Record
    folder: Path

    @property
    def running(self):
        return [self.ours, self.triton] if self.triton else [self.ours]


@contextlib.contextmanager
def triton_serving(models, *flags):
    ports, prefix = real_triton.free_ports(3), f"tensorferry-parity-{uuid.uuid4().hex}"
    named = f"--backend-config=python,shm-region-prefix-name={prefix}"
    with (log := models.parent / "theirs").open("w") as output:
        process = real_triton.start(models, ports, named, *flags, stdout=output, stderr=output)
    # It has races that crash it on a busy machine, unless its threads take turns on one core.
    os.sched_setaffinity(process.pid, [min(os.sched_getaffinity(0))])
    os.sched_setscheduler(process.pid, os.SCHED_BATCH, os.sched_param(0))
    triton = Triton(process, ports, log)

    def is_up():
        assert process.poll() is None
        with contextlib.suppress(ConnectionError):
            return triton.ask("/v2/health/live")

    try:
        eventually(is_up)
        yield triton
        assert process.poll() is None, "Triton crashed"
    finally:
        process.terminate()
        process.wait(TIMEOUT)
        # It leaves these behind if its exit timeout runs out.
        for region in Path("/dev/shm").glob(f"{prefix}*"):
            region.unlink(missing_ok=True)


@contextlib.contextmanager
def both_serving(name, models, *flags, ours_too=()):
    """With flags for both and for ours alone. Their logs are beside `models`."""
    record = Record(name)
    with (
        triton_serving(models, *flags) if IS_RECORDING else contextlib.nullcontext() as triton,
        Server(serve_command(models, *flags, *ours_too), models.parent / "ours") as ours,
    ):
        yield Both(ours, triton, record, models.parent)
    if IS_RECORDING:
        record.save()


def answers(both, observe, settles=False):
    """What `observe` makes of our server and of Triton. If it `settles`, they get time to agree."""
    recorded = None if both.triton else both.record.next()

    def ask():
        ours = as_recorded(observe(both.ours))
        return [ours, as_recorded(observe(both.triton)) if both.triton else recorded]

    if settles:
        with contextlib.suppress(AssertionError):
            eventually(lambda: (found := ask())[0] == found[1])
    ours, theirs = ask()
    if both.triton:
        both.record.answers.append(theirs)
    return [ours, theirs]


def same(both, observe, settles=False):
    ours, theirs = answers(both, observe, settles)
    assert ours == theirs, (ours, theirs)
    return ours


def outcome(server, path, body=None, headers=None):
    response = server.fetch(path if path[0] == "/" else f"/v2/models/{path}", body, headers)
    data = response.data
    if response.getheader("Content-Encoding") == "gzip":
        data = gzip.decompress(data)
    split = int(response.getheader(JSON_LENGTH, len(data)))
    documents = [it.removeprefix(b"data: ") for it in data[:split].split(b"\n\n") if it]
    return response.status, [json.loads(it, parse_constant=str) for it in documents], data[split:]


def without_errors(documents, phrase):
    errors = [it["error"] for it in documents if "error" in it]
    assert bool(errors) == (phrase is not None) and all(phrase in it for it in errors), documents
    return [{"error": phrase} if "error" in it else it for it in documents]


def agree(both, path, body=None, headers=None, phrase=None):
    def observe(server):
        status, documents, binary = outcome(server, path, body, headers)
        return status, without_errors(documents, phrase), binary

    same(both, observe)


def shared_fields(ours, theirs):
    """Our config, less the fields that are newer than 2.51."""
    if isinstance(ours, dict) and ours.keys() >= theirs.keys():
        return {key: shared_fields(ours[key], value) for key, value in theirs.items()}
    if isinstance(ours, list) and len(ours) == len(theirs):
        return list(map(shared_fields, ours, theirs))
    return ours


def page(server, prefix):
    lines = server.fetch("/metrics", address=server.metrics).data.decode().splitlines()
    return sorted(it for it in lines if it.removeprefix("# TYPE ").startswith(prefix))
