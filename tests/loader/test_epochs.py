import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import feedline as fl
from tests.support import epoch, flat, loader, numbers, take

DATA = numbers(12).shuffle()
EPOCHS = [take(loader(DATA, 3), 16)[start : start + 4] for start in range(0, 16, 4)]


def test_the_last_batch_advances_the_epoch():
    source = loader(DATA, 3, workers=2)
    assert [source.epoch for _ in source] == [0, 0, 0, 1]
    assert epoch(source) == EPOCHS[1] != EPOCHS[0]


@pytest.mark.filterwarnings("error")
def test_a_look_at_the_first_batch_costs_nothing():
    source = loader(DATA, 3, workers=2)
    next(iter(source))
    assert epoch(source) == EPOCHS[0]


def test_a_loop_after_a_break_rewinds_and_warns():
    source = loader(DATA, 3)
    take(source, 2)
    with pytest.warns(UserWarning, match="repeats its 2 shuffled batches"):
        assert epoch(source) == EPOCHS[0]


def test_a_loop_after_a_break_rewinds_only_to_the_loaded_position():
    first, second = loader(DATA, 3), loader(DATA, 3)
    take(first, 2)
    second.load_state_dict(first.state_dict())
    take(second, 1)
    assert epoch(second) == EPOCHS[0][2:]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_on_endless_data_a_new_loop_goes_on(accumulate):
    source = loader(DATA.repeat(), 4, accumulate=accumulate, workers=2)
    assert take(source, 3) + take(source, 2) == take(loader(DATA.repeat(), 4, accumulate=accumulate), 5)
    with pytest.raises(TypeError, match="steps_per_epoch"):
        len(source)


def test_set_epoch_jumps_unless_it_names_the_current_epoch():
    source = loader(DATA, 3)
    source.skip(5)
    source.set_epoch(1)
    assert epoch(source) == EPOCHS[1][1:]
    source.sampler.set_epoch(0)
    assert epoch(source) == EPOCHS[0]


def test_set_epoch_on_endless_data_moves_only_with_steps_per_epoch():
    labelled, plain = loader(DATA, 3, steps_per_epoch=2), loader(DATA.repeat(), 3)
    labelled.set_epoch(3)
    assert epoch(labelled) == EPOCHS[1][2:]
    take(plain, 1)
    plain.set_epoch(3)
    assert take(plain, 1) == EPOCHS[0][1:2]


def test_skip_inside_a_loop_goes_on_or_ends_it():
    source = loader(DATA, 3, workers=1)
    batches = iter(source)
    next(batches)
    source.skip(1)
    assert next(batches).tolist() == EPOCHS[0][2]
    source.skip(2)
    assert list(batches) == []
    assert epoch(source) == EPOCHS[1][1:]


def test_batch_at_leaves_the_position_alone():
    source = loader(DATA, 3, workers=1)
    batches = iter(source)
    next(batches)
    assert source.batch_at(3, 2).tolist() == EPOCHS[3][2]
    assert epoch(batches) == EPOCHS[0][1:]
    assert [part.tolist() for part in loader(DATA, 6, accumulate=2).batch_at(1, 1)] == EPOCHS[1][2:]
    with pytest.raises(fl.ConfigError, match="an epoch has 4 steps"):
        source.batch_at(0, 4)


def test_a_loop_inside_a_loop_is_an_error_and_not_a_short_epoch():
    source = loader(DATA, 3)
    outer = iter(source)
    next(outer)
    epoch(source)
    with pytest.raises(fl.ConfigError, match="another loop"):
        next(outer)


def test_prefetching_crosses_the_epoch_boundary_and_is_bounded():
    seen, arrived = [], threading.Semaphore(0)

    def note(value):
        seen.append(value)
        arrived.release()
        return value

    with loader(numbers(2).map(note), 1, workers=1, backend="thread", prefetch=3) as source:
        epoch(source)
        assert all(arrived.acquire(timeout=30) for _ in range(5))
        assert not arrived.acquire(timeout=0.1)
    assert seen == [0, 1, 0, 1, 0]


def test_closing_ends_the_threads_and_keeps_the_position():
    before = set(threading.enumerate())
    source = loader(DATA, 3, workers=2)
    batches = iter(source)
    next(batches)
    source.close()
    assert set(threading.enumerate()) <= before
    assert epoch(batches) == EPOCHS[0][1:]
    del source, batches
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda source: pickle.loads(pickle.dumps(source))])
def test_a_copy_of_a_running_loader_has_its_position(clone):
    source = loader(DATA.map(lambda value: value), 3, workers=1, backend="thread")
    epoch(source)
    assert epoch(clone(source)) == EPOCHS[1]


@pytest.mark.parametrize("phantom_steps", [0, 1])
def test_a_trainer_that_cuts_short_the_epoch_after_a_resume_loses_no_rows(phantom_steps):
    first, second, unbroken = (loader(DATA, 3, steps_per_epoch=3) for _ in range(3))
    seen = epoch(first)
    second.load_state_dict(first.state_dict())
    second.sampler.set_epoch(1)
    seen += take(second, phantom_steps)
    second.sampler.set_epoch(2)
    assert seen + epoch(second) == take(unbroken, 6 + phantom_steps)
    assert second.epoch == 3


def test_a_skip_past_the_last_row_that_can_be_numbered_is_refused():
    with pytest.raises(fl.ConfigError, match="a run ends at"):
        loader(DATA.repeat(), 4).skip(2**62)


def test_threads_that_share_an_iterator_get_each_batch_once():
    batches = iter(loader(numbers(600), 2, workers=1))
    with ThreadPoolExecutor(3) as pool:
        assert sorted(flat(flat(pool.map(epoch, [batches] * 3)))) == list(range(600))
