import jax
import numpy as np
import pytest

import feedline as fl
from tests.delivery.outputs import EveryOutput, delivered, load, rows


class TestJax(EveryOutput):
    @pytest.fixture
    def output(self):
        return "jax"


def sharding(spec, **axes):
    devices = np.array(jax.devices()[:4]).reshape(*axes.values())
    return jax.sharding.NamedSharding(jax.sharding.Mesh(devices, tuple(axes)), jax.sharding.PartitionSpec(*spec))


def test_moving_batches_ahead_does_not_move_the_state():
    def make():
        return fl.Loader(rows(40).shuffle(), 4, output="jax", device=jax.devices()[1], workers=1, backend="thread")

    with make() as loader, make() as resumed:
        batches = iter(loader)
        next(batches)
        resumed.load_state_dict(loader.state_dict())
        rest = [batch["id"].tolist() for batch in batches]
        assert len(rest) == 9 and [batch["id"].tolist() for batch in resumed] == rest


def test_each_shard_goes_to_its_own_device():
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
def test_a_sharding_gives_global_arrays_with_the_rows_of_one_device(spec, axes, piece):
    target = sharding(spec, **axes)
    batches = load(rows(19).shuffle(), 8, output="jax", device=target)
    plain = load(rows(19).shuffle(), 8)
    assert [batch["x"].tolist() for batch in batches] == [batch["x"].tolist() for batch in plain]
    assert [batch["name"] for batch in batches] == [batch["name"] for batch in plain]
    assert batches[0]["x"].sharding.is_equivalent_to(target, 2)
    assert {shard.data.shape for shard in batches[0]["x"].addressable_shards} == {piece}
    assert batches[-1]["id"].is_fully_replicated


def test_a_padded_tail_stays_sharded():
    target = sharding(["data"], data=4)
    batch, info = load(rows(11), 8, output="jax", device=target, tail="pad", with_info=True)[-1]
    assert batch["id"].sharding == target
    assert np.asarray(batch["id"])[info.valid].tolist() == [8, 9, 10]


def test_what_a_sharding_cannot_hold_is_refused():
    by_rows = sharding(["data"], data=4)
    with pytest.raises(fl.ConfigError, match="6"):
        load(rows(), 6, output="jax", device=by_rows)
    with pytest.raises(fl.ConfigError, match="keep the rows on each array's first axis"):
        load(range(8), 4, collate=lambda ids: np.array([ids]), output="jax", device=by_rows)
    with pytest.raises(fl.ConfigError, match=r"shape \(2, 3\) does not divide.*pad"):
        load(np.zeros((4, 3)), 2, output="jax", device=sharding(["data", "model"], data=2, model=2))
    with pytest.raises(fl.ConfigError, match="give it alone"):
        load(rows(), 4, output="jax", device=[by_rows])


def test_integers_that_jax_would_wrap_are_refused():
    with pytest.raises(fl.ConfigError, match=f"{2**40}.*jax_enable_x64"):
        delivered(np.array([1, 2**40]), output="jax")


@pytest.mark.filterwarnings("error::UserWarning")
def test_whole_floats_that_jax_would_round_are_warned_of():
    with pytest.warns(UserWarning, match="whole numbers.*jax_enable_x64"):
        delivered(np.array([np.nan, 20_000_001]), output="jax")
    for harmless in (np.array([np.nan, 20_000_000, np.inf]), np.array([0.5, 20_000_001]), np.float64(3)):
        np.testing.assert_array_equal(delivered(harmless, output="jax"), harmless.astype(np.float32))


@pytest.mark.parametrize(("device", "message"), [("cpu:99", "no device 'cpu:99'"), (0, "no JAX device")])
def test_a_bad_device_is_refused_at_once(device, message):
    with pytest.raises(fl.ConfigError, match=message):
        fl.Loader(rows(), 2, output="jax", device=device)


def test_batch_tokens_refuses_a_sharding():
    with pytest.raises(fl.ConfigError, match="equally many rows"):
        fl.Loader(rows(4).measure([1] * 4), batch_tokens=2, output="jax", device=sharding(["dp"], dp=4))
