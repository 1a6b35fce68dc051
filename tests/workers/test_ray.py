"""Runs `ray_cases.py` against a real cluster, where Ray can reach nothing but loopback."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import feedline as fl

# The process namespace ends every Ray process with the run, however that ends.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.mark.heavy
@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs ray")
def test_on_a_cluster_of_two_nodes():
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("cannot make a network namespace")
    cases = Path(__file__).with_name("ray_cases.py")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Ray's socket paths must be short
        # The shell is process 1, and so reaps the orphans of killed nodes.
        command = [*ISOLATED, "sh", "-c", '"$@"; exit $?', "-", sys.executable, "-m", "pytest", "-x", "-q", cases]
        environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        result = subprocess.run(
            [*command, "-p", "no:cacheprovider", "--basetemp", Path(folder, "tests")],
            env=environment | {"RAY_TMPDIR": folder},
            cwd=cases.parents[2],
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stdout + result.stderr


def test_without_ray_the_error_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(fl.ConfigError, match="pip install ray"):
        list(fl.Loader(range(4), 2, workers=1, backend="ray"))
