"""The values that the LeRobot recipe gives. The docs' own test only runs it."""

import re
from pathlib import Path

import numpy as np

import feedline as fl
from tests.video.clips import number_in
from tests.video.layouts import CAMERAS, TASKS, write_lerobot


def test_lerobot_windows_stay_in_their_episode_and_show_its_frames(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    (code,) = re.findall(r"^```python\n((?:(?!```).)*def with_windows.*?)^with fl\.Loader", page, re.S | re.M)
    write_lerobot(tmp_path / "lerobot", lengths=(12, 9, 15))
    monkeypatch.chdir(tmp_path)
    exec(code, recipe := {"fl": fl, "np": np})
    samples = recipe["moments"].map(recipe["with_windows"])
    assert len(samples) == 36
    for episode, (first, stop) in enumerate([(0, 12), (12, 21), (21, 36)]):
        for row in range(first, stop):
            sample = samples[row]
            assert sample["task"] == TASKS[episode % 2]
            assert sample["action"][:, 0].tolist() == [min(row + step, stop - 1) for step in range(100)]
            assert sample["action_is_pad"].tolist() == [row + step >= stop for step in range(100)]
            for offset, camera in zip((0, 100), CAMERAS, strict=True):
                assert [number_in(frame) - offset for frame in sample[camera]] == [max(row - 1, first), row]
                assert sample[f"{camera}_is_pad"].tolist() == [row == first, False]
