import collections
import errno

import numpy as np
import pytest

import feedline as fl
from tests.support import check, loader, numbers, take


def failing(*bad):
    def parse(value):
        if value in bad:
            raise ValueError("bad bytes")
        return value

    return parse


class Batched:
    def __init__(self, fn):
        self.fn = fn

    def __len__(self):
        return 20

    def read(self, ids):
        return self.apply(ids.tolist(), None)

    def apply(self, samples, keys):
        return [self.fn(sample) for sample in samples]


@pytest.mark.parametrize(
    ("data", "stage"),
    [
        (numbers(20).map(failing(7)), "transform `parse`"),
        (numbers(20).map(Batched(failing(7))), "transform `Batched`"),
        (fl.Dataset(Batched(failing(7))), "reading"),
    ],
)
def test_a_failure_names_the_sample_the_stage_and_the_cause(data, stage):
    batches = iter(source := loader(data, 4, workers=2, backend="thread"))
    assert next(batches).tolist() == [0, 1, 2, 3]
    for _ in range(2):  # asking again tries again: the batch is not lost
        with pytest.raises(fl.SampleError, match=f"sample 7 failed in {stage}: ValueError: bad bytes") as caught:
            next(batches)
    assert (caught.value.id, caught.value.stage, type(caught.value.__cause__)) == (7, stage, ValueError)
    source.skip(1)
    assert next(batches).tolist() == [8, 9, 10, 11]


def test_a_failure_under_a_selection_gives_both_ids():
    with pytest.raises(fl.SampleError, match="sample 7, id 2 in this dataset, failed"):
        list(loader(numbers(20).map(failing(7)).select(slice(5, None)), 4))


def test_stop_iteration_in_a_transform_is_not_the_end_of_the_data():
    with pytest.raises(fl.SampleError, match="StopIteration"):
        list(loader(numbers(4).map(lambda _: next(iter(()))), 2))


def test_a_transform_that_drops_a_sample_is_caught():
    class Drops:
        def apply(self, samples, keys):
            return [sample for sample in samples if sample != 2]

    with pytest.raises(fl.SampleError, match=r"sample 2 .* returned 0 samples for 1"):
        list(loader(numbers(4).map(Drops()), 4))


def test_the_batches_before_a_failure_arrive_even_when_they_share_its_task():
    rows = [np.zeros(2)] * 600 + [np.zeros(3)] * 2
    source, count = loader(rows, 7, workers=1), 0
    with pytest.raises(fl.SampleError, match="collation"):
        for _ in source:
            count += 1
    assert count == 600 // 7


def test_a_replaced_row_is_marked_listed_and_the_same_on_any_topology():
    data = numbers(20).map(failing(3, 11)).shuffle()
    source = loader(data, 6, on_error="replace", tail="pad", with_info=True)
    yields = list(source)
    assert sorted(row for batch, info in yields for row in batch[info.valid]) == sorted(set(range(20)) - {3, 11})
    assert all(np.array_equal(batch, info.ids) and len(batch) == 6 for batch, info in yields)
    assert sorted(error.id for error in source.errors) == [3, 11]
    assert "bad bytes" in str(source.errors[0])
    check(data, on_error="replace", backend="thread")


def test_a_stand_in_comes_from_the_same_source_of_a_mix():
    data = fl.mix({"a": numbers(3).map(failing(2)), "b": fl.from_sequence(range(100, 200))})
    assert {sum(row < 100 for row in batch) for batch in take(loader(data, 2, on_error="replace"), 30)} == {1}


def test_max_errors_counts_within_an_epoch():
    data = numbers(20).map(failing(3, 11))
    assert len(take(loader(data, 5, on_error="replace", max_errors=2), 12)) == 12
    with pytest.raises(fl.SampleError, match=r"max_errors=1.*sample 11"):
        list(loader(data, 5, on_error="replace", max_errors=1))


def test_a_sample_with_no_working_stand_in_is_raised():
    with pytest.raises(fl.SampleError, match="the 8 samples tried in its place failed too"):
        list(loader(numbers(20).map(failing(*range(20))), 5, on_error="replace"))


@pytest.mark.parametrize("error", [ConnectionResetError("reset"), OSError(errno.ESTALE, "stale handle")])
def test_a_passing_fault_is_retried(error):
    calls = collections.Counter()

    def flaky(value):
        calls[value] += 1
        if value == 1 and calls[value] == 1:
            raise error
        return value

    source = loader(numbers(3).map(flaky), 3, on_error="replace")
    assert (take(source, 1), source.errors) == ([[0, 1, 2]], [])


def test_a_lasting_io_fault_is_raised_and_never_replaced():
    def down(value):
        if value == 1:
            raise TimeoutError("no answer")
        return value

    with pytest.raises(fl.SourceError, match=r"sample 1 .* no answer \(tried 4 times\)"):
        list(loader(numbers(3).map(down), 3, on_error="replace"))
