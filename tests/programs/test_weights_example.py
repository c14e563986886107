"""examples/weights, run as a user runs it."""

import contextlib
import os
import subprocess
import sys
import uuid

from support import ROOT, TIMEOUT

import tensorferry as ferry

WEIGHTS = 81_912_576 * 4


def test_two_generators_say_what_the_trainer_taught_from_one_copy():
    arena = ferry.Arena.open(name := str(uuid.uuid4()))
    with contextlib.ExitStack() as stack:

        def run(program):
            command = [sys.executable, ROOT / "examples/weights" / program, "--arena", name]
            env = os.environ | {"OMP_NUM_THREADS": "1"}
            process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        programs = [run("generator.py"), run("trainer.py"), run("generator.py")]
        first, trainer, second = (it.communicate(timeout=5 * TIMEOUT)[0] for it in programs)
    assert [it.returncode for it in programs] == [0, 0, 0]
    assert trainer.count("published version") == 5
    lesson = "version 5: 'The ferry left at dawn with forty tensors aboard.'"
    assert first.splitlines()[-1] == second.splitlines()[-1] == lesson
    # The embedding and the head are tied, and are stored once.
    assert (arena.stats().live_bytes, arena.stats().copied_bytes) == (WEIGHTS, 5 * WEIGHTS)
