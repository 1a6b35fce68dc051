import collections
import math

import numpy as np
import pytest

from tests.support import epoch, flat, loader, numbers, take


@pytest.mark.parametrize(
    "count", sorted({2**power + side for power in (1, 2, 5, 6, 7, 10, 11, 16, 17) for side in (-1, 0, 1)})
)
def test_a_shuffle_holds_every_sample_once(count):
    assert sorted(flat(epoch(loader(numbers(count).shuffle(), 4096)))) == list(range(count))


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_every_order_of_a_few_samples_is_equally_likely(count):
    orders = math.factorial(count)
    seen = collections.Counter(map(tuple, take(loader(numbers(count).shuffle().repeat(), count), 60 * orders)))
    chi_square = sum((times - 60) ** 2 / 60 for times in seen.values())
    assert len(seen) == orders
    assert chi_square < orders + 4 * math.sqrt(2 * orders)


@pytest.mark.parametrize("count", [64, 65, 2048, 70_000])
def test_neighbouring_positions_are_unrelated(count):
    pairs = np.array([take(loader(numbers(count).shuffle(), 2, seed=seed), 1)[0] for seed in range(400)])
    for values in (pairs[:, 0] * 8 // count, (pairs[:, 0] - pairs[:, 1]) % 8):
        assert ((np.bincount(values, minlength=8) - 50) ** 2 / 50).sum() < 28


def test_neighbouring_seeds_share_no_epoch():
    epochs = [tuple(batch) for seed in range(4) for batch in take(loader(numbers(30).shuffle(), 30, seed=seed), 4)]
    assert len(set(epochs)) == 16


def test_data_stored_by_class_gives_batches_of_many_classes():
    batches = epoch(loader(numbers(10_000).shuffle(), 16))
    assert np.mean([len({sample // 100 for sample in batch}) for batch in batches]) == pytest.approx(14.9, abs=0.15)


def test_a_trillion_samples_start_and_resume_without_a_table():
    data = numbers(10**12).shuffle()
    first, second = loader(data, 8), loader(data, 8)
    first.skip(10**11)
    second.load_state_dict(first.state_dict())
    batch = take(second, 1)[0]
    assert batch == first.batch_at(0, 10**11).tolist()
    assert len(set(batch)) == 8 and max(batch) > 10**10
