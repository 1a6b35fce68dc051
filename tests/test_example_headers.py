import tomllib
from pathlib import Path

import pytest

from tests.frameworks.headers import read_requirements

ROOT = Path(__file__).parent.parent
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_says_what_to_install(example):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    [ours] = [one for one in read_requirements(example) if one.name == "feedline"]
    assert ours.extras <= extras.keys()


def test_each_example_is_used_by_a_test_or_by_another_example():
    users = "".join(path.read_text() for path in [*(ROOT / "tests").rglob("*.py"), *EXAMPLES])
    names = {example.name: (f'"{example.name}"', f"from {example.stem} import") for example in EXAMPLES}
    assert [name for name, uses in names.items() if not any(use in users for use in uses)] == []
