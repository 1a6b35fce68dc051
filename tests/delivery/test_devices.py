"""Torch's devices without a GPU: `meta`, and the CUDA path with `meta` as its device and stand-ins for streams."""

import collections
import contextlib
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from feedline.delivery import _torch
from tests.delivery.odd_batches import Graph, OddBatches
from tests.delivery.outputs import delivered

torch = pytest.importorskip("torch")


class TestOnMeta(OddBatches):
    @pytest.fixture
    def device(self):
        return "meta"


class TestTheCudaPath(OddBatches):
    @pytest.fixture
    def device(self, monkeypatch):
        self.recorded, self.pinned, empty_like = [], [], torch.empty_like
        stream = types.SimpleNamespace(device="meta", record_event=object, wait_event=lambda event: None)
        stand_ins = {"Stream": lambda: stream, "current_stream": lambda device: stream}
        for name, value in (stand_ins | dict.fromkeys(["device", "stream"], contextlib.nullcontext)).items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch.version, "cuda", None)

        def unpinned_like(like, pin_memory=False, **options):
            self.pinned += [like] * pin_memory
            return empty_like(like, **options)

        monkeypatch.setattr(torch, "empty_like", unpinned_like)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, _: self.recorded.append(tensor.shape))
        monkeypatch.setattr(_torch, "_DeviceDelivery", _torch._CudaDelivery)
        return "meta"

    def test_all_of_a_batchs_device_memory_is_held_for_the_trainers_stream(self, device):
        class Native(Graph):
            def record_stream(graph, stream):
                self.recorded.append(())

        packed = torch.nn.utils.rnn.pack_sequence([torch.ones(6)])
        batch = [torch.ones(7), Graph(), Native(), packed, torch.eye(4).to_sparse(), "text"]
        sparse = delivered(batch, output="torch", device=device)[4]
        parts = [sparse._indices().shape, sparse._values().shape]
        assert set(self.recorded) == {(7,), (2, 3), (), (6,), *parts}
        assert [tensor.shape for tensor in self.pinned] == [(7,)]


def test_a_mapping_whose_to_skips_nested_values_moves_field_by_field():
    class Encoding(collections.UserDict):
        def to(self, device):
            return self

    moved = delivered(Encoding(masks=[torch.ones(2), torch.ones(3)]), output="torch", device="meta")
    assert [mask.device.type for mask in moved["masks"]] == ["meta", "meta"]


def test_the_mover_leaves_later_threads_their_count():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert delivered(Graph(), output="torch", device="meta").threads == 1
        with ThreadPoolExecutor() as later:
            assert later.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(before)
