"""Batches on their way back from workers."""

import asyncio
import gc
import os
import random
import time

import numpy as np
import psutil
import pytest

import feedline as fl
from tests.workers.helpers import eventually


def images(count=400):
    return fl.from_sequence(range(count)).map(lambda i: {"image": np.full((100, 100), i, np.float32), "label": i})


def shared_buffers():
    with open("/proc/self/maps") as maps:
        return maps.read().count("memfd:feedline")


on_linux = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="reads Linux's /proc")


@pytest.mark.parametrize("options", [{"backend": "process"}, {"backend": "thread"}, {"workers": 0}], ids=str)
def test_any_view_that_the_caller_keeps_is_never_overwritten(options):
    chance, kept = random.Random(0), {}
    views = [lambda a: a, lambda a: a[1, 5:], lambda a: a.T, lambda a: memoryview(a), lambda a: a.view(np.int32)]
    with fl.Loader(images(1400), 2, **{"workers": 2, **options}) as loader:
        for step, batch in enumerate(loader):
            assert batch["image"].flags.writeable and batch["label"].flags.writeable
            if chance.random() < 0.1:
                view = chance.choice(views)(batch["image"])
                kept[step] = (view, np.array(view))
    for view, copy in kept.values():
        np.testing.assert_array_equal(view, copy)


@on_linux
def test_keeping_a_small_field_pins_no_buffer_and_keeping_a_batch_no_descriptor():
    gc.collect()
    me, before = psutil.Process(), shared_buffers()
    with fl.Loader(images(), 2, workers=2, prefetch=2) as loader:
        labels = [batch["label"] for batch in loader]
        assert shared_buffers() - before < 20
        descriptors = me.num_fds()
        batches = list(loader)
        assert me.num_fds() <= descriptors + 2
    assert [batch["image"][1, 0, 0] for batch in batches] == [label[1] for label in labels]
    del batches, loader
    gc.collect()
    eventually(lambda: shared_buffers() <= before)


@on_linux
def test_buffers_are_given_back_once_the_caller_lets_go_of_many():
    gc.collect()
    before = shared_buffers()
    with fl.Loader(images(), 2, workers=1, prefetch=2) as loader:
        kept = list(loader)
        assert shared_buffers() - before >= len(kept)
        del kept
        assert sum(1 for _ in loader) == 200
        assert shared_buffers() - before < 20


def test_batches_arrive_on_systems_without_memfd(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with fl.Loader(images(8), 2, workers=1, worker_init=lambda _: vars(os).pop("memfd_create", None)) as loader:
        assert [batch["image"][1, -1, -1] for batch in list(loader)] == [1, 3, 5, 7]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_that_drops_a_batch_does_not_free_it():
    with fl.Loader(images(), 2, workers=1) as loader:
        batches = iter(loader)
        held = next(batches)
        if (child := os.fork()) == 0:
            try:
                del held
                loader.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert sum(1 for _ in batches) == 199
        assert held["image"][:, 0, 0].tolist() == [0, 1]


def test_whatever_a_collate_function_returns_arrives_intact():
    def collate(samples):
        chance, batch = np.random.default_rng(samples[0]), {}
        for size in (0, 3, 150):
            block = chance.random((size, 7, 5, 9))
            batch[size] = [
                *(block, np.asfortranarray(block), block.transpose(0, 3, 1, 2), block[::-1, ::2], block.astype(">f4")),
                *(block > 0.5, block.astype("U5"), (block * 99).astype("i8").view("M8[s]"), block.astype(object)),
                *(block.view([("a", "u4"), ("b", "i4")]), np.broadcast_to(block[:1], (size, 7, 5, 9))),
                np.frombuffer(block.tobytes()),
            ]
        return batch | {1: [np.array(3.5), np.array([chance.bytes(200_000)], object)]}

    with fl.Loader(range(4), 1, workers=1, backend="process", collate=collate) as loader:
        for index, batch in enumerate(list(loader)):
            for name, arrays in collate([index]).items():
                for got, sent in zip(batch[name], arrays, strict=True):
                    assert (got.dtype, got.shape, got.flags.writeable) == (sent.dtype, sent.shape, True)
                    assert np.array_equal(got, sent)
            assert batch[150][2].transpose(0, 2, 3, 1).flags.c_contiguous


def test_tensors_arrive_with_their_type_and_layout():
    torch = pytest.importorskip("torch")
    epoch = torch.zeros(1).share_memory_()

    class Boxes(torch.Tensor):
        pass

    def collate(samples):
        epoch.add_(1)
        boxes = torch.ones(5000, 4).as_subclass(Boxes)
        boxes.format = "xyxy"
        block = torch.arange(2 * 3 * 80 * 80).reshape(2, 3, 80, 80).float() + samples[0]
        tensors = [block, block.bfloat16(), block.contiguous(memory_format=torch.channels_last), block[0, 0, 0] > 9]
        return [
            *tensors,
            boxes,
            torch.tensor(2),
            torch.empty(0, 3),
            torch.ones(2, requires_grad=True),
        ], torch.get_num_threads()

    with fl.Loader(range(6), 1, workers=2, backend="process", collate=collate, output="torch") as loader:
        batches = list(loader)
    assert epoch.item() > 0
    for index, (tensors, threads) in enumerate(batches):
        assert threads == 1
        for got, sent in zip(tensors, collate([index])[0], strict=True):
            assert torch.equal(got, sent)
            assert (type(got), got.dtype, got.requires_grad) == (type(sent), sent.dtype, sent.requires_grad)
            assert vars(got) == vars(sent)
        assert tensors[2].is_contiguous(memory_format=torch.channels_last)


def test_stream_items_larger_than_a_socket_buffer_reach_the_workers():
    items = [np.full(300_000, i) for i in range(6)]
    with fl.Loader(fl.from_iterable(items).map(lambda x: x.sum()), 1, workers=2, backend="process") as loader:
        assert [batch[0] for batch in loader] == [300_000 * i for i in range(6)]


def gated(gate):
    def wait(x):
        while not gate.exists():
            time.sleep(0.01)
        return x

    return fl.from_sequence(range(4)).map(wait)


@pytest.mark.parametrize("backend", ["process", "thread"])
def test_poll_does_not_wait_for_a_batch(backend, tmp_path):
    with fl.Loader(gated(tmp_path / "open"), 2, workers=1, backend=backend) as loader:
        batches = iter(loader)
        with pytest.raises(fl.NotReady):
            batches.poll()
        (tmp_path / "open").touch()

        def polled():
            try:
                return batches.poll().tolist()
            except fl.NotReady:
                return None

        assert [eventually(polled), eventually(polled)] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("backend", ["process", "thread"])
def test_async_for_leaves_the_event_loop_free_and_a_cancelled_wait_loses_nothing(backend, tmp_path):
    async def consume(loader):
        batches = aiter(loader)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(batches), 0.05)
        asyncio.get_running_loop().call_later(0.05, (tmp_path / "open").touch)
        return [batch.tolist() async for batch in batches]

    with fl.Loader(gated(tmp_path / "open"), 2, workers=1, backend=backend, timeout=20) as loader:
        assert asyncio.run(consume(loader)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("backend", ["process", "thread"])
def test_workers_load_the_next_epoch_before_it_is_asked_for(backend, tmp_path):
    def note(x):
        with (tmp_path / "log").open("a") as file:
            file.write("x")
        return x

    with fl.Loader(fl.from_sequence(range(3)).map(note), 1, workers=2, backend=backend) as loader:
        assert len(list(loader)) == 3
        eventually(lambda: len((tmp_path / "log").read_text()) >= 5)
