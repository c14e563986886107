"""Every public name has its help and its type."""

import doctest
import importlib
import inspect
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT
from support.docstrings import undocumented

import tensorferry as ferry

NATIVE = "tensorferry._native"
MODULES = ["tensorferry", "tensorferry.torch", "triton_python_backend_utils"]


@pytest.mark.parametrize("name", MODULES)
def test_help_covers_every_name(name):
    assert list(undocumented(importlib.import_module(name))) == []


@pytest.mark.parametrize("name", MODULES)
def test_nothing_is_public_by_accident(name):
    module = importlib.import_module(name)
    visible = {it for it in vars(module) if not it.startswith("_")}
    # Models count on Triton's module having these three.
    others = (
        {"json", "np", "struct"}
        if name.startswith("triton")
        else {"multiprocessing", "ray", "torch"}
    )
    assert visible - others <= set(module.__all__)


def test_the_examples_in_the_docstrings_run(monkeypatch):
    monkeypatch.chdir(ROOT)
    modules = [importlib.import_module(name) for name in MODULES]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    public += [type(ferry.Arena().store), type(ferry.backend("cpu"))]
    members = [it for cls in filter(inspect.isclass, public) for _, it in inspect.getmembers(cls)]
    parser, runner = doctest.DocTestParser(), doctest.DocTestRunner(verbose=False)
    for text in {it.__doc__ or "" for it in modules + public + members if inspect.getdoc(it)}:
        if "ferry" in text and ">>>" in text:
            runner.run(parser.get_doctest(text, {"ferry": ferry, "np": np}, text[:60], None, 0))
    assert runner.tries > 50 and runner.failures == 0


def test_the_stubs_match_the_extension(tmp_path):
    # `Generic` gives the stubs the second, the third is a getter of a method, and the last is a
    # slot with no name before Python 3.12.
    allowed = "__all__", ".*__class_getitem__", "Stream.__cuda_stream__", "Tensor.__buffer__"
    (path := tmp_path / "allowed").write_text("".join(f"{NATIVE}.{it}\n" for it in allowed))
    command = [sys.executable, "-m", "mypy.stubtest", NATIVE, "--ignore-unused-allowlist"]
    subprocess.run([*command, "--allowlist", path], cwd=ROOT, check=True)
