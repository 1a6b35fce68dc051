import json

import pytest

import feedline as fl
from tests.support import Blocks, epoch, flat, job, loader, numbers, take, through_json


@pytest.mark.parametrize("prefetch", [1, 8])
def test_a_resume_after_any_step_equals_the_unbroken_run(prefetch):
    data, options = numbers(40).shuffle(), {"workers": 2, "prefetch": prefetch}
    expected, _ = job(data, 4, 2, 30, **options)
    source = loader(data, 4, rank=1, world_size=2, **options)
    for step, _ in enumerate(source, 1):
        assert job(data, 4, 2, 30 - step, source.state_dict(), **options)[0] == expected[step:]


@pytest.mark.parametrize("world_size", [2, 3, 6])
def test_another_world_size_gets_the_same_remaining_batches(world_size):
    data = numbers(96).shuffle()
    _, state = job(data, 12, 4, 3)
    assert job(data, 12, world_size, 5, state)[0] == job(data, 12, 4, 8)[0][3:]


@pytest.mark.parametrize("batch", [1, 5, 16, 100])
@pytest.mark.parametrize("lanes", [0, 4])
def test_a_new_batch_size_repeats_and_skips_nothing(batch, lanes):
    data = fl.Dataset(Blocks([5] * 10)).shuffle(lanes=lanes)
    before, state = job(data, 6, 2, 3)
    source = loader(data, batch, with_info=True)
    source.load_state_dict(state)
    steps, rest = len(source), list(source)
    assert sorted(flat(before) + flat(rows.tolist() for rows, _ in rest)) == list(range(50))
    assert [info.step for _, info in rest] == list(range(steps - len(rest), steps))
    assert source.batch_at(0, steps - 1)[0].tolist() == rest[-1][0].tolist()
    assert len(list(source)) == steps


def test_a_state_inside_a_step_resumes_at_its_start():
    first, second = loader(range(12), 4, accumulate=2), loader(range(12), 4)
    take(first, 3)
    second.load_state_dict(first.state_dict())
    assert take(second, 1) == [[4, 5, 6, 7]]


def test_a_wrapper_that_reads_ahead_can_save_what_it_handed_on():
    first, second = (loader(range(6), 2, with_info=True) for _ in range(2))
    yields = take(first, 5)
    second.load_state_dict(first.state_dict(after=yields[1][1]))
    assert [batch.tolist() for batch, _ in second] == [[4, 5]]


def test_a_state_is_a_little_json_with_fixed_keys():
    fresh = loader(range(4), 2).state_dict()
    _, later = job(fl.mix({"a": numbers(5).shuffle(), "b": numbers(10**12)}), 4, 1, 9)
    assert through_json(later) == later and fresh.keys() == later.keys()
    assert len(json.dumps(later)) < 600


class Named(Blocks):
    def __init__(self, fingerprint):
        super().__init__([12])
        self.fingerprint = fingerprint


def saved(data, **options):
    return job(data, 4, 1, 2, **options)[1]


GOOD = saved(fl.Dataset(Named("v1")).shuffle())


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (None, "not the state of a feedline Loader"),
        ({"_snapshot": {}, "_steps_since_snapshot": 0}, "_snapshot"),
        (GOOD | {"version": 4}, "version 4.*upgrade"),
        (GOOD | {"position": 4}, "damaged"),
        (GOOD | {"data": object()}, "damaged"),
        *(({key: GOOD[key] for key in GOOD if key != lost}, "lacks") for lost in ("seed", "checksum")),
        (saved(fl.Dataset(Named("v1")).shuffle(), seed=1), "seed=1, but the loader has seed=0"),
        (saved(fl.Dataset(Named("v2")).shuffle()), "files or the selection"),
        (saved(fl.Dataset(Named("v1"))), r"now `12 samples.shuffle"),
        (saved(numbers(13).shuffle()), "13 samples"),
        (saved(fl.mix({"a": numbers(3)})), "as `mix`"),
    ],
)
def test_a_damaged_or_foreign_state_is_refused_and_changes_nothing(state, message):
    data = fl.Dataset(Named("v1")).shuffle()
    batches = iter(source := loader(data, 4))
    next(batches)
    with pytest.raises(fl.StateError, match=message):
        source.load_state_dict(state)
    assert epoch(batches) == epoch(loader(data, 4))[1:]
