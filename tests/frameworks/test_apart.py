"""Runs the tests in apart/, each framework's in a process of its own.

JAX and Paddle start threads, which would make the forks of other tests unsafe.
"""

import importlib.util
from pathlib import Path

import pytest

from tests.frameworks.launch import run


@pytest.mark.heavy
@pytest.mark.parametrize("framework", ["jax", "paddle"])
def test_in_a_process_of_its_own(framework):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"needs {framework}")
    files = sorted(Path(__file__).with_name("apart").glob(f"{framework}_*.py"))
    assert files
    run("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, XLA_FLAGS="--xla_force_host_platform_device_count=4")
