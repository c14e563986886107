"""The training and video examples, run as a user runs them."""

import os
import re
import subprocess
import sys

import av
import numpy as np
from support import ROOT


def example(name, *args):
    command = [sys.executable, ROOT / "examples" / name, *args]
    # torch's threads spin for each other, which on a busy machine takes many times as long.
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=env)


def test_the_classifier_learns_its_shapes():
    done = example("train_classifier.py", "--epochs=2")
    assert done.returncode == 0, done.stderr
    right, total = map(int, re.search(r"(\d+) of (\d+) held-out", done.stdout).groups())
    assert right > 0.8 * total


def test_the_pipeline_boxes_what_moves_in_every_frame(tmp_path):
    done = example("video_pipeline.py", "--output", target := tmp_path / "marked.mp4")
    assert "the queues copied 0 bytes" in done.stdout, done.stderr
    with av.open(target) as video:
        frames = [picture.to_ndarray(format="rgb24") for picture in video.decode(video=0)]
    assert len(frames) == 60
    for number, frame in enumerate(frames[1:], 1):
        _, columns = np.nonzero((frame[..., 0] > 180) & (frame[..., 1] < 80))
        assert abs(columns.min() - 9 * (number - 1)) < 8 > abs(columns.max() - 9 * number - 60)

    failed = example("video_pipeline.py", target, "--output", tmp_path / "missing/again.mp4")
    assert failed.returncode == 1 and "the encode stage ended" in failed.stderr
