"""The actor-learner example, run as a user runs it."""

import re
import subprocess
import sys

from support import ROOT


def test_it_learns_although_an_actor_is_killed():
    command = [sys.executable, ROOT / "examples/actor_learner.py", "--goal=150"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = done.stdout.split("was killed")
    first, last = re.findall(r"up for (\d+)", before)[0], re.findall(r"up for (\d+)", after)[-1]
    assert int(first) < 75 and int(last) >= 150
