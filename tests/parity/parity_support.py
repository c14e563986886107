"""Our server and the real tritonserver on one repository, and comparing what they answer."""

import contextlib
import gzip
import json
import sys
import uuid
from pathlib import Path

from support import ROOT, TIMEOUT, eventually
from support.serving import JSON_LENGTH, Endpoint, Server, serve_command

sys.path.append(str(ROOT / "testing"))

import real_triton


@contextlib.contextmanager
def both_serving(models, *flags, ours_too=()):
    """Ours and theirs, with flags for both and for ours alone. Their logs are beside `models`."""
    ports, prefix = real_triton.free_ports(3), f"tensorferry-parity-{uuid.uuid4().hex}"
    named = f"--backend-config=python,shm-region-prefix-name={prefix}"
    with (models.parent / "theirs").open("w") as log:
        triton = real_triton.start(models, ports, named, *flags, stdout=log, stderr=log)
    theirs = Endpoint(*(f"127.0.0.1:{port}" for port in ports))

    def is_up():
        assert triton.poll() is None
        with contextlib.suppress(ConnectionError):
            return theirs.ask("/v2/health/live")

    try:
        eventually(is_up)
        with Server(serve_command(models, *flags, *ours_too), models.parent / "ours") as ours:
            yield ours, theirs
            assert triton.poll() is None, "Triton crashed"
    finally:
        triton.terminate()
        triton.wait(TIMEOUT)
        # It leaves these behind if its exit timeout runs out.
        for region in Path("/dev/shm").glob(f"{prefix}*"):
            region.unlink(missing_ok=True)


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
    return ["error" if "error" in it else it for it in documents]


def agree(both, path, body=None, headers=None, phrase=None):
    ours, theirs = (outcome(server, path, body, headers) for server in both)
    ours, theirs = ((it[0], without_errors(it[1], phrase), it[2]) for it in (ours, theirs))
    assert ours == theirs, (ours, theirs)


def shared_fields(ours, theirs):
    """Our config, less the fields that are newer than 2.51."""
    if isinstance(ours, dict) and ours.keys() >= theirs.keys():
        return {key: shared_fields(ours[key], value) for key, value in theirs.items()}
    if isinstance(ours, list) and len(ours) == len(theirs):
        return list(map(shared_fields, ours, theirs))
    return ours
