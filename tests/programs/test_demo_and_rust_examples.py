"""The demo and the examples, run as a user runs them."""

import re
import subprocess
import sys
import uuid

import numpy as np
from support import ROOT, TIMEOUT

import tensorferry as ferry


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT).stdout


def test_the_demo_measures_three_routes_and_loses_nothing():
    output = output_of(sys.executable, "-m", "tensorferry", "demo")
    assert output.count("frames/s") == 3
    assert re.search(r"frames lost +0\n +bytes leaked +0\n", output)


def test_a_rust_producer_feeds_a_python_consumer():
    example = ["cargo", "run", "--quiet", "--package", "tensorferry", "--example", "producer"]
    output = output_of(*example, sys.executable, "examples/rust_to_python/consumer.py")
    assert output == "Python checked 100 frames; 0 bytes were copied\n"


def test_a_rust_follower_meets_python_by_name():
    example = ["cargo", "run", "--quiet", "--package", "tensorferry", "--example", "follower"]
    arena = ferry.Arena.open(name := str(uuid.uuid4()))
    with subprocess.Popen([*example, name], cwd=ROOT) as follower:
        try:
            for count in (3, 5):
                arena.store.put("weights", np.ones(count, "float32"))
                assert arena.queue("sums").get(timeout=2 * TIMEOUT) == count
        finally:
            arena.store.put("weights", None)
    assert follower.returncode == 0
