"""The fuzzers run only on request, so this keeps them in step with the code that they call."""

import shutil
import subprocess
from pathlib import Path

import pytest

FUZZERS = Path(__file__).parents[2] / "native" / "image" / "fuzz"
COMPILER = "clang++"

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not shutil.which(COMPILER), reason="needs `apt install clang libclang-rt-dev`"),
]


@pytest.mark.parametrize("source", sorted(FUZZERS.glob("*.cpp")), ids=lambda source: source.stem)
def test_a_fuzzer_compiles(source):
    flags = ["-std=c++20", "-fsyntax-only", "-DFEEDLINE_LIBJPEG", "-DFEEDLINE_LIBDEFLATE"]
    run = subprocess.run([COMPILER, *flags, source], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
