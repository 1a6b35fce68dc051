"""Format version 1, as released. The fixture is never regenerated: a change to these values needs a new version."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import pytest

import feedline as fl
from tests.support import Blocks, job, numbers

FIXTURE = Path(__file__).parent / "fixtures" / "format-1.json"


class Keys:
    def apply(self, samples, keys):
        return [int(key) >> 1 for key in keys]


def blocks():
    return fl.Dataset(Blocks([3, 9, 1, 7, 5, 5, 2, 8, 6]))


RECIPES = {
    **{f"shuffle {count}": lambda count=count: numbers(count).shuffle() for count in (7, 64, 65, 1025, 70_000, 10**12)},
    "keys": lambda: numbers(9).map(Keys()).shuffle().map(Keys()),
    "zipped keys": lambda: fl.zip(a=numbers(9).map(Keys()), b=numbers(9)).map(lambda sample: sample["a"]),
    "split": lambda: numbers(50).split({"a": 0.7, "b": 0.3}, seed=5)["b"].shuffle(),
    "huge split": lambda: numbers(10**9).split({"a": 0.7, "b": 0.3}, seed=5)["b"],
    "select": lambda: numbers(50).select([9, 4, 4, 30, 1, 2, 3]).select(slice(1, None)).shuffle(),
    "order": lambda: numbers(9).order(lambda number, _: [(number + 2 * i) % 9 for i in range(8)]).shuffle(),
    "repeat": lambda: numbers(5).shuffle().repeat(2.4),
    "repeat, shuffle": lambda: numbers(5).repeat(2.4).shuffle(),
    "concat": lambda: fl.concat([numbers(7).shuffle(), blocks().shuffle(lanes=2, window=2)]),
    "lanes": lambda: blocks().shuffle(lanes=4, window=2),
    "default lanes": lambda: fl.Dataset(Blocks([30_000] * 40)).shuffle(),
    "mix": lambda: fl.mix({"a": numbers(9).shuffle(), "b": blocks().shuffle(lanes=2)}, weights={"a": 0.3, "b": 0.7}),
    "rounded mix": lambda: fl.mix({"a": numbers(9), "b": blocks()}, weights={"a": 1_000_003, "b": 2_000_029}),
    "stream": lambda: fl.from_iterable(range(21)).shuffle(window=5),
    "shards": lambda: fl.from_iterable(lambda first: range(first, first + 4), shards=range(0, 50, 10)).shuffle(
        window=3
    ),
}


@pytest.fixture(scope="module")
def released():
    return json.loads(FIXTURE.read_text())


@pytest.mark.parametrize("name", RECIPES)
def test_the_order_is_as_released(name, released):
    assert job(RECIPES[name](), 6, 1, 6, seed=11)[0] == released[name]["steps"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", RECIPES)
def test_a_released_state_resumes(name, released):
    state = released[name]["state after 3 steps"]
    assert job(RECIPES[name](), 6, 3, 3, state, seed=11)[0] == released[name]["steps"][3:]


def test_a_checkpoint_that_holds_an_info_a_collate_function_and_a_report_opens():
    code = (
        "import pickle, sys; info, pad, report = pickle.load(sys.stdin.buffer)\n"
        "print(info.global_rows, pad([[1], [2, 3]]).shape, report.batches)"
    )
    pickled = base64.b64decode(FIXTURE.with_name("format-1-checkpoint.b64").read_text())
    assert subprocess.check_output([sys.executable, "-c", code], input=pickled).strip() == b"2 (2, 3) 1"
