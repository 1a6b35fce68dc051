import importlib.util

import numpy as np
import pytest

from tests.frameworks.headers import environment_of
from tests.frameworks.launch import EXAMPLES, torchrun
from tests.video.clips import write_video


@pytest.mark.heavy
@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="torch is not installed")
def test_the_example_learns_and_counts_each_sound_video_once(tmp_path):
    lines = []
    for number in range(24):
        colour = np.full((32, 48, 3), (220, 30, 30) if number % 2 else (30, 30, 220), np.uint8)
        write_video(tmp_path / f"{number}.mp4", 10, draw=lambda _, colour=colour: colour)
        lines.append(f"{number}.mp4 {number % 2}\n")
    for broken in ("3.mp4", "20.mp4"):
        (tmp_path / broken).write_bytes(b"")
    (tmp_path / "train.csv").write_text("".join(lines[:17]))
    (tmp_path / "val.csv").write_text("".join(lines[17:]))
    with environment_of(script := EXAMPLES / "kinetics.py", tmp_path / "venv"):
        output = torchrun(2, script, tmp_path, tmp_path / "train.csv", tmp_path / "val.csv", "--size=16")
    assert "epoch 1: 6 of 6 correct" in output
