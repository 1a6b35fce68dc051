"""The drop-in on samplers that keep a state, in themselves or in their iterators."""

import itertools
import json
import random
import types

import pytest

import feedline as fl

torch = pytest.importorskip("torch")

from tests.torch import samplers  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "error:the state of")
N = samplers.N


def make(state=None, **options):
    size = {} if "batch_sampler" in options else {"batch_size": 3}
    loader = fl.torch.DataLoader(range(N), **size | {"collate_fn": lambda rows: rows} | options)
    if state is not None:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def read(loader, batches):
    return list(itertools.islice(itertools.chain(loader, loader, loader, loader), batches))


def check_every_resume(build, kind=None):
    """Saves after each batch of two passes, and after each of those passes."""
    loader, whole, states = build(), [], []
    for _ in range(2):
        for batch in loader:
            whole.append(batch)
            states.append((len(whole), loader.state_dict()))
        states.append((len(whole), loader.state_dict()))
    assert whole[: len(loader)] != whole[len(loader) :]
    whole += list(loader)
    for done, state in states:
        if kind in samplers.WITHOUT_POSITION and done % len(loader) < 2:
            continue  # one of the two states below would be from a pass's first batch, which has a test of its own
        again = build(build(state).state_dict())
        rest = read(again, 1)
        assert rest + read(build(again.state_dict()), len(whole) - done - 1) == whole[done:], done


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("kind", samplers.KINDS)
def test_a_resume_after_any_batch_equals_the_unbroken_run(kind, workers):
    check_every_resume(lambda state=None: make(state, sampler=kind(), num_workers=workers), kind)


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"num_workers": 1, "persistent_workers": True}, marks=pytest.mark.heavy)],
    ids=["inline", "persistent"],
)
@pytest.mark.parametrize("kind", samplers.KINDS)
def test_a_resume_without_batching_equals_the_unbroken_run(kind, options):
    """torch then opens the sampler at once, and with workers twice."""
    check_every_resume(lambda state=None: make(state, sampler=kind(), batch_size=None, **options), kind)


@pytest.mark.parametrize("kind", samplers.WITHOUT_POSITION)
def test_a_state_that_only_seemed_to_hold_a_position_gets_a_warning(kind):
    loader = make(sampler=kind())
    read(loader, 1)
    with pytest.warns(UserWarning, match=f"{kind.__name__} does not change from batch to batch"):
        list(make(loader.state_dict(), sampler=kind()))


def test_a_sampler_inside_the_batch_sampler_of_torchdata_resumes():
    batched = pytest.importorskip("torchdata.stateful_dataloader.sampler").BatchSampler
    check_every_resume(lambda state=None: make(state, batch_sampler=batched(samplers.StateInIterator(), 3, False)))


@pytest.mark.parametrize("stop", [1, 2])
@pytest.mark.parametrize("batched", [False, True])
def test_a_count_that_an_abandoned_pass_left_in_the_sampler_does_no_harm(batched, stop):
    module = pytest.importorskip("torchdata.stateful_dataloader.sampler")

    def build(state=None):
        sampler = module.StatefulDistributedSampler(range(N), 1, 0)
        return make(
            state, **{"batch_sampler": module.BatchSampler(sampler, 3, False)} if batched else {"sampler": sampler}
        )

    loader = build()
    read(loader, 1)
    read(loader, stop)
    assert list(build(loader.state_dict())) == list(build())[stop:]


def test_an_iterators_state_that_does_not_restore_the_order_is_an_error_not_a_wrong_pass():
    batched = pytest.importorskip("torchdata.stateful_dataloader.sampler").BatchSampler
    loader = make(batch_sampler=batched(range(N), 3, False))
    read(loader, 2)
    with pytest.raises(fl.StateError, match="did not repeat the 2 batches"):
        read(make(loader.state_dict(), batch_sampler=batched(range(N)[::-1], 3, False)), 1)


@pytest.mark.parametrize("stop", [2, 4])
def test_a_pass_that_is_given_up_for_the_next_epoch_still_moves_the_samplers_generator(stop):
    class WithEpoch(samplers.StateInIterator):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

    loader = make(sampler=WithEpoch())
    read(loader, stop)
    again = make(loader.state_dict(), sampler=WithEpoch())
    for one in (loader, again):
        one.sampler.set_epoch(1)
    assert list(again) == list(loader)


def test_another_ranks_iterator_does_not_bring_its_indices_along():
    class Share(torch.utils.data.DistributedSampler):
        def __iter__(self):
            cursor = samplers.Cursor(random.Random(0))
            cursor.left = list(super().__iter__())
            return cursor

    first, second = (make(sampler=Share(range(N), 2, rank)) for rank in range(2))
    read(first, 1)
    assert list(make(first.state_dict(), sampler=second.sampler)) == list(second)[1:]


@pytest.mark.parametrize("kind", [samplers.StateInIterator, samplers.NoPosition])
def test_a_position_that_counts_batches_needs_the_same_batches_and_sampler(kind):
    loader = make(sampler=kind())
    read(loader, 2)
    with pytest.raises(fl.StateError, match="batch_size=3"):
        make(loader.state_dict(), sampler=kind(), batch_size=2)
    with pytest.raises(fl.StateError, match="another kind of sampler"):
        list(make(loader.state_dict()))


@pytest.mark.parametrize("kind", samplers.WITH_POSITION)
def test_a_pass_of_one_batch_is_followed_by_the_next(kind):
    loader = make(sampler=kind(), batch_size=N + 1)
    read(loader, 1)
    assert list(make(loader.state_dict(), sampler=kind(), batch_size=N + 1)) == list(loader)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("size", [1, 3])
def test_a_sampler_that_shuffles_anew_gets_its_generator_set_back(size, workers):
    check_every_resume(
        lambda state=None: make(state, sampler=samplers.ShufflesAnew(), batch_size=size, num_workers=workers)
    )


class HiddenEpoch(samplers.NoPosition):
    def set_epoch(self, epoch):
        self.passes = epoch

    def __iter__(self):
        return iter(random.Random(self.passes).sample(range(N), N))


@pytest.mark.parametrize(("stop", "epoch"), [(2, 0), (2, 1), (4, 1)])
def test_set_epoch_counts_in_a_sampler_that_has_another_name_for_its_epoch(stop, epoch):
    loader, fresh = make(sampler=HiddenEpoch()), make(sampler=HiddenEpoch())
    read(loader, stop)
    again = make(loader.state_dict(), sampler=HiddenEpoch())
    for one in (again, fresh):
        one.sampler.set_epoch(epoch)
    assert list(again) == list(fresh)[0 if epoch else stop :]


def test_an_object_in_a_state_is_not_taken_for_a_position():
    class WithSettings(samplers.NoPosition):
        def state_dict(self):
            return super().state_dict() | {"settings": types.SimpleNamespace(seed=0)}

    loader, again = make(sampler=WithSettings()), make(sampler=WithSettings())
    batches = iter(loader)
    next(batches), next(batches)
    again.load_state_dict(loader.state_dict())
    assert list(again) == list(batches)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.heavy)])
def test_saving_warns_of_a_count_that_the_loop_keeps_in_the_sampler(workers):
    loader = make(sampler=samplers.NoPosition(), num_workers=workers)
    for _ in itertools.islice(loader, 3):
        loader.sampler.passes += 1
    with pytest.warns(UserWarning, match="NoPosition has changed since it gave its last batch"):
        loader.state_dict()
