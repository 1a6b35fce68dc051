"""Format version 2, of streams. The fixture holds its own shards, and is never regenerated."""

import base64
import json
import zlib
from pathlib import Path

import pytest

import feedline as fl
from tests.streams import id_of, run, tokenise

FIXTURE = Path(__file__).parent / "fixtures" / "format-2.json"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def draw(sample, rng):
    return [id_of(sample), rng.bit_generator.seed_seq.entropy % 1000]


def first_and_last(row):
    return [int(row["tokens"][0]), int(row["tokens"].max()), int(row["segment_ids"].max())]


def opened(folder, kind, **options):
    return getattr(fl, f"read_{kind}")(folder / kind, stream=True).shuffle(**options)


def tokens(folder, kind):
    return opened(folder, kind, lanes=2, window=3000).filter(lambda sample: id_of(sample) % 4).map(tokenise)


def counted():
    return fl.from_iterable(lambda first: range(first, first + 9), shards=[0, 10]).shuffle(window=3).filter(bool)


RECIPES = {
    **{
        f"{kind} in parts": lambda folder, kind=kind: opened(folder, kind, lanes=4, window=2500).random_map(draw)
        for kind in ("tar", "jsonl", "csv", "parquet", "arrow")
    },
    "default lanes": lambda folder: opened(folder, "parquet").map(id_of),
    "stored order": lambda folder: fl.read_parquet(folder / "parquet", stream=True).map(id_of),
    "draws before a filter": lambda folder: opened(folder, "jsonl").random_map(draw).filter(lambda row: row[1] % 2),
    "concat": lambda folder: tokens(folder, "jsonl").pack(50).map(first_and_last),
    "best fit": lambda folder: tokens(folder, "parquet").pack(8, mode="best_fit").map(first_and_last),
    "iterable": lambda folder: counted(),
    "mix": lambda folder: fl.mix(
        {"a": opened(folder, "tar", lanes=4).map(id_of), "b": counted(), "c": fl.from_sequence(range(9)).shuffle()},
        weights={"a": 0.3, "b": 0.5, "c": 0.2},
        schedule={70: {"a": 1, "b": 0, "c": 2}},
    ),
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    stored, folder = json.loads(FIXTURE.read_text()), tmp_path_factory.mktemp("shards")
    for name, data in stored["files"].items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(zlib.decompress(base64.b64decode(data)))
    return stored, folder


@pytest.mark.parametrize("name", RECIPES)
def test_the_order_is_as_released_and_its_state_resumes(name, released):
    stored, folder = released
    data, (rows, state) = RECIPES[name](folder), stored[name]
    assert state["version"] == 2 and run(data, 6, 1, 20, seed=11)[0] == rows
    for given in (state, state | {"bookmarks": []}):
        assert run(data, 6, 3, 5, given, seed=11)[0] == rows[90:]
