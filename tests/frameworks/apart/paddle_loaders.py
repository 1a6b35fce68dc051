import functools

import numpy as np
import paddle
import pytest

import feedline as fl
from tests.compat.test_paddle import Stream, Triples, generated, lists, sampled


def test_the_order_is_that_of_paddles_own_sampler():
    rng = np.random.default_rng(0)
    for _ in range(60):
        size, world, batch = (int(value) for value in rng.integers(1, [30, 6, 6]))
        rank, shuffle, drop_last = int(rng.integers(world)), bool(rng.integers(2)), bool(rng.integers(2))
        theirs = paddle.io.DistributedBatchSampler(range(size), batch, world, rank, shuffle, drop_last)
        ours = sampled(range(size), world, rank, batch_size=batch, shuffle=shuffle, drop_last=drop_last)
        assert len(ours) == len(theirs)
        assert [lists(ours), lists(ours)] == [list(theirs), list(theirs)]


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(sampled, world=2, rank=1, batch_size=8, shuffle=True, places=["cpu"]),
        functools.partial(generated, worlds=[2, 2], ranks=[1, 1], batch_size=16),
    ],
)
def test_both_loaders_feed_a_paddle_training_step(make):
    x = np.random.default_rng(0).normal(size=(128, 3)).astype(np.float32)
    loader = make(paddle.io.TensorDataset([paddle.to_tensor(x), paddle.to_tensor(x.sum(axis=1, keepdims=True))]))
    model = paddle.nn.Linear(3, 1)
    optimizer = paddle.optimizer.SGD(0.2, parameters=model.parameters())
    for _ in range(5):
        for inputs, targets in loader:
            assert isinstance(inputs, paddle.Tensor) and inputs.shape == [8, 3]
            paddle.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            optimizer.clear_grad()
    np.testing.assert_allclose(model.weight.numpy(), 1, atol=0.01)


def test_paddles_iterable_dataset_is_read_as_a_stream():
    class Counting(Stream, paddle.io.IterableDataset):
        pass

    assert lists(generated(Counting(2), batch_size=2)) == [[[0, 1], [100, 101], [200, 201]]]


def test_a_static_program_is_fed_by_name():
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program()):
            inputs = [paddle.static.data(name, [None], "int64") for name in "abc"]
            total, executor = inputs[0] + inputs[2], paddle.static.Executor(paddle.CPUPlace())
            loader = sampled(Triples(4), batch_size=2, feed_list=inputs, return_list=False)
            totals = [executor.run(feed=feed, fetch_list=[total])[0].tolist() for [feed] in loader]
        with pytest.raises(fl.ConfigError, match="dynamic mode"):
            fl.Loader(range(4), 2, output="paddle")
    finally:
        paddle.disable_static()
    assert totals == [[200, 202], [204, 206]]


def test_worker_processes_read_samples_that_are_paddle_tensors():
    batches = list(sampled(paddle.io.TensorDataset([paddle.arange(4)]), batch_size=2, num_workers=1, timeout=60))
    assert isinstance(batches[0][0], paddle.Tensor) and lists(batches) == [[[0, 1]], [[2, 3]]]
