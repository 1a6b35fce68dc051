"""JAX and Paddle are tested in tests/frameworks/apart."""

import sys

import numpy as np
import pytest

import feedline as fl
from tests.delivery.outputs import EveryOutput, delivered, load, rows


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class TestNumpyAndTorch(EveryOutput):
    @pytest.fixture(params=["numpy", "torch"])
    def output(self, request):
        pytest.importorskip(request.param)
        return request.param


def test_torch_output_shares_the_arrays_memory(torch):
    array = np.arange(4)
    assert delivered(array, output="torch", device="cpu").data_ptr() == array.ctypes.data


def test_a_torch_device_gets_tensors_and_objects_that_can_move(torch):
    class Graph:
        def to(self, device):
            return f"graph on {device}"

    batch = delivered({"x": np.zeros((2, 3)), "graph": Graph()}, output="torch", device="meta")
    assert batch["x"].device.type == "meta" and batch["x"].shape == (2, 3) and batch["graph"] == "graph on meta"


def test_a_device_list_tells_a_list_of_rows_from_a_list_of_fields():
    def collate(ids):
        return {"boxes": [np.zeros((i, 4)) for i in ids], "fields": [np.array(ids), np.array(ids) * 2], "kind": "a"}

    [[first, second]] = load(range(4), 4, collate=collate, device=["cpu", "cpu"])
    assert [[len(boxes) for boxes in shard["boxes"]] for shard in (first, second)] == [[0, 1], [2, 3]]
    assert [field.tolist() for field in second["fields"]] == [[2, 3], [4, 6]]
    assert first["kind"] == second["kind"] == "a"


def test_a_device_list_is_not_misled_by_sizes_that_coincide():
    def shards(collate, rows, batch):
        return load(range(rows), batch, collate=collate, device=["cpu", "cpu"])[-1]

    def images(ids):
        return [np.zeros((3, 5, 5 + i)) for i in ids]

    first, second = shards(lambda ids: {"images": images(ids)}, 3, 3)
    assert [image.shape for image in first["images"] + second["images"]] == [(3, 5, 5), (3, 5, 6), (3, 5, 7)]
    _, (last_images, labels) = shards(lambda ids: (tuple(images(ids)), tuple(ids)), 7, 4)
    assert [image.shape for image in last_images] == [(3, 5, 11)] and labels == (6,)
    _, (x, y, names) = shards(lambda ids: [np.array(ids), np.array(ids) * 2, [f"n{i}" for i in ids]], 3, 3)
    assert (x.tolist(), y.tolist(), names) == ([2], [4], ["n2"])
    _, second = shards(lambda ids: {"views": [np.array(ids), np.array(ids) * 2]}, 6, 4)
    assert [view.tolist() for view in second["views"]] == [[5], [10]]


def test_a_device_list_refuses_fields_that_differ_in_rows_unless_split_by_field():
    def collate(ids):
        return {"label": np.array(ids), "tokens": np.zeros((7, len(ids)))}

    with pytest.raises(fl.ConfigError, match=r"batch\['label'\] has 4, batch\['tokens'\] has 7"):
        load(range(4), 4, collate=collate, device=["cpu", "cpu"])
    mesh = fl.Mesh({"dp": 1, "tp": 2}, rank=1)
    [step] = load(rows(4), 4, mesh=mesh, split_by={"x": ("dp", "tp")}, device=["cpu", "cpu"])
    assert [(shard["id"].tolist(), shard["x"][:, 0].tolist()) for shard in step] == [([0, 1], [2]), ([2, 3], [3])]


@pytest.mark.parametrize(
    ("output", "device", "message"),
    [
        ("tensorflow", None, '"numpy", "torch", "jax" or "paddle"'),
        ("numpy", "cuda", 'add output="torch"'),
        ("torch", [], "list is empty"),
        ("torch", "gpu", "not a torch device"),
        ("torch", "cuda:99", "does not exist"),
        ("torch", ["cpu", 99], "does not exist"),
    ],
)
def test_a_bad_output_or_device_is_refused_at_once(output, device, message):
    if output != "tensorflow":
        pytest.importorskip(output)
    with pytest.raises(fl.ConfigError, match=message):
        fl.Loader(rows(), 2, output=output, device=device)


@pytest.mark.parametrize(("output", "package"), [("torch", "torch"), ("jax", "jax"), ("paddle", "paddlepaddle")])
def test_a_missing_framework_is_named_with_its_package(monkeypatch, output, package):
    monkeypatch.setitem(sys.modules, output, None)
    with pytest.raises(fl.ConfigError, match=f"pip install {package}"):
        fl.Loader(rows(), 2, output=output)
