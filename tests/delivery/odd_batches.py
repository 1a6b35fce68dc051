"""What every torch device must do with more than plain tensors. A subclass of `OddBatches` supplies `device`."""

import collections
import dataclasses
import threading

import numpy as np
import pytest

from tests.delivery.outputs import delivered

torch = pytest.importorskip("torch")


class Boxes(torch.Tensor):
    """As with torchvision's, the class and its attribute survive `to`, and few other operations."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def to(self, *arguments, **options):
        moved = super().to(*arguments, **options).as_subclass(Boxes)
        moved.canvas = self.canvas
        return moved


class Graph:
    """Moves in place, and notes where that ran."""

    def __init__(self):
        self.store = {"edges": [torch.ones(2, 3)]}

    def to(self, device):
        self.store = {"edges": [self.store["edges"][0].to(device)]}
        self.thread, self.threads = threading.current_thread(), torch.get_num_threads()


@dataclasses.dataclass
class Padded:
    tokens: object
    lengths: object

    def to(self, device):
        return Padded(self.tokens.to(device), self.lengths)


class Encoding(collections.UserDict):
    def to(self, device):
        return Encoding({name: value.to(device) for name, value in self.items()})


class OddBatches:
    def test_a_tensor_keeps_its_subclass(self, device):
        boxes = torch.ones(2, 4).as_subclass(Boxes)
        boxes.canvas = (8, 6)
        [moved] = delivered([boxes], output="torch", device=device)
        assert (type(moved), moved.canvas, moved.device.type) == (Boxes, (8, 6), device)

    def test_a_packed_sequence_moves_as_its_own_method_says(self, device):
        packed = torch.nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
        moved = delivered({"text": packed}, output="torch", device=device)["text"]
        assert type(moved) is type(packed) and moved.batch_sizes.tolist() == [2, 1]
        assert [part.device.type for part in moved] == [device, "cpu", device, device]

    def test_a_container_with_its_own_method_gets_tensors_and_then_moves_itself(self, device):
        batch = Padded(np.ones((2, 3)), np.array([3, 1])), Encoding(ids=np.ones(2))
        padded, encoding = delivered(batch, output="torch", device=device)
        assert [part.device.type for part in (padded.tokens, padded.lengths, encoding["ids"])] == [
            device,
            "cpu",
            device,
        ]

    def test_graphs_and_sparse_tensors_move_ahead_of_use_on_one_thread(self, device):
        threads = torch.get_num_threads()
        graph, sparse = delivered([Graph(), torch.eye(3).to_sparse()], output="torch", device=device)
        assert graph.store["edges"][0].device.type == sparse.device.type == device and sparse.is_sparse
        assert graph.thread is not threading.current_thread()
        assert (graph.threads, torch.get_num_threads()) == (1, threads)
