"""Format version 3, of `group_by` and `batch_tokens`. The fixture is never regenerated."""

import json
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from tests.batching.test_like_samples import make, run
from tests.support import Blocks

FIXTURE = Path(__file__).parent / "fixtures" / "format-3.json"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = np.arange(9000)
GROUPS, SECONDS = IDS**2 % 11 % 4, 1 + IDS**2 % 3407 / 100


def stored(lengths=SECONDS):
    return fl.Dataset(Blocks([500] * 18)).measure(lengths)


def mixed(weight=1):
    parts = {"a": stored().select(slice(6000)).shuffle(), "b": stored().select(slice(6000, None))}
    return fl.mix(parts, weights={"a": 2, "b": weight})


PADDED = {"batch_tokens": 70.5, "count_padding": True}
# The data, the first run's options, and what a resume changes before the next one goes back to them.
RECIPES = {
    "groups": (lambda: stored().shuffle(), {"batch_size": 2, "group_by": GROUPS}, {"batch_size": 3, "tail": "drop"}),
    "groups by lane": (lambda: stored().shuffle(lanes=4), {"batch_size": 4, "group_by": GROUPS}, {"batch_size": 1}),
    "groups in stored order": (stored, {"batch_size": 2, "group_by": GROUPS, "tail": "pad"}, {"batch_size": 3}),
    "whole tokens": (lambda: stored(IDS**2 % 53).shuffle(), {"batch_tokens": 100}, {"batch_tokens": 64}),
    "padded": (lambda: stored().shuffle(), PADDED, {"batch_tokens": 50}),
    "padded in stored order": (stored, PADDED, {"count_padding": False}),
    "padded groups": (lambda: stored().shuffle().repeat(), PADDED | {"group_by": GROUPS}, {"accumulate": 2}),
    "groups of a mix": (mixed, {"batch_size": 2, "group_by": GROUPS}, {"batch_size": 3}),
    "padded mix": (mixed, PADDED | {"steps_per_epoch": 1000}, {"batch_tokens": 50}),
}


def describe(data, state, options):
    """The next steps, the state after them, and some batches that lie in later pools and passes."""
    options = options | {"seed": 11, "seed_globals": False}
    steps, state = run(data, 3, state, **options)
    loader, far = make(data, state, **options), []
    for steps_ahead in (700, 2500):
        loader.skip(steps_ahead)
        far.append(next(iter(loader))[1].ids.tolist())
    return [[step.loaded for step in steps], state, far]


def legs(name):
    make_data, options, change = RECIPES[name]
    yield make_data(), options | {"world_size": 2}
    yield mixed(3) if make_data is mixed else make_data(), options | change
    yield mixed(3) if make_data is mixed else make_data(), options


@pytest.mark.parametrize("name", RECIPES)
def test_the_order_is_as_released_and_its_states_resume(name):
    state = None
    for (data, options), released in zip(legs(name), json.loads(FIXTURE.read_text())[name], strict=True):
        assert describe(data, state, options) == released and released[1]["version"] == 3
        state = released[1]
