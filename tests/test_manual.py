import ast
import re
import uuid

import manual
import pytest
from support import ROOT, eventually, keepers

# What a block may need, and the tests that have it.
NEEDS = {
    "gpu": "nothing: they start the GPU bundle",
    "ray": "tests/on_ray",
    "terminals": "tests/programs/test_weights_example.py",
}

PACKAGES = ["tensorferry", "tensorferry.ray", "tensorferry.torch", "triton_python_backend_utils"]


def named(page):
    return str(page.relative_to(ROOT))


@pytest.fixture
def no_keeper_is_left(monkeypatch):
    """An example's named arena must not linger, or the next run would find its data."""
    monkeypatch.setenv("MANUAL_RUN", mark := str(uuid.uuid4()))
    yield
    eventually(lambda: not keepers(mark))


@pytest.mark.parametrize("page", manual.pages("python"), ids=named)
def test_the_python_of_a_page_runs(page, tmp_path, no_keeper_is_left):
    manual.run_python(page, tmp_path)


@pytest.mark.parametrize("page", manual.pages("sh"), ids=named)
def test_the_commands_of_a_page_run(page, tmp_path, no_keeper_is_left):
    manual.run_shell(page, tmp_path)


@pytest.mark.parametrize("page", manual.PAGES, ids=named)
def test_some_test_has_what_each_block_needs(page):
    blocks = list(manual.blocks(page))
    assert {it.needs for it in blocks} <= {None, *NEEDS}
    if any(it.file or it.is_output for it in blocks):
        assert page in manual.pages("sh")


@pytest.mark.parametrize("package", PACKAGES)
def test_the_api_reference_lists_every_public_name(package):
    # Read and not imported, since one of them needs Ray.
    source = ROOT.joinpath("python", *package.split("."), "__init__.py").read_text()
    names = ast.literal_eval(re.search(r"^__all__ = (\[.*?\])", source, re.M | re.S)[1])
    listed = "".join(it.read_text() for it in ROOT.glob("docs/api/*.md"))
    assert {it for it in names if f"::: {package}.{it}\n" not in listed} <= {"__version__"}


@pytest.mark.parametrize("page", manual.PAGES, ids=named)
def test_links_lead_somewhere(page):
    prose = manual.FENCE.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings]
