import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["torch", "tokenizers"])), reason="needs torch, tokenizers"
    ),
]
EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name):
    result = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout, [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]


def test_the_pretraining_example_learns():
    _, losses = run("pretrain_language_model.py")
    assert losses[-1] < losses[0] / 2


def test_the_fine_tuning_example_learns_its_answers():
    output, losses = run("finetune_language_model.py")
    assert losses[-1] < 0.1
    assert "of the owl? hoot" in output
