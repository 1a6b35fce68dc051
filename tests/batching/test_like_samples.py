"""`group_by` and `batch_tokens`, on seeded random data, topologies and settings."""

import json
from typing import NamedTuple

import numpy as np
import pytest

import feedline as fl
from tests.support import flat, through_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MODES = ["groups", "tokens", "padded", "groups and tokens", "groups and padded"]


class Case:
    """Samples with a group and a length, of which the last group has one sample."""

    def __init__(self, mode, seed, count=150):
        self.mode, self.rng = mode, np.random.default_rng(seed)
        self.groups = np.append(self.rng.choice(4, count - 1, p=[0.6, 0.25, 0.1, 0.05]), 4)
        self.lengths = self.rng.uniform(1, 35, count) if seed % 2 else self.rng.integers(0, 36, count)
        self.stored = fl.from_arrays(id=np.arange(count), group=self.groups, length=self.lengths).measure("length")

    def options(self):
        """Another topology and size each time."""
        draw = self.rng.integers
        options = {"world_size": int(draw(1, 4)), "accumulate": int(draw(1, 3))}
        if "groups" in self.mode:
            options["group_by"] = "group"
        if self.mode == "groups":
            return options | {"batch_size": int(draw(1, 5))}
        return options | {"batch_tokens": [60, 87.5, 130][draw(3)], "count_padding": "padded" in self.mode}

    def check(self, steps, options):
        for step in steps:
            if "group_by" in options:
                assert len(set(self.groups[flat(step.loaded)])) == 1
            for batch in filter(None, step.loaded if "batch_tokens" in options else ()):
                lengths = self.lengths[batch]
                cost = len(batch) * lengths.max() if options["count_padding"] else lengths.sum()
                assert cost <= options["batch_tokens"]


class Seen(NamedTuple):
    batches: list  # of valid ids: a rank's micro-batches, then the ranks
    loaded: list  # with filler and replacements


def make(data, state=None, **options):
    loader = fl.Loader(data, **{"workers": 0, "with_info": True, "rank": 0, "world_size": 1} | options)
    if state is not None:
        loader.load_state_dict(through_json(state))
    return loader


def run(data, count=None, state=None, **options):
    """Some steps on all ranks, at most to the epoch's end, and the state after them. It checks lockstep."""
    ranks, states, each = [], [], options.get("accumulate", 1)
    for rank in range(options.get("world_size", 1)):
        with make(data, state, **options | {"rank": rank}) as loader:
            promised, infos = None if count else len(loader), []
            for _, info in loader:
                infos.append(info)
                if len(infos) == (count or 0) * each:
                    break
            assert promised in (None, infos[0].step * each + len(infos))
            ranks.append([infos[start : start + each] for start in range(0, len(infos), each)])
            states.append(loader.state_dict())
    assert all(state == states[0] for state in states)
    steps = []
    for infos in map(flat, zip(*ranks, strict=True)):
        assert len({(info.epoch, info.step, info.global_rows) for info in infos}) == 1
        steps.append(Seen([info.ids[info.valid].tolist() for info in infos], [info.ids.tolist() for info in infos]))
        assert "on_error" in options or len(flat(steps[-1].batches)) == infos[0].global_rows
    return steps, states[0]


def batches_of(steps):
    return [batch for step in steps for batch in step.batches if batch]


def ids_of(steps):
    return flat(batches_of(steps))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(4))
def test_every_sample_comes_once_a_pass_through_changes_of_topology_and_size(mode, seed):
    case = Case(mode, seed)
    half = case.stored.select(slice(70)), case.stored.select(slice(70, None))
    data = [case.stored.shuffle(), case.stored, fl.concat([one.shuffle() for one in half]), case.stored.shuffle()][seed]
    data, times = (data.repeat(2), 2) if seed == 3 else (data, 1)
    seen, state = [], None
    for count in (1, 2, 1, 1, None):
        options = case.options() | {"tail": ["keep", "pad"][case.rng.integers(2)]}
        steps, state = run(data, count, state, **options)
        case.check(steps, options)
        seen += ids_of(steps)
        assert len(json.dumps(state)) < 600 and state.keys() == make(data, **options).state_dict().keys()
        if state["epoch"]:
            break
    assert state["epoch"] == 1 and len(seen) == 150 * times
    assert sorted(seen[:150]) == sorted(seen[-150:]) == list(range(150))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tail", ["keep", "drop"])
def test_a_resume_skip_and_batch_at_give_the_steps_of_an_unbroken_run(mode, tail):
    case = Case(mode, 5)
    data, options = case.stored.shuffle(), case.options() | {"tail": tail, "world_size": 2, "accumulate": 1}
    first, state = run(data, **options)
    second, _ = run(data, None, state, **options)
    assert first != second
    _, state = run(data, 3, **options)
    assert run(data, None, state, **options)[0] == first[3:]
    loader = make(data, state, **options)
    for epoch, steps in enumerate((first, second)):
        for step in (0, 4, len(steps) - 1):
            assert loader.batch_at(epoch, step)[1].ids.tolist() == steps[step].loaded[0]
    loader.skip(len(first) - 1)
    assert next(iter(loader))[1].ids.tolist() == second[2].loaded[0]


@pytest.mark.heavy
@pytest.mark.parametrize("mode", MODES)
def test_a_mix_goes_on_through_changes_of_topology_size_and_weights(mode):
    case = Case(mode, 1, 120_000)
    parts = {"a": case.stored.select(slice(60_000)), "b": case.stored.select(slice(60_000, None))}
    seen, state = [], None
    for count, weights in [(3, (1, 1)), (2, (1, 1)), (2, (3, 1)), (1, (3, 1)), (1, (1, 2)), (160, (0, 1))]:
        data = fl.mix(parts, weights=dict(zip("ab", weights, strict=True)))
        options = case.options() | {"world_size": 1}
        options |= {"batch_tokens": 500, "accumulate": 2} if count > 3 and mode != "groups" else {}
        steps, state = run(data, count, state, **options)
        case.check(steps, options)
        seen += ids_of(steps)
    first = sorted(sample for sample in seen if sample < 60_000)
    assert len(seen) == len(set(seen)) and first == list(range(len(first))) and min(ids_of(steps[-20:])) >= 60_000


@pytest.mark.parametrize("mode", MODES[1:])
def test_the_batches_are_the_same_on_any_topology(mode):
    case = Case(mode, 3)
    data, options = case.stored.shuffle(), case.options()
    expected = batches_of(run(data, **options | {"world_size": 1, "accumulate": 1})[0])
    start, state = run(data, 2, **options | {"world_size": 3, "accumulate": 2})
    found = batches_of(start + run(data, None, state, **options | {"world_size": 2, "accumulate": 1})[0])
    by_group = (lambda batch: case.groups[batch[0]]) if "groups" in mode else (lambda batch: 0)
    assert sorted(found, key=by_group) == sorted(expected, key=by_group)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(2))
def test_a_replacement_keeps_the_group_the_rows_and_the_limit(mode, seed):
    case = Case(mode, seed)
    bad = set(np.flatnonzero((case.groups < 2) & (case.lengths > 8))[::4].tolist())

    def decode(sample):
        if sample["id"] in bad:
            raise OSError("a bad file")
        return sample

    options = case.options() | {"world_size": 2}
    clean, _ = run(case.stored.shuffle(), **options)
    steps, _ = run(case.stored.shuffle().map(decode), **options, on_error="replace")
    case.check(steps, options)
    assert set(ids_of(steps)) == set(range(150)) - bad
    for step, expected in zip(steps, clean, strict=True):
        assert list(map(len, step.loaded)) == list(map(len, expected.loaded))
        if "groups" in mode:
            assert case.groups[step.loaded[0][0]] == case.groups[expected.loaded[0][0]]
