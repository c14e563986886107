"""The crates as a registry would hand them to another project."""

import re
import subprocess
import tarfile

import pytest
from support import ROOT

MANIFEST = """
[package]
name = "outside"
edition = "2024"

[dependencies]
tensorferry = "*"

[workspace]

[patch.crates-io]
"""


@pytest.mark.timeout(1200)
def test_an_outside_crate_runs_the_manuals_rust_on_the_packaged_crates(tmp_path):
    package = ["cargo", "package", "--quiet", "--locked", "--allow-dirty", "--no-verify"]
    names = [f"tensorferry{it}" for it in ("", "-abi", "-core", "-cuda", "-ipc")]
    chosen = [f"--package={name}" for name in names]
    subprocess.run([*package, *chosen, f"--target-dir={tmp_path}"], cwd=ROOT, check=True)
    outside, patches = tmp_path / "outside", ""
    for name in names:
        (file,) = tmp_path.glob(f"package/{name}-[0-9]*.crate")
        with tarfile.open(file) as crate:
            crate.extractall(tmp_path, filter="data")
        assert (tmp_path / file.stem / "LICENSE-MIT").read_text().startswith("MIT")
        patches += f'{name} = {{ path = "../{file.stem}" }}\n'
    (outside / "src").mkdir(parents=True)
    (outside / "Cargo.toml").write_text(MANIFEST + patches)
    pages = "".join(it.read_text() for it in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
    blocks = re.findall(r"^```rust\n(.*?)^```", pages, re.MULTILINE | re.DOTALL)
    assert blocks
    for block in blocks:
        (outside / "src/main.rs").write_text(block)
        subprocess.run(["cargo", "run", "--quiet"], cwd=outside, check=True)
