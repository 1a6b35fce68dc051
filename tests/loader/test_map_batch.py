import os
import random
import time

import numpy as np
import pytest

import feedline as fl
from tests.support import check, flat, job, loader, numbers


def keyed(batch, info):
    return list(zip(batch.tolist(), info.keys.tolist(), strict=True))


def with_its_info(batch, info):
    return {"batch": batch, "info": info}


@pytest.mark.parametrize("options", [{}, {"workers": 2, "backend": "thread"}, {"workers": 2, "backend": "process"}])
def test_a_row_has_the_same_key_on_any_topology_and_after_a_resume(options):
    data = numbers(24).shuffle()
    expected, _ = job(data, 6, 1, 8, map_batch=keyed)
    first, state = job(data, 6, 2, 3, map_batch=keyed, **options)
    assert first + job(data, 6, 3, 5, state, map_batch=keyed)[0] == expected
    assert len({key for _, key in flat(expected)}) == 48


def test_its_keys_are_not_those_of_a_transform():
    class Keys(fl.Transform):
        def apply(self, samples, keys):
            return keys

    [pairs] = loader(numbers(8).map(Keys()), 8, map_batch=keyed)
    assert len(set(flat(pairs))) == 16


@pytest.mark.parametrize("rank", [0, 1])
def test_it_sees_the_info_that_the_trainer_gets(rank):
    data = numbers(11).map(lambda n: n + 0 // (n != 3))
    options = {"tail": "pad", "on_error": "replace", "accumulate": 2, "rank": rank, "world_size": 2}
    plain = list(loader(data, 8, with_info=True, **options))
    mapped = loader(data, 8, with_info=True, map_batch=with_its_info, **options)
    for (seen, info), (batch, plain_info) in zip(mapped, plain, strict=True):
        np.testing.assert_array_equal(seen["batch"], batch)
        np.testing.assert_array_equal(seen["info"].keys, info.keys, strict=True)
        for name in ("ids", "valid", "global_rows", "epoch", "step", "micro"):
            np.testing.assert_array_equal(getattr(seen["info"], name), getattr(plain_info, name))
        assert not hasattr(plain_info, "keys")
    assert not all(info.valid.all() for _, info in plain)


def test_it_follows_collate_and_precedes_the_conversion():
    torch = pytest.importorskip("torch")
    rows = [{"tokens": [1] * n} for n in (1, 4)]
    options = {"collate": fl.pad_collate(), "map_batch": lambda batch, info: batch["tokens"][:, 2:].copy()}
    [batch] = loader(rows, 2, output="torch", **options)
    assert torch.equal(batch, torch.tensor([[0, 0], [1, 1]]))


def test_it_gets_the_rows_that_split_by_leaves():
    data = fl.from_arrays(x=np.arange(8), y=np.arange(8))
    mesh = fl.Mesh({"dp": 2, "tp": 2}, rank=3)
    [seen] = loader(data, 8, mesh=mesh, split_by={"y": ()}, map_batch=with_its_info)
    assert seen["batch"]["x"].tolist() == seen["info"].ids.tolist() == [4, 5, 6, 7]
    assert (len(seen["batch"]["y"]), len(seen["info"].keys)) == (8, 4)


@pytest.mark.parametrize("releases_gil", [False, True])
def test_it_runs_in_a_process_unless_it_releases_the_gil(releases_gil):
    def pid(batch, info):
        return os.getpid(), batch.tolist() == info.ids.tolist()

    pid.releases_gil = releases_gil
    with fl.Loader(numbers(400), 2, workers=1, map_batch=pid) as batches:
        assert {(found == os.getpid(), agrees) for found, agrees in batches} == {(releases_gil, True)}


def test_the_global_generators_are_seeded_for_it_and_left_alone():
    def draw(batch, info):
        return random.random(), np.random.random()

    before = random.getstate()
    inline = list(loader(numbers(8), 2, map_batch=draw))
    with loader(numbers(8), 2, map_batch=draw, workers=2) as batches:
        assert list(batches) == inline and len(set(inline)) == 4
    assert random.getstate() == before


@pytest.mark.filterwarnings("ignore:.*zero rows")
@pytest.mark.parametrize("fn", [lambda batch, info: batch[:, None], lambda batch, info: batch[:, None] - batch.max()])
def test_a_rank_without_rows_gets_an_empty_batch_of_the_mapped_shape(fn):
    assert [batch.shape for batch in loader(numbers(3), 2, rank=1, world_size=2, map_batch=fn)] == [(1, 1), (0, 1)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_failure_names_the_batch_and_is_not_replaced(workers):
    def fail(batch, info):
        return 1 / (1 - info.step)

    with loader(numbers(4), 2, map_batch=fail, on_error="replace", workers=workers) as batches:
        with pytest.raises(fl.SampleError, match="samples 2, 3 failed in map_batch: ZeroDivisionError") as caught:
            list(batches)
        assert (caught.value.stage, batches.state_dict()["position"]) == ("map_batch", 2)


def test_a_crash_is_put_down_to_it():
    with (
        loader(numbers(2), 2, map_batch=lambda batch, info: os._exit(1), workers=1) as batches,
        pytest.raises(fl.WorkerError, match="samples 0, 1 in map_batch killed"),
    ):
        list(batches)


@pytest.mark.parametrize(("fn", "message"), [(3, "must be callable"), (lambda batch, info: None, "returned None")])
def test_a_function_that_cannot_work_is_refused(fn, message):
    with pytest.raises(fl.ConfigError, match=message):
        list(loader(numbers(2), 2, map_batch=fn))


def test_a_buffer_that_it_fills_again_is_copied_and_the_batch_is_not():
    buffer, addresses = np.empty(2), []

    def fill(batch, info):
        buffer[:] = batch["n"]
        fresh = batch["x"] * 2
        addresses.append([batch["x"].ctypes.data, fresh.ctypes.data])
        return {"n": buffer, "x": (batch["x"][:, :5], fresh)}

    kept = list(loader(fl.from_arrays(n=np.arange(6), x=np.ones((6, 9))), 2, map_batch=fill))
    assert [batch["n"].tolist() for batch in kept] == [[0, 1], [2, 3], [4, 5]]
    assert [[array.ctypes.data for array in batch["x"]] for batch in kept] == addresses


def test_the_report_times_it():
    batches = loader(numbers(4), 2, map_batch=lambda batch, info: time.sleep(0.01) or batch)
    list(batches)
    assert {stage.name: stage.seconds for stage in batches.report().stages}["map_batch"] >= 0.02


def test_check_loader_compares_the_rows_before_it():
    check(numbers(12).shuffle(), map_batch=lambda batch, info: batch.sum())
