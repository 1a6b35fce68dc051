import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.frameworks.headers import environment_of

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["torch", "tokenizers"])), reason="needs torch, tokenizers"
    ),
]
EXAMPLES = Path(__file__).parent.parent / "examples"
TOKENIZERS_1 = Path(sys.prefix) / "tokenizers-1"


@pytest.fixture(params=["installed", "1.x"])
def env(request):
    """An environment with each release of tokenizers."""
    if request.param == "installed":
        return os.environ
    if not (TOKENIZERS_1 / "tokenizers").is_dir():
        pytest.skip("`make test` installs tokenizers 1.x")
    return os.environ | {"PYTHONPATH": str(TOKENIZERS_1)}


def run(name, env, folder):
    with environment_of(EXAMPLES / name, folder):
        result = subprocess.run([sys.executable, EXAMPLES / name], env=env, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout, [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]


def test_the_pretraining_example_learns(env, tmp_path):
    _, losses = run("pretrain_language_model.py", env, tmp_path)
    assert losses[-1] < losses[0] / 2


def test_the_fine_tuning_example_learns_its_answers(env, tmp_path):
    output, losses = run("finetune_language_model.py", env, tmp_path)
    assert losses[-1] < 0.1
    assert "of the owl? hoot" in output
