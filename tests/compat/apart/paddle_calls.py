"""Paddle's two loaders, made by the only code in Paddle that makes them: its `Engine` and its tuner."""

import importlib

import numpy as np
import paddle
import pytest
from paddle.distributed.auto_parallel.static import cluster, dist_loader, engine

from feedline import compat

profiler = importlib.import_module("paddle.distributed.auto_parallel.static.tuner.profiler")  # a function hides it
ROWS = np.random.default_rng(0).normal(size=(22, 3)).astype(np.float32)


class Samples(paddle.io.Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return self.make(ROWS[index], ROWS[index].sum(keepdims=True))


class Sum(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(3, 1, weight_attr=paddle.nn.initializer.Constant(0.1))

    def forward(self, first, second=0.0):
        return self.linear(first + second)


def squared_error(output, target):
    return ((output - target.astype("float32").reshape([-1, 1])) ** 2).mean()


def results(data, split):
    """What each of the four entry points of an `Engine` that read data gives."""
    paddle.disable_static()
    model, machine = Sum(), cluster.Cluster()
    machine.gen_default_config_cluster(node_count=1, device_count=1)  # it would ask a GPU
    trainer = engine.Engine(
        model, squared_error, paddle.optimizer.SGD(0.05, parameters=model.parameters()), cluster=machine
    )
    history = trainer.fit(data, split, batch_size=4, epochs=2, valid_data=data, valid_sample_split=split, verbose=0)
    found = {"fit": history.history["loss"] + history.history["val_loss"]}
    found["evaluate"] = trainer.evaluate(data, split, batch_size=4, verbose=0)["loss"]
    found["predict"] = trainer.predict(data, split, batch_size=4, verbose=0)
    loader = trainer.dataloader(data, batch_size=4, shuffle=True, sample_split=split, mode="train")
    trainer.prepare(mode="train")
    found["run"] = [trainer.run(batch, mode="train")["loss"] for _ in range(2) for batch in loader]
    return {name: np.array(value).tolist() for name, value in found.items()}


@pytest.mark.parametrize(
    ("make", "split"),
    [
        (lambda x, y: (x, y), None),
        (lambda x, y: (x, float(y[0])), None),
        (lambda x, y: (x, 2 * x, y), 2),
        (lambda x, y: ((x, 2 * x), y), None),
    ],
    ids=["arrays", "number", "split", "nested"],
)
def test_an_engine_gives_the_results_that_it_gives_with_its_own_loader(monkeypatch, make, split):
    monkeypatch.setattr(paddle.device, "synchronize", lambda: None)  # it refuses a CPU
    expected = results(Samples(make), split)
    monkeypatch.setattr(engine, "DistributedDataLoader", compat.DistributedDataLoader)
    assert results(Samples(make), split) == expected
    assert len(expected["run"]) == 10 and expected["fit"][1] < expected["fit"][0]


def test_the_tuners_arguments_give_the_batches_that_its_own_loader_feeds(monkeypatch):
    data = Samples(lambda x, y: (x, y))
    vars(data).update(input_names=["x", "y"], batch_size=4, dp_world_size=[2, 1], dp_rank=[1, 0])
    monkeypatch.setattr(paddle.static, "cuda_places", lambda: [paddle.CPUPlace()] * 2)
    paddle.enable_static()
    paddle.set_flags({"FLAGS_enable_pir_in_executor": False})  # an Engine sets it, and it cannot run the original

    def made_by_the_tuner(kind):
        monkeypatch.setattr(profiler, "DistributedDataLoaderFromGenerator", kind)
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            copies = [paddle.assign(paddle.static.data(name, [None, width])) for name, width in [("x", 3), ("y", 1)]]
        loader, executor = profiler.create_dataloader(main, startup, {"dataset": data}), paddle.static.Executor()
        executor.run(startup)
        feeds = (batch and dict(zip("xy", batch, strict=True)) for batch in loader)
        return [[field.tolist() for field in executor.run(main, feed, copies)] for feed in feeds]

    expected = made_by_the_tuner(dist_loader.DistributedDataLoaderFromGenerator)
    assert made_by_the_tuner(compat.DistributedDataLoaderFromGenerator) == expected
    assert len(expected) == 5 and expected[0][0] == ROWS[2:4].tolist()
