import numpy as np
import paddle
import pytest

import feedline as fl
from tests.delivery.outputs import EveryOutput, delivered, load, rows


class TestPaddle(EveryOutput):
    @pytest.fixture
    def output(self):
        return "paddle"


def test_paddle_batches_train_a_model():
    x = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
    model = paddle.nn.Linear(3, 1)
    optimizer = paddle.optimizer.SGD(0.2, parameters=model.parameters())
    data = fl.from_arrays(x=x, y=x.sum(axis=1, keepdims=True)).shuffle().repeat(5)
    for batch in load(data, 8, output="paddle", device=paddle.CPUPlace()):
        paddle.nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()
        optimizer.step()
        optimizer.clear_grad()
    np.testing.assert_allclose(model.weight.numpy(), 1, atol=0.01)


def test_integers_that_paddle_would_wrap_are_refused():
    with pytest.raises(fl.ConfigError, match=str(2**63)):
        delivered(np.array([2**63], np.uint64), output="paddle")


def test_a_bad_device_is_refused_at_once():
    with pytest.raises(fl.ConfigError, match="Paddle cannot use"):
        fl.Loader(rows(), 2, output="paddle", device="gpu:99")
