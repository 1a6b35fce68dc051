"""Runs the replacements under their own projects' code, each project in a process of its own."""

import collections
import importlib.util
import os
import sys
from pathlib import Path

import pytest

from tests.compat.test_timm import write
from tests.frameworks.launch import reports, run, torchrun

pytestmark = pytest.mark.heavy
APART = Path(__file__).with_name("apart")
INSTALLED = Path(sys.prefix) / "compat"


def path_with(project):
    if not (INSTALLED / project).is_dir():
        pytest.skip(f"`make test-heavy` installs {project}")
    return os.pathsep.join(map(str, [INSTALLED, APART.parents[2]]))


def run_calls(project, **variables):
    run("-m", "pytest", "-q", "-p", "no:cacheprovider", APART / f"{project}_calls.py", **variables)


@pytest.mark.parametrize("project", ["timm", "decord"])
def test_under_the_projects_own_code(project):
    run_calls(project, PYTHONPATH=path_with(project))


@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="needs paddle")
def test_under_paddles_own_code():
    run_calls("paddle", FLAGS_enable_pir_api="0")  # its Engine and its tuner build programs of the older kind


def test_two_ranks_train_with_the_repeats_that_timms_script_passes(tmp_path):
    folder = write(tmp_path / "photos", [37, 2, 9])
    torchrun(2, APART / "timm_job.py", folder, tmp_path, PYTHONPATH=path_with("timm"))
    first, second = reports(tmp_path, 2)
    for repeats, steps, times in [("0.0", 4, {1: 48}), ("2.0", 8, {2: 48}), ("1.5", 6, {1: 24, 2: 24})]:
        ours = first[repeats], second[repeats]
        assert {len(run["batches"]) for run in ours} == {run["timms_length"] for run in ours} == {steps}
        seen = collections.Counter(row for run in ours for batch in run["batches"] for row in batch)
        assert collections.Counter(seen.values()) == times
        assert ours[0]["weights"] == ours[1]["weights"] != ours[0]["initial"]
