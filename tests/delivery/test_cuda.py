"""What only a real GPU can show. `make test-gpu` runs this."""

import threading

import numpy as np
import pytest

import feedline as fl
from tests.delivery.odd_batches import OddBatches
from tests.delivery.outputs import load, rows

torch = pytest.importorskip("torch")
cuda = torch.cuda
pytestmark = pytest.mark.skipif(not cuda.is_available(), reason="needs a GPU")


class TestOnCuda(OddBatches):
    @pytest.fixture
    def device(self):
        return "cuda"


def test_cuda_batches_are_not_overwritten_under_a_trainer_that_lags():
    data = fl.from_sequence(range(256)).map(lambda i: np.full(1 << 16, i, np.int32))
    busy = torch.ones(4096, 4096, device="cuda")
    ranges = []
    with fl.Loader(data, 4, output="torch", device="cuda", workers=2, backend="thread") as loader:
        for batch in loader:
            busy @ busy  # Queued first, so that the kernels below read the batch long after the loop has dropped it.
            ranges.append(torch.stack([batch.amin(1), batch.amax(1)]))
    assert torch.cat(ranges, dim=1).tolist() == [list(range(256))] * 2


def test_cuda_buffers_are_reused():
    data = fl.from_arrays(x=np.zeros((64, 1 << 16), np.float32)).repeat()
    with fl.Loader(data, 4, output="torch", device="cuda", steps_per_epoch=500) as loader:
        before = cuda.memory_reserved(), cuda.host_memory_stats().get("num_host_alloc", 0)
        for batch in loader:
            assert batch["x"].is_cuda
            cuda.synchronize()
    assert cuda.memory_reserved() - before[0] < 64 << 20
    assert cuda.host_memory_stats()["num_host_alloc"] - before[1] < 16


def test_cuda_shards_go_to_their_own_gpus():
    devices = list(range(cuda.device_count()))
    [step] = load(rows(2 * len(devices)), 2 * len(devices), output="torch", device=devices)
    assert [(shard["id"].device.index, shard["id"].tolist()) for shard in step] == [
        (index, [2 * index, 2 * index + 1]) for index in devices
    ]


def test_sparse_batches_are_not_overwritten_under_a_trainer_that_lags():
    busy, sums = torch.ones(4096, 4096, device="cuda"), []
    options = {"collate": lambda ids: torch.full((1 << 16,), ids[0]).to_sparse(), "backend": "thread", "workers": 2}
    with fl.Loader(range(1, 65), 1, output="torch", device="cuda", seed_globals=False, **options) as loader:
        for batch in loader:
            busy @ busy
            sums.append(batch._values().sum())
    assert torch.stack(sums).tolist() == [value << 16 for value in range(1, 65)]


def test_the_drop_in_pins_tensors():
    loader = fl.torch.DataLoader(torch.zeros(8, 1 << 16), 4, num_workers=1, pin_memory=True)
    assert [batch.is_pinned() for batch in loader] == [True, True]


capturing, allocated = threading.Event(), threading.Event()


class AllocatesInTheCapture:
    """The second batch asks the driver for new memory while the trainer captures."""

    def __init__(self, ids):
        self.id = int(ids[0])

    def to(self, device):
        if self.id == 1:
            capturing.wait(60)
            try:
                size = 1 << (29 if device == "cpu" else 28)  # no block that the other test left in the cache fits
                self.memory = torch.empty(size, dtype=torch.uint8, pin_memory=True).to(device, non_blocking=True)
            finally:
                allocated.set()
        return self

    def pin_memory(self):
        return self.to("cpu")


@pytest.mark.parametrize("drop_in", [False, True])
def test_a_graph_can_be_captured_while_the_loader_allocates(drop_in):
    capturing.clear()
    allocated.clear()
    if drop_in:
        loader = fl.torch.DataLoader(range(2), 1, num_workers=1, pin_memory=True, collate_fn=AllocatesInTheCapture)
    else:
        options = {"collate": AllocatesInTheCapture, "backend": "thread", "seed_globals": False}
        loader = fl.Loader(range(2), 1, output="torch", device="cuda", **options)
    batches, graph, count = iter(loader), cuda.CUDAGraph(), torch.zeros((), device="cuda").add_(1)
    next(batches)
    with cuda.graph(graph):
        count.add_(1)
        capturing.set()
        assert allocated.wait(60)
    graph.replay()
    assert (count.item(), next(batches).id) == (2, 1)
