import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
INSTALLED = Path(sys.prefix) / "tokenizers-1"


@pytest.mark.skipif(not (INSTALLED / "tokenizers").is_dir(), reason="`make test` installs tokenizers 1.x")
def test_the_other_tests_pass_with_tokenizers_1(tmp_path):
    code = "import sys, pytest, tokenizers; assert tokenizers.__version__ >= '1'; sys.exit(pytest.main(sys.argv[1:]))"
    options = ["-q", "-m", "not heavy", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", f"--ignore={__file__}"]
    result = subprocess.run(
        [sys.executable, "-c", code, str(HERE), *options],
        env=os.environ | {"PYTHONPATH": str(INSTALLED)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
