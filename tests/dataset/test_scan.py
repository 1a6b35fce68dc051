import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest

import feedline as fl


class Counting:
    def __init__(self, stop_at=None):
        self.seen, self.stop_at = [], stop_at

    def __call__(self, sample):
        if sample == self.stop_at:
            raise KeyboardInterrupt
        self.seen.append(sample)
        return sample % 3 == 0


@pytest.mark.parametrize("backend", ["auto", "thread", "process"])
def test_filter_keeps_the_matching_samples_in_order(backend):
    ds = fl.from_sequence(range(1000)).map(lambda x: 2 * x).filter(lambda x: x % 7 == 0, backend=backend)
    assert list(ds) == list(range(0, 2000, 14))


def test_a_slow_pass_moves_to_other_processes_by_itself():
    parent = os.getpid()

    def elsewhere(sample):
        time.sleep(0.1 * (os.getpid() == parent))
        return os.getpid() != parent

    kept = list(fl.from_sequence(range(100)).filter(elsewhere))
    assert 0 < kept[0] < 10
    assert kept == list(range(kept[0], 100))


def test_global_generators_give_every_rank_the_same_subset_and_are_left_alone():
    ds, before = fl.from_sequence(range(200)), random.getstate()
    here, there = (list(ds.filter(lambda _: random.random() < 0.5, backend=name)) for name in ("auto", "process"))
    assert here == there
    assert 70 < len(here) < 130
    assert random.getstate() == before


def test_a_cache_key_saves_the_pass_for_the_same_data_and_operation_only(cache_dir):
    ds, fn = fl.from_sequence(range(30)), Counting()
    assert [len(ds.filter(fn, cache_key="thirds")) for _ in range(2)] == [10, 10]
    assert len(fn.seen) == 30
    assert len(list(cache_dir.rglob("*.scan1"))) == 1
    assert len(ds.filter(lambda x: x < 4, cache_key="other")) == 4
    assert list(ds.select(slice(10, 20)).filter(fn, cache_key="thirds")) == [12, 15, 18]
    assert len(ds.measure(lambda x: 2, cache_key="thirds").map(lambda x: {"tokens": [x, x]}).pack(6)) == 10


def test_an_interrupted_pass_goes_on_where_it_stopped():
    ds = fl.from_sequence(range(100))
    with pytest.raises(KeyboardInterrupt):
        ds.filter(Counting(stop_at=60), cache_key="thirds")
    fn = Counting()
    assert list(ds.filter(fn, cache_key="thirds", backend="thread")) == list(range(0, 100, 3))
    assert sorted(fn.seen) == list(range(60, 100))


def test_the_ranks_of_a_machine_run_the_pass_once_between_them(tmp_path):
    script = """
import time, feedline as fl
def keep(x):
    time.sleep(0.01)
    with open("calls", "a") as log:
        print(x, file=log)
    return x % 2
print(len(fl.from_sequence(range(50)).filter(keep, cache_key="odd", backend="thread")))
"""
    ranks = [subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) for _ in range(3)]
    assert [int(rank.communicate()[0]) for rank in ranks] == [25] * 3
    assert sorted(map(int, (tmp_path / "calls").read_text().split())) == list(range(50))


@pytest.mark.parametrize("cache_key", [None, "nothing"])
def test_a_filter_that_keeps_nothing_gives_an_empty_dataset_and_a_warning(cache_key):
    with pytest.warns(UserWarning, match="kept none of the 5 samples"):
        ds = fl.from_sequence(range(5)).filter(lambda x: None, cache_key=cache_key)
    assert len(ds) == len(ds.measure(len, cache_key=cache_key).pack(8).shuffle()) == 0
    with pytest.raises(fl.ConfigError, match="'a' is empty"):
        fl.mix({"a": ds})


def test_lengths_follow_their_samples_through_later_operations():
    ds = fl.from_sequence(range(6)).measure(lambda n: n).filter(lambda n: n % 2)
    rows = fl.concat([ds, ds.select([1])]).map(lambda n: {"tokens": [n] * n}).pack(12)
    assert rows[0]["tokens"].tolist() == [1, 3, 3, 3, 5, 5, 5, 5, 5, 3, 3, 3]


@pytest.mark.parametrize("backend", ["auto", "process"])
def test_a_failure_names_the_sample_and_the_function(backend):
    def ratio(x):
        return 1 / (x - 7)

    with pytest.raises(fl.SampleError, match="sample 7 failed in filter `ratio`: ZeroDivisionError"):
        fl.from_sequence(range(20)).filter(ratio, backend=backend)


def test_a_sample_that_kills_its_worker_is_named():
    with pytest.raises(fl.WorkerError, match="sample 3 in measure"):
        fl.from_sequence(range(5)).measure(lambda x: os._exit(1) if x == 3 else x, backend="process")


@pytest.mark.parametrize("backend", ["auto", "thread"])
def test_a_network_error_is_tried_again(backend):
    failures = [ConnectionResetError()] * 2

    def flaky(x):
        if x == 2 and failures:
            raise failures.pop()
        return True

    assert len(fl.from_sequence(range(5)).filter(flaky, backend=backend)) == 5


@pytest.mark.parametrize("value", [-1, float("nan"), None, [1, 2], np.ones(2, int), 2**70])
def test_a_measure_must_be_a_length(value):
    with pytest.raises(fl.SampleError, match="a length is a number"):
        fl.from_sequence(range(3)).measure(lambda x: value)


@pytest.mark.parametrize("operation", ["filter", "measure"])
@pytest.mark.parametrize(
    ("before", "options", "message"),
    [
        (lambda ds: ds.random_map(lambda x, rng: x), {}, r"\(\.\.\.\)\.random_map"),
        (lambda ds: ds.shuffle(), {}, r"\(\.\.\.\)\.shuffle"),
        (lambda ds: ds, {"backend": "gpu"}, "backend='gpu'"),
        (lambda ds: ds, {"cache_key": True}, "must be a name"),
    ],
)
def test_a_pass_that_cannot_work_is_refused(operation, before, options, message):
    with pytest.raises(fl.ConfigError, match=message):
        getattr(before(fl.from_sequence(range(3))), operation)(abs, **options)
