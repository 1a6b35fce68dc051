import threading
import time

import numpy as np
import pytest

import feedline as fl
from feedline.compat import ShardedDataLoader, cpu, gpu


class Frames:
    def __init__(self, n, read=lambda index, ctx: index):
        self.n, self.read = n, read

    def __len__(self):
        return self.n

    def __getitem__(self, key):
        return self.read(*key)


def devices(count):
    return [cpu(index) for index in range(count)]


def one_pass(loader):
    return [[shard.tolist() for shard in step] for step in loader]


@pytest.mark.parametrize("workers", [0, 3])
def test_the_shards_are_the_ones_observed_from_decord(reference, workers):
    for case in reference["ShardedDataLoader"]:
        options = {"last_batch": case["last_batch"], "num_workers": workers, "ctx_list": devices(case["devices"])}
        loader = ShardedDataLoader(Frames(case["n"]), case["batch_size"], **options)
        for length, steps in zip(case["lens"], case["epochs"], strict=True):
            assert (len(loader), one_pass(loader)) == (length, steps)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_device_gets_a_run_of_the_batch_and_empty_ones_are_left_off(workers):
    loader = ShardedDataLoader(Frames(9), 7, num_workers=workers, ctx_list=devices(3))
    assert one_pass(loader) == [[[0, 1, 2], [3, 4, 5], [6]], [[7, 8]]]


@pytest.mark.parametrize("workers", [0, 2])
def test_leftovers_are_discarded_or_open_the_next_epoch(workers):
    discard = ShardedDataLoader(Frames(5), 3, last_batch="discard", num_workers=workers)
    assert [(len(discard), one_pass(discard)) for _ in range(2)] == [(1, [[[0, 1, 2]]])] * 2
    rollover = ShardedDataLoader(Frames(5), 3, last_batch="rollover", num_workers=workers)
    next(iter(rollover))  # an abandoned pass leaves nothing over, however far the workers read
    assert (len(rollover), one_pass(rollover)) == (1, [[[0, 1, 2]]])
    assert (len(rollover), one_pass(rollover)) == (2, [[[3, 4, 0]], [[1, 2, 3]]])


def test_the_dataset_is_told_the_context_which_may_be_any_object():
    contexts = [gpu(1), "cuda:0"]
    data = Frames(4, lambda index, ctx: (index, ctx))
    assert list(ShardedDataLoader(data, 4, batchify_fn=list, ctx_list=contexts)) == [
        [[(0, gpu(1)), (1, gpu(1))], [(2, "cuda:0"), (3, "cuda:0")]]
    ]
    assert cpu() == cpu(0) != gpu(0)
    assert (repr(gpu(1)), gpu(1).device_id) == ("gpu(1)", 1)


def test_tuples_become_lists_of_stacked_fields():
    class DecordArray:
        def asnumpy(self):
            return np.ones((2, 3), np.uint8)

    ((shard,),) = ShardedDataLoader(Frames(4, lambda index, ctx: (DecordArray(), index)), 4, num_workers=1)
    assert type(shard) is list
    assert (shard[0].shape, shard[0].dtype, shard[1].tolist()) == ((4, 2, 3), np.uint8, [0, 1, 2, 3])


def test_samplers_decide_the_order_and_the_batches():
    assert one_pass(ShardedDataLoader(Frames(9), 2, sampler=[8, 1, 5])) == [[[8, 1]], [[5]]]
    loader = ShardedDataLoader(Frames(9), batch_sampler=[(4, 2, 0), [7]], num_workers=2, ctx_list=devices(2))
    assert (len(loader), one_pass(loader)) == (2, [[[4, 2], [0]], [[7]]])


def test_shuffling_follows_numpys_seed_and_changes_every_pass():
    loader = ShardedDataLoader(Frames(30), 30, shuffle=True)
    np.random.seed(0)
    first, second = one_pass(loader), one_pass(loader)
    np.random.seed(0)
    assert one_pass(loader) == first != second
    assert sorted(first[0][0]) == list(range(30))


@pytest.mark.parametrize("prefetch", [0, 3])
def test_prefetch_reads_that_many_steps_ahead(prefetch):
    read = threading.Semaphore(0)
    steps = iter(ShardedDataLoader(Frames(20, lambda *_: read.release() or 0), 1, num_workers=2, prefetch=prefetch))
    next(steps)
    assert all(read.acquire(timeout=30) for _ in range(1 + prefetch))
    assert not read.acquire(timeout=0.05)


def test_a_timeout_names_the_sample():
    release = threading.Event()
    data = Frames(12, lambda index, ctx: release.wait(30) if index == 7 else 0)
    with pytest.raises(fl.WorkerError, match=r"sample 7 for cpu\(1\) timed out"):
        list(ShardedDataLoader(data, 4, num_workers=2, timeout=0.3, ctx_list=devices(2)))
    release.set()


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_keeps_its_type_and_names_the_sample(workers):
    with pytest.raises(ZeroDivisionError) as caught:
        list(ShardedDataLoader(Frames(9, lambda index, ctx: 1 / (index - 5)), 3, num_workers=workers))
    assert "sample 5 for cpu(0)" in caught.value.__notes__[0]


def test_an_abandoned_pass_leaves_no_threads():
    before = set(threading.enumerate())
    loader = ShardedDataLoader(Frames(50, lambda *_: time.sleep(0.001) or 0), 2, num_workers=3)
    for _ in range(10):
        next(iter(loader))
    assert set(threading.enumerate()) <= before


def test_pin_memory_warns_that_it_has_no_effect():
    with pytest.warns(UserWarning, match="pin_memory"):
        ShardedDataLoader(Frames(4), 2, pin_memory=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 0},
        {"batch_size": 2, "shuffle": True, "sampler": [0]},
        {"batch_size": 2, "last_batch": "pad"},
        {"batch_size": 2, "timeout": 0},
        {"batch_size": 2, "ctx_list": []},
        {"batch_size": 2, "ctx_list": cpu()},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_sampler": [[0]], "shuffle": True},
        {"batch_sampler": [[0]], "sampler": [0]},
        {"batch_sampler": [[0]], "last_batch": "keep"},
    ],
    ids=str,
)
def test_arguments_that_cannot_work_are_a_value_error(options):
    with pytest.raises(ValueError, match=next(reversed(options), "batch_size")):
        ShardedDataLoader(Frames(4), **options)
