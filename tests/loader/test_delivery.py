import collections
import dataclasses
import os
import sys

import numpy as np
import pytest

import feedline as fl

# JAX reads this when it first looks for devices, which no test does while being collected.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    corner: object


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle")


@pytest.fixture
def cuda(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.cuda


def rows(count=10):
    return fl.from_sequence([{"id": i, "x": np.full(4, i, np.float32), "name": f"n{i}"} for i in range(count)])


def load(data, batch, **options):
    with fl.Loader(data, global_batch_size=batch, backend="thread", workers=1, **options) as loader:
        return list(loader)


def delivered(batch, **options):
    """What the trainer gets when collation gives `batch`."""
    return next(iter(fl.Loader([0], 1, collate=lambda _: batch, workers=0, **options)))


def sharding(jax, spec, **axes):
    devices = np.array(jax.devices()[:4]).reshape(*axes.values())
    return jax.sharding.NamedSharding(jax.sharding.Mesh(devices, tuple(axes)), jax.sharding.PartitionSpec(*spec))


@pytest.mark.parametrize("output", ["torch", "jax", "paddle"])
def test_every_output_keeps_the_structure_and_converts_only_numbers(output):
    framework = pytest.importorskip(output)
    kind = framework.Array if output == "jax" else framework.Tensor
    one = np.arange(3, dtype=np.float32)
    text = np.array(["a", "b"])
    batch = delivered({"pair": Pair(one, Box(one)), "list": [one], "names": ["a"], "text": text}, output=output)
    for leaf in (batch["pair"].left, batch["pair"].right.corner, batch["list"][0]):
        assert isinstance(leaf, kind) and leaf.tolist() == [0, 1, 2]
    assert batch["names"] == ["a"] and batch["text"].tolist() == ["a", "b"]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("output", ["torch", "jax", "paddle"])
def test_awkward_arrays_keep_their_values(output):
    pytest.importorskip(output)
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


@pytest.mark.parametrize("output", ["numpy", "torch", "jax", "paddle"])
def test_samples_that_are_torch_tensors_reach_every_output(torch, output):
    pytest.importorskip("ml_dtypes")
    framework = pytest.importorskip(output)
    samples = [(torch.tensor([i, i]), torch.tensor(i / 2, dtype=torch.bfloat16)) for i in range(2)]
    [(whole, half)] = load(samples, 2, output=output)
    assert isinstance(whole, getattr(framework, {"numpy": "ndarray", "jax": "Array"}.get(output, "Tensor")))
    assert whole.tolist() == [[0, 0], [1, 1]]
    assert "bfloat16" in str(half.dtype) and [float(value) for value in half] == [0, 0.5]


def test_torch_output_shares_the_arrays_memory(torch):
    array = np.arange(4)
    assert delivered(array, output="torch", device="cpu").data_ptr() == array.ctypes.data


def test_a_torch_device_gets_tensors_and_objects_that_can_move(torch):
    class Graph:
        def to(self, device):
            return f"graph on {device}"

    batch = delivered({"x": np.zeros((2, 3)), "graph": Graph()}, output="torch", device="meta")
    assert batch["x"].device.type == "meta" and batch["x"].shape == (2, 3) and batch["graph"] == "graph on meta"


def test_moving_batches_ahead_does_not_move_the_state(jax):
    def make():
        return fl.Loader(rows(40).shuffle(), 4, output="jax", device=jax.devices()[1], workers=1, backend="thread")

    with make() as loader, make() as resumed:
        batches = iter(loader)
        next(batches)
        resumed.load_state_dict(loader.state_dict())
        rest = [batch["id"].tolist() for batch in batches]
        assert len(rest) == 9 and [batch["id"].tolist() for batch in resumed] == rest


@pytest.mark.parametrize("output", ["numpy", "torch", "jax", "paddle"])
def test_a_device_list_gets_balanced_shards(output):
    pytest.importorskip(output)
    steps = load(rows(10), 8, output=output, device=["cpu"] * 3)
    expected = [[[0, 1, 2], [3, 4, 5], [6, 7]], [[8], [9], []]]
    assert [[shard["id"].tolist() for shard in step] for step in steps] == expected
    for step in steps:
        for shard in step:
            assert shard["name"] == [f"n{i}" for i in shard["id"].tolist()]
            assert tuple(shard["x"].shape) == (len(shard["name"]), 4)


def test_a_device_list_tells_a_list_of_rows_from_a_list_of_fields():
    def collate(ids):
        return {"boxes": [np.zeros((i, 4)) for i in ids], "fields": [np.array(ids), np.array(ids) * 2], "kind": "a"}

    [[first, second]] = load(range(4), 4, collate=collate, device=["cpu", "cpu"])
    assert [[len(boxes) for boxes in shard["boxes"]] for shard in (first, second)] == [[0, 1], [2, 3]]
    assert [field.tolist() for field in second["fields"]] == [[2, 3], [4, 6]]
    assert first["kind"] == second["kind"] == "a"


def test_each_shard_goes_to_its_own_device(jax):
    [step] = load(rows(4), 4, output="jax", device=[jax.devices()[2], "cpu:1"])
    assert [shard["x"].devices() for shard in step] == [{jax.devices()[2]}, {jax.devices()[1]}]


@pytest.mark.parametrize(
    ("spec", "axes", "piece"),
    [
        (["data"], {"data": 4}, (2, 4)),
        (["data"], {"model": 2, "data": 2}, (4, 4)),
        ([("data", "fsdp")], {"data": 2, "fsdp": 2}, (2, 4)),
        (["data", "model"], {"data": 2, "model": 2}, (4, 2)),
        ([], {"data": 4}, (8, 4)),
    ],
)
def test_a_sharding_gives_global_arrays_with_the_rows_of_one_device(jax, spec, axes, piece):
    target = sharding(jax, spec, **axes)
    batches = load(rows(19).shuffle(), 8, output="jax", device=target)
    plain = load(rows(19).shuffle(), 8)
    assert [batch["x"].tolist() for batch in batches] == [batch["x"].tolist() for batch in plain]
    assert [batch["name"] for batch in batches] == [batch["name"] for batch in plain]
    assert batches[0]["x"].sharding.is_equivalent_to(target, 2)
    assert {shard.data.shape for shard in batches[0]["x"].addressable_shards} == {piece}
    assert batches[-1]["id"].is_fully_replicated


def test_a_padded_tail_stays_sharded(jax):
    target = sharding(jax, ["data"], data=4)
    batch, info = load(rows(11), 8, output="jax", device=target, tail="pad", with_info=True)[-1]
    assert batch["id"].sharding == target
    assert np.asarray(batch["id"])[info.valid].tolist() == [8, 9, 10]


def test_what_a_sharding_cannot_hold_is_refused(jax):
    by_rows = sharding(jax, ["data"], data=4)
    with pytest.raises(fl.ConfigError, match="6"):
        load(rows(), 6, output="jax", device=by_rows)
    with pytest.raises(fl.ConfigError, match="keep the rows on each array's first axis"):
        load(range(8), 4, collate=lambda ids: np.array([ids]), output="jax", device=by_rows)
    with pytest.raises(fl.ConfigError, match=r"shape \(2, 3\) does not divide.*pad"):
        load(np.zeros((4, 3)), 2, output="jax", device=sharding(jax, ["data", "model"], data=2, model=2))
    with pytest.raises(fl.ConfigError, match="give it alone"):
        load(rows(), 4, output="jax", device=[by_rows])


def test_integers_that_a_framework_would_wrap_are_refused(jax, paddle):
    with pytest.raises(fl.ConfigError, match=f"{2**40}.*jax_enable_x64"):
        delivered(np.array([1, 2**40]), output="jax")
    with pytest.raises(fl.ConfigError, match=str(2**63)):
        delivered(np.array([2**63], np.uint64), output="paddle")


def test_paddle_batches_train_a_model(paddle):
    x = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
    model = paddle.nn.Linear(3, 1)
    optimizer = paddle.optimizer.SGD(0.2, parameters=model.parameters())
    data = fl.from_arrays(x=x, y=x.sum(axis=1, keepdims=True)).shuffle().repeat(5)
    for batch in load(data, 8, output="paddle", device=paddle.CPUPlace()):
        paddle.nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()
        optimizer.step()
        optimizer.clear_grad()
    np.testing.assert_allclose(model.weight.numpy(), 1, atol=0.01)


@pytest.mark.parametrize(
    ("output", "device", "message"),
    [
        ("tensorflow", None, '"numpy", "torch", "jax" or "paddle"'),
        ("numpy", "cuda", 'add output="torch"'),
        ("torch", [], "list is empty"),
        ("torch", "gpu", "not a torch device"),
        ("torch", "cuda:99", "does not exist"),
        ("torch", ["cpu", 99], "does not exist"),
        ("jax", "cpu:99", "no device 'cpu:99'"),
        ("jax", 0, "no JAX device"),
        ("paddle", "gpu:99", "Paddle cannot use"),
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


def test_cuda_batches_are_not_overwritten_under_a_trainer_that_lags(torch, cuda):
    data = fl.from_sequence(range(256)).map(lambda i: np.full(1 << 16, i, np.int32))
    busy = torch.ones(4096, 4096, device="cuda")
    ranges = []
    with fl.Loader(data, 4, output="torch", device="cuda", workers=2, backend="thread") as loader:
        for batch in loader:
            busy @ busy  # Queued first, so that the kernels below read the batch long after the loop has dropped it.
            ranges.append(torch.stack([batch.amin(1), batch.amax(1)]))
    assert torch.cat(ranges, dim=1).tolist() == [list(range(256))] * 2


def test_cuda_buffers_are_reused(torch, cuda):
    data = fl.from_arrays(x=np.zeros((64, 1 << 16), np.float32)).repeat()
    with fl.Loader(data, 4, output="torch", device="cuda", steps_per_epoch=500) as loader:
        before = cuda.memory_reserved(), cuda.host_memory_stats().get("num_host_alloc", 0)
        for batch in loader:
            assert batch["x"].is_cuda
            cuda.synchronize()
    assert cuda.memory_reserved() - before[0] < 64 << 20
    assert cuda.host_memory_stats()["num_host_alloc"] - before[1] < 16


def test_cuda_shards_go_to_their_own_gpus(cuda):
    devices = list(range(cuda.device_count()))
    [step] = load(rows(2 * len(devices)), 2 * len(devices), output="torch", device=devices)
    assert [(shard["id"].device.index, shard["id"].tolist()) for shard in step] == [
        (index, [2 * index, 2 * index + 1]) for index in devices
    ]
