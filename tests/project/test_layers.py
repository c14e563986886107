"""`make check-layers` sees every way to name another layer."""

import subprocess
import sys

import pytest
from support import ROOT

TABLE = (
    "| Layer | Job |\n|---|---|\n| `low/` | Below `high` |\n| `mid/`, `peer` | |\n| `high` | |\n"
)
ROOTS = {
    "rs": ("lib.rs", "".join(f"//! {row}\n" for row in TABLE.splitlines())),
    "py": ("__init__.py", f'"""A package.\n\n{TABLE}"""\nfrom app.high import Top\n'),
}


@pytest.fixture
def check(tmp_path):
    def check(file, source, more=()):
        suffix = file[-2:]
        root, doc = ROOTS[suffix]
        files = {f"{name}.{suffix}": "" for name in ("low/a", "mid/a", "peer", "high")}
        for name, text in (files | {root: doc, file: source} | dict(more)).items():
            (path := tmp_path / "app" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        command = [sys.executable, ROOT / "testing/check_layers.py", tmp_path / "app" / root]
        result = subprocess.run(command, capture_output=True, text=True)
        assert not result.stderr
        return result.returncode, result.stdout

    return check


@pytest.mark.parametrize(
    ("file", "source", "target"),
    [
        ("mid/a.rs", "use crate::high::Top;", "high"),
        ("mid/a.rs", "use crate::peer;", "peer"),
        ("mid/a.rs", "use crate::{low::{a as b, c,}, high::Top,};", "high"),
        ("mid/a.rs", "use {std::fs, crate::high};", "high"),
        ("mid/a.rs", "fn f<'a>(x: &'a u8) { g('\"', crate::high::top::<u8>(\"\")) }", "high"),
        ("mid/a.rs", "use super::super::high::Top;", "high"),
        ("mid/a.rs", "use super::{b, super::high};", "high"),
        ("mid/a.rs", "mod inner { fn f() {} } use super::super::high;", "high"),
        ("mid/mod.rs", "use super::high::Top;", "high"),
        ("mid/a.rs", "use crate::Top;", "lib"),
        ("mid/a.rs", "use crate::*;", "lib"),
        ("mid/a.rs", "use crate as root;", "lib"),
        ("mid/a.py", "import app.high", "high"),
        ("mid/a.py", "from app import low, peer", "peer"),
        ("mid/a.py", "def f():\n    from app.high import Top", "high"),
        ("mid/a.py", "from ..high import Top", "high"),
        ("mid/__init__.py", "from .. import high", "high"),
        ("mid/a.py", "importlib.import_module('app.high')", "high"),
        ("mid/a.py", "from app import Top", "__init__"),
        ("mid/a.py", "import app", "__init__"),
    ],
)
def test_an_import_against_the_layers_fails(check, file, source, target):
    status, output = check(file, source)
    assert status == 1 and f"`mid` may not import from `{target}`" in output


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("mid/a.rs", "use crate::{low::a, mid::b}; use super::high; pub(crate) fn f() {}"),
        ("mid/a.rs", '/// [`crate::high`]\nconst A: &str = r#"" crate::high::a "#;'),
        ("mid/mod.rs", "mod inner { use super::*; } fn f(self) -> u8 { self as u8 }"),
        ("mid/tests.rs", "use crate::high::Top;"),
        ("mid/a.py", "import high\nfrom app.low import a\nfrom . import high"),
    ],
)
def test_an_import_along_the_layers_passes(check, file, source):
    assert check(file, source)[0] == 0


@pytest.mark.parametrize("file", ["stray.rs", "stray/a.rs", "stray.py", "stray/a.py"])
def test_a_file_outside_the_layers_fails(check, file):
    status, output = check(file, "")
    assert status == 1 and "`stray` is in no row" in output


def test_a_name_that_the_root_passes_on_belongs_to_its_own_layer(check):
    exports = "pub use high::{inner::Top, Other};\npub use low::a::Bottom;\n"
    root = {"lib.rs": ROOTS["rs"][1] + exports}
    assert check("mid/a.rs", "use crate::Bottom;", root)[0] == 0
    assert "may not import from `high`" in check("mid/a.rs", "use crate::Top;", root)[1]


def test_a_layer_that_does_not_exist_fails(check):
    status, output = check("lib.rs", ROOTS["rs"][1] + "//! | `gone/` | |\n")
    assert status == 1 and "`gone`, which does not exist" in output


def test_a_missing_table_fails(check):
    status, output = check("lib.rs", ROOTS["rs"][1].replace("Layer", "Folder"))
    assert status == 1 and "has no table" in output
