import collections

import numpy as np
import pytest

import feedline as fl
from tests.support import check, flat, job, loader, take


def source(first, count):
    return fl.from_sequence(range(first, first + count)).shuffle()


SOURCES = {"a": source(0, 10), "b": source(1000, 100), "c": source(2000, 30)}


def mixed(**weights):
    return fl.mix({name: SOURCES[name] for name in weights}, weights=weights)


def of(rows, name):
    return [row for row in rows if row // 1000 == "abc".index(name)]


@pytest.mark.parametrize(("weights", "period"), [((3, 1), (3, 1)), ((0.7, 0.3), (7, 3)), ((1 / 3, 2 / 3), (1, 2))])
def test_weights_are_exact_over_each_period_and_periods_are_permuted(weights, period):
    batches = take(loader(mixed(a=weights[0], b=weights[1]), sum(period)), 40)
    assert {(len(of(batch, "a")), len(of(batch, "b"))) for batch in batches} == {period}
    assert {batch[0] // 1000 for batch in batches} == {0, 1}


def test_awkward_weights_are_rounded_closely():
    rows = flat(take(loader(mixed(a=123_456_789_012, b=987_654_321_987, c=0), 4096), 4))
    assert len(of(rows, "a")) / len(rows) == pytest.approx(0.1111, abs=1e-4)
    assert not of(rows, "c")


def test_a_resume_continues_exactly_though_one_source_has_wrapped():
    expected, _ = job(mixed(a=1, b=1), 6, 1, 50)
    _, state = job(mixed(a=1, b=1), 6, 2, 25)
    assert job(mixed(b=2, a=2), 6, 3, 25, state)[0] == expected[25:]


def test_each_source_goes_on_where_it_was_when_weights_and_sources_change():
    rows, state = [], None
    for weights in ({"a": 1, "b": 2}, {"a": 5, "b": 1, "c": 1}, {"c": 1, "a": 1}, {"b": 3, "a": 0, "c": 1}):
        steps, state = job(mixed(**weights), 7, 2, 9, state)
        rows += flat(steps)
    for name in "abc":
        alone = flat(take(loader(mixed(**{name: 1}), 200), 1))
        assert len(of(rows, name)) > 30
        assert of(rows, name) == alone[: len(of(rows, name))]


def test_new_weights_are_exact_from_the_resume_and_survive_the_next():
    _, state = job(mixed(a=1, b=2), 5, 1, 2)
    expected, _ = job(mixed(a=3, b=1), 4, 1, 9, state)
    assert {len(of(batch, "a")) for batch in expected} == {3}
    _, later = job(mixed(a=3, b=1), 2, 1, 7, state)
    assert flat(job(mixed(a=3, b=1), 2, 2, 11, later)[0]) == flat(expected)[14:]


def test_a_nested_mix_keeps_the_guarantees_and_takes_new_inner_weights():
    def nested(weight):
        return fl.mix({"inner": mixed(a=weight, b=1), "c": SOURCES["c"]})

    check(nested(2))
    before, state = job(nested(2), 6, 1, 7)
    after, _ = job(nested(1), 4, 1, 50, state)
    assert collections.Counter(row // 1000 for row in flat(after)) == {0: 50, 1: 50, 2: 100}
    assert len(set(of(flat(before + after), "b"))) == 57


def test_a_source_that_changed_under_its_name_is_named():
    _, state = job(mixed(a=1, b=1), 4, 1, 1)
    with pytest.raises(fl.StateError, match=r"source 'b' as `100 samples.*now `99 samples"):
        job(fl.mix({"a": SOURCES["a"], "b": source(1000, 99)}), 4, 1, 1, state)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": -1, "b": 1}, "weight of 'a' is -1"),
        ({"a": 0, "b": 0}, "every weight is 0"),
        ({"a": 1}, "exactly the names"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(fl.ConfigError, match=message):
        fl.mix({"a": SOURCES["a"], "b": SOURCES["b"]}, weights=weights)


@pytest.mark.parametrize("weights", [{"a": 1e-12, "b": 1}, {"a": 1, "b": 10**13}])
def test_a_vanishing_weight_gets_one_row_of_the_longest_period(weights):
    data = fl.mix({"a": fl.from_arrays(x=[1]), "b": fl.from_arrays(x=np.zeros(10**5, int))}, weights=weights)
    assert next(iter(loader(data, 2**18 + 1)))["x"].sum() == 1


def scheduled(**changes):
    schedule = {10: {"a": 0, "b": 1}, 31: {"a": 3, "b": 1}} | {int(row[1:]): to for row, to in changes.items()}
    return fl.mix({"a": SOURCES["a"], "b": SOURCES["b"]}, weights={"a": 1, "b": 1}, schedule=schedule)


def test_a_schedule_changes_the_weights_at_its_rows_and_each_source_goes_on_where_it_was():
    rows = flat(take(loader(scheduled(), 7), 13))
    assert [sum(row < 1000 for row in rows[a:b]) for a, b in ((0, 10), (10, 31), (31, 71))] == [5, 0, 30]
    assert sorted([row for row in rows if row < 1000][:10]) == list(range(10))
    assert len({row for row in rows if row >= 1000}) == sum(row >= 1000 for row in rows)
    assert rows[:10] == flat(take(loader(mixed(a=1, b=1), 5), 2))
    check(scheduled())


def test_a_resumed_schedule_reaches_back_and_its_later_changes_may_be_edited():
    take(first := loader(scheduled(), 5), 4)
    resumed, edited = loader(scheduled(), 5), loader(scheduled(_25={"a": 1, "b": 0}), 5)
    resumed.load_state_dict(first.state_dict())
    edited.load_state_dict(first.state_dict())
    assert resumed.batch_at(0, 1).tolist() == first.batch_at(0, 1).tolist()
    same, changed = take(edited, 2)
    assert same == take(resumed, 1)[0] and max(changed) < 1000


def test_a_schedule_holds_under_a_token_budget():
    def part(first):
        return fl.from_arrays(tokens=[[first + number] * (1 + number % 5) for number in range(40)]).shuffle()

    data = fl.mix({"a": part(0), "b": part(1000)}, schedule={50: {"a": 1, "b": 5}})
    fl.testing.check_loader(lambda **topology: fl.Loader(data, global_batch_tokens=16, collate=list, **topology))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({5: {"a": 1}}, r"schedule\[5\] must map exactly the names"),
        ({-1: {"a": 1, "b": 1}}, "a row in schedule"),
        ({0: {"a": 1, "b": 1}}, "both give the weights at the start"),
        ([1, 2], "maps rows of the mix to weights"),
    ],
)
def test_a_bad_schedule_is_refused(schedule, message):
    with pytest.raises(fl.ConfigError, match=message):
        fl.mix({"a": SOURCES["a"], "b": SOURCES["b"]}, weights={"a": 1, "b": 1}, schedule=schedule)
