import copy
import gc
import multiprocessing
import os
import pickle
import random
import signal
import threading
import time

import psutil
import pytest

import feedline as fl

torch = pytest.importorskip("torch")

from torch.utils import data as theirs  # noqa: E402

from tests.torch import data  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
DataLoader = fl.torch.DataLoader


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def values(loader):
    return [value for batch in loader for value in batch.tolist()]


def children():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def test_a_dead_worker_is_replaced_and_its_random_draws_are_not_repeated(tmp_path):
    def read(index):
        if index == 21 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            die()
        return index, random.random(), theirs.get_worker_info().dataset.started_as

    def start(worker):
        theirs.get_worker_info().dataset.started_as = worker

    rows = list(DataLoader(data.Mapped(40, read), batch_size=None, num_workers=2, worker_init_fn=start))
    assert (tmp_path / "died").exists()
    assert [(index, worker) for index, _, worker in rows] == [(index, index % 2) for index in range(40)]
    assert len({draw for _, draw, _ in rows}) == 40


def test_a_sample_that_always_kills_its_worker_is_named():
    loader = DataLoader(data.Mapped(64, lambda index: die() if index == 57 else index), 16, num_workers=1)
    with pytest.raises(RuntimeError, match="sample 57 in the dataset killed 3 workers") as caught:
        list(loader)
    assert isinstance(caught.value, fl.WorkerError)


def test_a_death_in_a_stream_is_raised_and_the_next_pass_has_new_workers(tmp_path):
    stream = data.Stream(8, lambda index: die() if index == 5 and not (tmp_path / "mended").exists() else index)
    loader = DataLoader(stream, 2, num_workers=1, persistent_workers=True)
    with pytest.raises(RuntimeError, match=r"SIGKILL.*item 5 of the stream"):
        list(loader)
    (tmp_path / "mended").touch()
    assert values(loader) == list(range(8))


def test_a_timeout_names_the_sample_and_the_loop_can_wait_again(tmp_path):
    def read(index):
        (tmp_path / str(index)).touch()
        while index == 7 and not (tmp_path / "go").exists():
            time.sleep(0.005)
        return index

    batches = iter(DataLoader(data.Mapped(12, read), 4, num_workers=1, timeout=1))
    while not (tmp_path / "7").exists():
        time.sleep(0.005)
    next(batches)
    with pytest.raises(RuntimeError, match="timed out after 1 seconds, waiting for sample 7 in the dataset"):
        next(batches)
    (tmp_path / "go").touch()
    assert values(batches) == list(range(4, 12))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_keeps_its_type_and_names_the_sample(workers):
    with pytest.raises(KeyError) as caught:
        list(DataLoader({"a": 1, "b": 2}, 2, sampler="abac", num_workers=workers))
    assert "raised while reading sample 'c'" in caught.value.__notes__


@pytest.mark.parametrize("culprit", [0, 900])
def test_stop_iteration_from_a_dataset_does_not_pass_for_the_end_of_the_epoch(culprit):
    with pytest.raises(RuntimeError, match="the dataset raised StopIteration"):
        list(DataLoader(data.Mapped(1000, lambda index: next(iter(())) if index == culprit else index), 100))


def test_worker_init_fn_runs_once_in_every_worker_and_its_error_keeps_its_type():
    started = multiprocessing.SimpleQueue()
    assert values(DataLoader(range(1), num_workers=3, worker_init_fn=started.put)) == [0]
    assert sorted(started.get() for _ in range(3)) == [0, 1, 2]
    assert started.empty()
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(range(4), num_workers=1, worker_init_fn=lambda worker: 1 / worker))


@pytest.mark.parametrize("persistent", [False, True])
def test_only_persistent_workers_outlast_a_pass(persistent):
    before, dataset = children(), data.Mapped(2, lambda index: os.getpid())
    loader = DataLoader(dataset, num_workers=1, persistent_workers=persistent)
    assert (values(loader) == values(loader)) == persistent == bool(children() - before)
    del loader
    assert children() <= before


def test_abandoned_and_failed_loops_leave_nothing_behind():
    def resources():
        return children(), set(threading.enumerate()), psutil.Process().num_fds()

    def fail():
        try:
            list(DataLoader(data.Mapped(9, data.SAMPLES["failing"]), num_workers=1))
        except ZeroDivisionError:
            return True

    loader = DataLoader(data.Mapped(100, data.SAMPLES["large"]), 4, num_workers=2)
    next(iter(loader))
    gc.collect()
    before = resources()
    gc.disable()
    try:
        for _ in range(4):
            next(iter(loader))
        assert fail()
        processes, threads, descriptors = resources()  # those that earlier tests left may have ended meanwhile
        assert processes <= before[0] and threads <= before[1] and descriptors <= before[2]
    finally:
        gc.enable()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_that_is_kept_is_never_overwritten(workers):
    loader = DataLoader(data.Mapped(400, lambda index: torch.full((data.LARGE,), index)), 4, num_workers=workers)
    kept = [batch[1] for step, batch in enumerate(loader) if step % 10 == 0]
    assert [row.unique().tolist() for row in kept] == [[index] for index in range(1, 400, 40)]
    next(iter(loader)).detach_().add_(1)


def test_a_stream_shorter_than_a_huge_batch_size_is_one_batch():
    (batch,) = DataLoader(data.Stream(3, data.SAMPLES["large"]), 10**7)
    assert batch["image"].shape == (3, data.LARGE)


def test_one_loader_can_run_inside_anothers_loop():
    train = DataLoader(range(3), num_workers=1, persistent_workers=True)
    validation = DataLoader(range(2), num_workers=1)
    assert [(batch.item(), values(validation)) for batch in train] == [(step, [0, 1]) for step in range(3)]


class Epochs(theirs.Dataset):
    def __init__(self, context):
        self.shared = context.Value("i", 0)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.shared.value


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.heavy)])
def test_shared_values_reach_persistent_workers(method):
    dataset = Epochs(multiprocessing.get_context(method))
    loader = DataLoader(dataset, num_workers=1, persistent_workers=True, multiprocessing_context=method)
    assert values(loader) == [0, 0]
    dataset.shared.value = 3
    assert values(loader) == [3, 3]


class Pinnable:
    def __init__(self, samples):
        self.samples, self.pinned_by = samples, None

    def pin_memory(self):
        self.pinned_by, self.threads = threading.current_thread(), torch.get_num_threads()
        return self


@pytest.mark.skipif(not hasattr(torch, "accelerator"), reason="needs torch.accelerator")
@pytest.mark.parametrize("workers", [0, 2])
def test_with_workers_batches_are_pinned_off_the_trainers_thread(monkeypatch, workers):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cpu"))
    batches = list(DataLoader(data.Stream(6), 3, num_workers=workers, pin_memory=True, collate_fn=Pinnable))
    assert sorted(sample for batch in batches for sample in batch.samples) == list(range(6))
    (thread,) = {batch.pinned_by for batch in batches}
    assert thread is not None
    assert (thread is threading.current_thread()) == (workers == 0)
    assert {batch.threads for batch in batches} == {1 if workers else torch.get_num_threads()}


def test_a_datapipe_is_shuffled_and_sharded_as_in_torch():
    def passes(cls, workers):
        pipe = theirs.datapipes.iter.IterableWrapper(range(12)).shuffle().sharding_filter()
        torch.manual_seed(0)
        loader = cls(pipe, 2, num_workers=workers, persistent_workers=workers > 0)
        return values(loader), values(loader)

    for workers in (0, 2):
        assert passes(DataLoader, workers) == passes(theirs.DataLoader, workers)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_report_finds_the_slow_stage_and_sample(workers):
    dataset = data.Mapped(12, lambda index: time.sleep(0.3 if index == 9 else 0.005) or index)
    loader = DataLoader(dataset, 2, num_workers=workers)
    list(loader)
    report = loader.report()
    assert (report.batches, report.samples, report.workers) == (6, 12, workers)
    assert (report.bottleneck, report.slowest[0].sample) == ("the dataset", "sample 9")


def test_a_loader_in_use_can_be_copied_and_pickled():
    loader = DataLoader(range(4), 2, num_workers=1, persistent_workers=True)
    next(iter(loader))
    assert values(copy.deepcopy(loader)) == values(pickle.loads(pickle.dumps(loader))) == [0, 1, 2, 3]


def test_the_profiler_sees_each_batch():
    with torch.autograd.profiler.profile() as profile:
        list(DataLoader(range(3)))
    assert sum(event.name.startswith("enumerate(DataLoader)") for event in profile.function_events) == 4
