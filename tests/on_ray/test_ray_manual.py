import manual
from support.docstrings import undocumented

import tensorferry.ray


def test_the_python_of_the_manual_runs(nodes, ingress, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", nodes.address)
    (page,) = manual.pages("python", "ray")
    manual.run_python(page, tmp_path, ["ray"])


def test_help_covers_every_name():
    assert list(undocumented(tensorferry.ray)) == []
