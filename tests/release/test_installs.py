"""The package as a user gets it: installed into a clean environment, outside the checkout."""

import json
import os
import re
import subprocess
import sys
import zipfile

import pytest
from support import ROOT
from support.serving import Server

# An sdist and a git URL are each compiled from nothing.
pytestmark = pytest.mark.timeout(3600)

CLEAN = {"PYTHONPATH": "", "VIRTUAL_ENV": ""}


def output_of(*command, cwd):
    environment = os.environ | CLEAN
    done = subprocess.run(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def built(folder, *command):
    maturin = [sys.executable, "-m", "maturin"]
    subprocess.run([*maturin, *command, "--out", folder], cwd=ROOT, check=True)
    (file,) = folder.iterdir()
    return file


def wheel(folder):
    file = built(folder, "build", "--locked", "--release")
    names = zipfile.ZipFile(file).namelist()
    assert "-cp311-abi3-" in file.name
    assert [it for it in names if it.endswith(".so")] == ["tensorferry/_native.abi3.so"]
    assert {"tensorferry/py.typed", "tensorferry/_native.pyi"} <= set(names)
    return file


def sdist(folder):
    return built(folder, "sdist")


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, sdist, git_url])
def test_the_demo_and_the_server_work_after_installing(source, tmp_path):
    programs = tmp_path / "venv/bin"
    output_of(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    output_of(programs / "pip", "install", "--quiet", source(tmp_path / "dist"), cwd=tmp_path)
    installed = json.loads(output_of(programs / "pip", "list", "--format=json", cwd=tmp_path))
    assert {it["name"] for it in installed} - {"pip", "setuptools"} == {"numpy", "tensorferry"}

    demo = output_of(programs / "tensorferry", "demo", cwd=tmp_path)
    assert re.search(r"frames lost +0\n +bytes leaked +0\n", demo)

    (models,) = tmp_path.glob("venv/lib/*/site-packages/tensorferry/_cli/models")
    ports = [f"--{service}-port=0" for service in ("http", "grpc", "metrics")]
    command = [programs / "tensorferry", "serve", f"--model-repository={models}", *ports]
    with Server(command, tmp_path / "log", CLEAN) as server:
        status, answer = server.ask("add/generate", {"a": [1, 2], "b": [10, 20]})
        assert (status, answer["sum"]) == (200, [11, 22])
        assert server.stop() == 0
