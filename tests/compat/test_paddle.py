"""What needs Paddle itself is in tests/frameworks/apart/paddle_loaders.py."""

import itertools
import os
import subprocess
import sys
import time
import types

import numpy as np
import pytest

import feedline as fl
from feedline.compat import DistributedDataLoader, DistributedDataLoaderBase, DistributedDataLoaderFromGenerator


class Triples:
    def __init__(self, size):
        self.size, self.read = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read.append(index)
        return index, 100 + index, 200 + index


class Stream:
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return ((i, 100 + i, 200 + i) for i in range(self.size))


def lists(node):
    if isinstance(node, dict):
        return {name: lists(child) for name, child in node.items()}
    return node.tolist() if hasattr(node, "tolist") else node if isinstance(node, str) else [lists(x) for x in node]


def sampled(data, world=1, rank=0, **options):
    return DistributedDataLoader(data, data_parallel_world_size=[world], data_parallel_rank=[rank], **options)


def generated(data, worlds=(), ranks=(), **options):
    return DistributedDataLoaderFromGenerator(
        data, data_parallel_world_size=list(worlds), data_parallel_rank=list(ranks), **options
    )


def feeds(*names):
    return [types.SimpleNamespace(name=name) for name in names]


def test_the_base_is_abstract():
    with pytest.raises(TypeError, match="__iter__"):
        DistributedDataLoaderBase()
    assert isinstance(sampled(range(2)), DistributedDataLoaderBase)
    assert isinstance(generated(range(2)), DistributedDataLoaderBase)


def test_ranks_get_contiguous_blocks_of_the_padded_indices():
    ranks = [sampled(range(9), 2, rank, batch_size=3) for rank in range(2)]
    assert [lists(loader) for loader in ranks] == [[[0, 1, 2], [6, 7]], [[3, 4, 5], [8, 0]]]
    assert lists(ranks[0]()) == list(ranks[0].batch_sampler) == [[0, 1, 2], [6, 7]] and len(ranks[0]) == 2
    assert lists(sampled(range(9), 2, 1, batch_size=3, drop_last=True)) == [[3, 4, 5]]
    assert lists(sampled(range(2), batch_size=3, drop_last=True)) == lists(sampled([], batch_size=3)) == []


@pytest.mark.filterwarnings("error:.*repeat")
def test_a_shuffled_pass_advances_the_epoch_even_when_abandoned():
    loader = sampled(range(8), batch_size=2, shuffle=True)
    orders = [np.random.RandomState(epoch).permutation(8).reshape(4, 2).tolist() for epoch in range(8)]
    assert [lists(loader), lists(loader)] == orders[:2]
    assert lists(itertools.islice(loader, 3)) == orders[2][:3]
    assert lists(loader) == orders[3]
    loader.batch_sampler.set_epoch(7)
    assert lists(loader) == orders[7] and loader.batch_sampler.epoch == 8


def test_the_reference_file_is_matched(reference):
    for case in reference["DistributedDataLoader"]:
        options = {name: case[name] for name in ("batch_size", "shuffle", "drop_last")}
        for rank, expected in enumerate(case["per_rank"]):
            loader = sampled(range(case["n"]), case["world"], rank, **options)
            loader.batch_sampler.set_epoch(case["epoch"])
            assert (len(loader), lists(loader)) == (case["len"], expected)
    for case in reference["DistributedDataLoaderFromGenerator"]:
        options = {name: case[name] for name in ("batch_size", "acc_steps")}
        loader = generated(Triples(case["n"]), case["worlds"], case["ranks"], **options)
        assert loader.steps == case["steps"]
        assert lists(loader) == case["batches"][: case["steps"] * case["acc_steps"]]


def test_samples_are_collated_as_paddle_does():
    data = [{"pair": [i, np.full(2, i)], "name": f"n{i}"} for i in range(2)]
    assert lists(sampled(data, batch_size=2)) == [{"pair": [[0, 1], [[0, 0], [1, 1]]], "name": ["n0", "n1"]}]
    [batch] = sampled(Triples(2), batch_size=2)
    assert isinstance(batch, list) and lists(batch) == [[0, 1], [100, 101], [200, 201]]
    assert lists(sampled(range(4), batch_size=2, collate_fn=lambda ids: np.array(ids) * 2)) == [[0, 2], [4, 6]]


def test_without_a_batch_size_each_item_is_a_batch():
    items = [(np.arange(4) + 4 * i,) for i in range(2)]
    assert lists(sampled(items, 2, 1, batch_size=None)) == [[[0, 1, 2, 3]], [[4, 5, 6, 7]]]
    assert lists(generated(items, [2], [1], batch_size=None)) == [[[2, 3]], [[6, 7]]]
    assert generated(items, batch_size=None).index_sampler == [0, 1]


def test_empty_lists_mean_the_detected_topology(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ID", "1")
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    assert lists(DistributedDataLoader(range(4), batch_size=2)) == [[2, 3]]


def test_steps_per_epoch_shortens_or_lengthens_a_loop():
    for steps, expected in [(1, [[0, 1]]), (3, [[0, 1], [2, 3], [0, 1]]), (-1, [[0, 1], [2, 3]])]:
        loader = sampled(range(4), batch_size=2, steps_per_epoch=steps)
        assert len(loader) == len(expected) and lists(loader) == lists(loader) == expected
        loader = generated(range(4), batch_size=2, steps_per_epoch=steps)
        assert loader.steps == len(expected) and lists(loader) == lists(loader) == [[batch] for batch in expected]
    with pytest.raises(fl.ConfigError, match="gives no batch"):
        list(generated(range(1), batch_size=2, steps_per_epoch=3))


def test_worker_processes_are_initialised_and_give_the_same_batches():
    class Marked:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return index, int(os.environ["PADDLE_TEST_WORKER"]), os.getpid()

    def mark(worker):
        os.environ["PADDLE_TEST_WORKER"] = str(worker + 10)

    batches = lists(sampled(Marked(), 2, 1, batch_size=2, shuffle=True, num_workers=2, worker_init_fn=mark))
    assert [ids for ids, _, _ in batches] == lists(sampled(range(8), 2, 1, batch_size=2, shuffle=True))
    assert {mark for _, marks, _ in batches for mark in marks} <= {10, 11}
    assert os.getpid() not in {pid for _, _, pids in batches for pid in pids}


def test_a_timeout_names_the_sample():
    class Stuck:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            time.sleep(60 * (index == 1))
            return index

    with pytest.raises(fl.WorkerError, match="sample 1"):
        list(sampled(Stuck(), batch_size=2, num_workers=1, timeout=0.5))


@pytest.mark.parametrize("options", [{}, {"capacity": 4}, {"use_multiprocess": True}])
def test_each_field_is_cut_by_its_own_world(options):
    loader = generated(Triples(9), [4, 2, 1], [3, 0, 0], batch_size=4, **options)
    expected = [[[3], [100, 101], [200, 201, 202, 203]], [[7], [104, 105], [204, 205, 206, 207]]]
    assert lists(loader) == lists(loader) == expected
    assert list(loader.index_sampler) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_rank_reads_only_the_rows_that_it_keeps():
    for rank in range(8):
        data = Triples(32)
        list(generated(data, [8] * 3, [rank] * 3, batch_size=16))
        assert data.read == [2 * rank, 2 * rank + 1, 16 + 2 * rank, 17 + 2 * rank]
    data = Triples(8)
    list(generated(data, [4, 4, 8], [0, 3, 3], batch_size=8))
    assert data.read == [0, 1, 3, 6, 7]


def test_a_step_is_acc_steps_batches():
    loader = generated(range(11), batch_size=2, acc_steps=2)
    assert loader.steps == 2 and lists(loader) == [[[0, 1]], [[2, 3]], [[4, 5]], [[6, 7]]]
    assert lists(next(iter(loader))) == [[0, 1]] and lists(next(loader)) == [[2, 3]]


def test_an_iterable_dataset_runs_to_its_end():
    loader = generated(Stream(6), [2, 1, 2], [1, 0, 0], batch_size=4, drop_last=False)
    assert loader.steps is None and next(iter(loader.index_sampler)) == [None] * 4
    assert lists(loader) == lists(loader) == [[[2, 3], [100, 101, 102, 103], [200, 201]], [[5], [104, 105], [204]]]
    assert len(list(generated(Stream(6), batch_size=4))) == 1


def test_a_short_last_batch_is_cut_by_its_own_size():
    loader = generated(Triples(6), [2] * 3, [1] * 3, batch_size=4, drop_last=False, steps_per_epoch=2)
    assert lists(loader) == [[[2, 3], [102, 103], [202, 203]], [[5], [105], [205]]]


def test_split_data_false_skips_the_cut():
    loader = generated(Triples(2), [2] * 3, [1] * 3, batch_size=2, split_data=False)
    assert lists(loader) == [[[0, 1], [100, 101], [200, 201]]]


def test_a_collate_function_sees_the_whole_batch_before_the_cut():
    def centred(samples):
        return [np.array(samples) - np.mean(samples)]

    assert lists(generated(range(4), [2], [1], batch_size=4, collate_fn=centred)) == [[[0.5, 1.5]]]


def test_dict_samples_follow_the_feed_list_or_else_their_own_order():
    data = [{"x": [i, i], "y": -i} for i in range(2)]
    assert lists(generated(data, [2, 1], [1, 0], batch_size=2)) == [[[[1, 1]], [0, -1]]]
    assert lists(generated(data, [2, 1], [1, 0], batch_size=2, feed_list=feeds("y", "x"))) == [[[-1], [[0, 0], [1, 1]]]]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_dicts_in_differing_orders_are_never_mixed_up(batch_size):
    data = [{"x": 1, "y": 10}, {"y": 20, "x": 2}]
    with pytest.raises(fl.ConfigError, match=r"\['x', 'y'\].*\['y', 'x'\].*feed_list"):
        list(generated(data, batch_size=batch_size))
    batches = lists(generated(data, batch_size=batch_size, feed_list=feeds("x", "y")))
    assert np.concatenate(batches, axis=1).tolist() == [[1, 2], [10, 20]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sampled(range(4), 2, 2), r"data_parallel_rank\[0\]=2 is outside a world of 2"),
        (lambda: generated(Triples(4), [2, 2, 1], [0, 0, 1]), r"data_parallel_rank\[2\]=1"),
        (lambda: generated(Triples(4), [2, 2], [0]), "equally long"),
        (lambda: DistributedDataLoader(range(4), data_parallel_world_size=2, data_parallel_rank=1), "must be lists"),
        (lambda: generated(Triples(8), [1, 3, 1], [0] * 3, batch_size=4), "field 1 has 4 rows, which do not divide"),
        (lambda: generated(Triples(4), [1], [0], feed_list=feeds("x", "y")), "feed_list has 2 entries"),
        (lambda: list(generated(Triples(4), [2], [0], batch_size=2)), "3 fields"),
        (lambda: list(generated(Stream(5), [2] * 3, [1] * 3, batch_size=4, drop_last=False)), "1 rows, which do not"),
        (lambda: sampled(Stream(4)), "batch_size=None"),
        (lambda: sampled(range(4), batch_size=0), "batch_size=0"),
        (lambda: sampled(range(4), places=["gpu:0", "gpu:1"]), "several devices"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(make, message):
    with pytest.raises(fl.ConfigError, match=message):
        make()


def test_batches_are_numpy_where_paddle_is_not_imported():
    code = """
import sys, numpy
from feedline.compat import DistributedDataLoader, DistributedDataLoaderFromGenerator
for kind in DistributedDataLoader, DistributedDataLoaderFromGenerator:
    assert type(next(iter(kind([(1,), (2,)], batch_size=2)))[0]) is numpy.ndarray
assert "paddle" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
