import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from tests.support import Blocks, check, epoch, flat, job, loader, numbers, take


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.lists(st.integers(0, 12), min_size=1, max_size=20).filter(sum),
    lanes=st.sampled_from([1, 2, 8, 64]),
    window=st.integers(1, 30),
    batch=st.integers(3, 40),
    world_size=st.integers(1, 3),
)
def test_any_blocks_give_each_sample_once_on_any_world_size(sizes, lanes, window, batch, world_size):
    data = fl.Dataset(Blocks(sizes)).shuffle(lanes=lanes, window=window)
    steps = -(-sum(sizes) // batch)
    expected, _ = job(data, batch, 1, steps)
    assert sorted(flat(expected)) == list(range(sum(sizes)))
    assert job(data, batch, world_size, steps)[0] == expected


@pytest.mark.parametrize("world_size", [2, 3, 8, 64])
@pytest.mark.parametrize("wrap", [lambda ds: ds, lambda ds: ds.repeat(), lambda ds: fl.mix({"only": ds})])
def test_ranks_read_nearly_disjoint_blocks(world_size, wrap):
    data = wrap(fl.Dataset(Blocks([6] * 1024)).shuffle(lanes=64, window=2))
    ranks = [loader(data, 1536, rank=rank, world_size=world_size) for rank in range(world_size)]
    assert sum(len({sample // 6 for sample in flat(take(rank, 4))}) for rank in ranks) <= 1024 * 1.07


def test_a_lane_keeps_to_its_window():
    rows = np.array(flat(epoch(loader(fl.Dataset(Blocks([10] * 12)).shuffle(lanes=1, window=3), 8))))
    assert [len(set(part // 10)) for part in rows.reshape(4, 30)] == [3] * 4
    assert len(set(rows[:10] // 10)) > 1


@pytest.mark.parametrize(
    "compose",
    [
        lambda ds: ds.shuffle(lanes=4),
        lambda ds: ds.select(slice(3, None, 2)).shuffle(lanes=2),
        lambda ds: ds.repeat(1.5).shuffle(lanes=4, window=1),
        lambda ds: fl.concat([ds.shuffle(lanes=4), numbers(9).shuffle()]),
        lambda ds: fl.mix({"a": ds.shuffle(lanes=4), "b": numbers(7).shuffle()}),
    ],
)
def test_lanes_keep_the_guarantees_through_other_operations(compose):
    check(compose(fl.Dataset(Blocks([3, 1, 7, 4, 4, 2, 6, 5]))), 12, backend="thread")


def test_small_data_gets_a_full_permutation_and_large_data_gets_lanes():
    assert epoch(loader(fl.Dataset(Blocks([4] * 20)).shuffle(), 8)) == epoch(loader(numbers(80).shuffle(), 8))
    assert "lanes=64, window=8" in str(loader(fl.Dataset(Blocks([10_000] * 500)).shuffle(), 8).state_dict())


def test_more_ranks_than_lanes_is_warned_of():
    with pytest.warns(UserWarning, match="8 data ranks share 2 lanes"):
        iter(loader(fl.Dataset(Blocks([4] * 20)).shuffle(lanes=2), 8, rank=0, world_size=8))


def test_lanes_must_be_a_power_of_two():
    with pytest.raises(fl.ConfigError, match=r"lanes=6 .* such as 4"):
        numbers(9).shuffle(lanes=6)


def test_block_sizes_must_cover_the_source():
    class Short(Blocks):
        def __len__(self):
            return 5

    with pytest.raises(fl.ConfigError, match="add up to 4, but it has 5"):
        fl.Dataset(Short([2, 2])).shuffle()


@pytest.mark.parametrize("world_size", [7, 64])
def test_a_large_mixed_step_is_sliced_as_the_whole_step_is_sorted(world_size):
    parts = {
        "fine": fl.Dataset(Blocks([9] * 300)).shuffle(lanes=64),
        "coarse": fl.Dataset(Blocks([50] * 20)).shuffle(lanes=2),
        "plain": numbers(700).shuffle(),
    }
    data = fl.mix(parts, weights={"fine": 0.613, "coarse": 0.2, "plain": 0.187})
    whole, _ = job(data, 4480, 1, 2)
    assert job(data, 4480, world_size, 2)[0] == whole
    assert sorted(flat(whole)) == sorted(flat(job(data, 64, 1, 140)[0]))
