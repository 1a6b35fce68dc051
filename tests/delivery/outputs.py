"""What every `output` must do. A subclass of `EveryOutput` supplies the fixture `output`."""

import collections
import dataclasses

import numpy as np
import pytest

import feedline as fl

TYPES = {"numpy": "ndarray", "jax": "Array"}
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    corner: object


def rows(count=10):
    return fl.from_sequence([{"id": i, "x": np.full(4, i, np.float32), "name": f"n{i}"} for i in range(count)])


def load(data, batch, **options):
    with fl.Loader(data, global_batch_size=batch, backend="thread", workers=1, **options) as loader:
        return list(loader)


def delivered(batch, **options):
    """What the trainer gets when collation gives `batch`."""
    return next(iter(fl.Loader([0], 1, collate=lambda _: batch, workers=0, **options)))


class EveryOutput:
    def test_every_output_keeps_the_structure_and_converts_only_numbers(self, output):
        framework = pytest.importorskip(output)
        kind = getattr(framework, TYPES.get(output, "Tensor"))
        one = np.arange(3, dtype=np.float32)
        text = np.array(["a", "b"])
        batch = delivered({"pair": Pair(one, Box(one)), "list": [one], "names": ["a"], "text": text}, output=output)
        for leaf in (batch["pair"].left, batch["pair"].right.corner, batch["list"][0]):
            assert isinstance(leaf, kind) and leaf.tolist() == [0, 1, 2]
        assert batch["names"] == ["a"] and batch["text"].tolist() == ["a", "b"]

    @pytest.mark.filterwarnings("error::UserWarning")
    def test_awkward_arrays_keep_their_values(self, output):
        arrays = {
            "read_only": np.frombuffer(b"\1\2\3", np.uint8),
            "reversed": np.arange(3, dtype=np.int32)[::-1],
            "strided": np.arange(6, dtype=np.float32).reshape(2, 3).T,
            "big_endian": np.array([1, 258], ">i4"),
            "tokens": np.array([1, 50256, 65535], np.uint16),
            "unsigned": np.array([7, 2**31 + 1], np.uint32),
            "mask": np.array([True, False]),
            "empty": np.zeros((0, 3), np.float32),
            "scalar": np.float32(1.5),
        }
        batch = delivered(arrays, output=output)
        for name, array in arrays.items():
            assert batch[name].tolist() == array.tolist() and tuple(batch[name].shape) == array.shape, name

    def test_samples_that_are_torch_tensors_reach_every_output(self, output):
        torch = pytest.importorskip("torch")
        pytest.importorskip("ml_dtypes")
        framework = pytest.importorskip(output)
        samples = [(torch.tensor([i, i]), torch.tensor(i / 2, dtype=torch.bfloat16)) for i in range(2)]
        [(whole, half)] = load(samples, 2, output=output)
        assert isinstance(whole, getattr(framework, TYPES.get(output, "Tensor")))
        assert whole.tolist() == [[0, 0], [1, 1]]
        assert "bfloat16" in str(half.dtype) and [float(value) for value in half] == [0, 0.5]

    def test_a_device_list_gets_balanced_shards(self, output):
        steps = load(rows(10), 8, output=output, device=["cpu"] * 3)
        expected = [[[0, 1, 2], [3, 4, 5], [6, 7]], [[8], [9], []]]
        assert [[shard["id"].tolist() for shard in step] for step in steps] == expected
        for step in steps:
            for shard in step:
                assert shard["name"] == [f"n{i}" for i in shard["id"].tolist()]
                assert tuple(shard["x"].shape) == (len(shard["name"]), 4)
