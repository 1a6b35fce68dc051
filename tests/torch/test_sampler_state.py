"""The drop-in on samplers that keep a state, in themselves or in their iterators."""

import itertools
import random
import types

import pytest

import feedline as fl

torch = pytest.importorskip("torch")

from tests.torch import samplers  # noqa: E402
from tests.torch.samplers import N, make, read  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "error:the state of")


def check_every_resume(build):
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
        again = build(build(state).state_dict())
        rest = read(again, 1)
        assert rest + read(build(again.state_dict()), len(whole) - done - 1) == whole[done:], done


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("kind", samplers.KINDS)
def test_a_resume_after_any_batch_equals_the_unbroken_run(kind, workers):
    check_every_resume(lambda state=None: make(state, sampler=kind(), num_workers=workers))


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"num_workers": 1, "persistent_workers": True}, marks=pytest.mark.heavy)],
    ids=["inline", "persistent"],
)
@pytest.mark.parametrize("kind", samplers.KINDS)
def test_a_resume_without_batching_equals_the_unbroken_run(kind, options):
    """torch then opens the sampler at once, and with workers twice."""
    check_every_resume(lambda state=None: make(state, sampler=kind(), batch_size=None, **options))


def test_a_state_that_holds_neither_the_position_nor_the_order_gets_a_warning():
    loader, other = make(sampler=samplers.ShufflesAtFirstDraw()), samplers.ShufflesAtFirstDraw()
    for sampler in (loader.sampler, other):
        sampler.state_dict, sampler.load_state_dict = dict, id
    other.rng.seed(1)
    read(loader, 1)
    with pytest.warns(UserWarning, match="ShufflesAtFirstDraw does not change from batch to batch"):
        list(make(loader.state_dict(), sampler=other))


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


@pytest.mark.parametrize("kind", samplers.WITH_POSITION)
def test_indices_that_drop_last_leaves_over_change_no_resume(kind):
    check_every_resume(lambda state=None: make(state, sampler=kind(), drop_last=True))


class HiddenEpoch(samplers.NoPosition):
    def set_epoch(self, epoch):
        self.passes = epoch

    def __iter__(self):
        return iter(random.Random(self.passes).sample(range(N), N))


class HiddenEpochAndPosition(HiddenEpoch):
    count = 0

    def set_epoch(self, epoch):
        self.passes, self.count = epoch, 0

    def __iter__(self):
        for index in list(super().__iter__())[self.count :]:
            self.count += 1
            yield index

    def state_dict(self):
        return {"epoch": self.passes, "count": self.count}

    def load_state_dict(self, state):
        self.passes, self.count = state["epoch"], state["count"]


@pytest.mark.parametrize(
    ("kind", "stop", "epoch"),
    [(kind, *case) for kind in (HiddenEpoch, HiddenEpochAndPosition) for case in [(1, 0), (2, 0), (2, 1), (4, 1)]],
)
def test_set_epoch_counts_in_a_sampler_that_has_another_name_for_its_epoch(kind, stop, epoch):
    loader, fresh = make(sampler=kind()), make(sampler=kind())
    read(loader, stop)
    again = make(loader.state_dict(), sampler=kind())
    for one in (again, fresh):
        one.sampler.set_epoch(epoch)
    assert list(again) == list(fresh)[0 if epoch else stop :]


def test_a_state_that_is_taken_up_only_by_the_next_pass_is_no_other_epoch():
    class Defers(HiddenEpochAndPosition):
        pending = None

        def load_state_dict(self, state):
            self.pending = state

        def __iter__(self):
            if self.pending:
                super().load_state_dict(self.pending)
            self.pending = None
            return super().__iter__()

    loader = make(sampler=Defers())
    loader.sampler.set_epoch(3)
    batches = iter(loader)
    next(batches), next(batches)
    assert list(make(loader.state_dict(), sampler=Defers())) == list(batches)


def test_a_state_that_undoes_set_epoch_as_the_pass_begins_gets_a_warning():
    class Defers(HiddenEpochAndPosition):
        epoch, pending = 0, None

        def set_epoch(self, epoch):
            self.epoch = epoch

        def load_state_dict(self, state):
            self.pending = state

        def __iter__(self):
            self.epoch = self.passes = self.epoch if self.pending is None else self.pending["epoch"]
            self.count, self.pending = 0, None
            return super().__iter__()

    list(loader := make(sampler=Defers()))
    again = make(loader.state_dict(), sampler=Defers())
    again.sampler.set_epoch(1)
    with pytest.warns(UserWarning, match="undid set_epoch"):
        list(again)


def test_a_pass_never_asks_a_sampler_for_its_length():
    """Some find it by drawing all their indices."""

    class Refuses(samplers.ShufflesAnew):
        def __len__(self):
            raise AssertionError

    assert read(loader := make(sampler=Refuses()), 8) == read(make(sampler=samplers.ShufflesAnew()), 8)
    assert loader.state_dict()["started"]


def test_an_object_in_a_state_is_not_taken_for_a_position():
    class WithSettings(samplers.NoPosition):
        def state_dict(self):
            return super().state_dict() | {"settings": types.SimpleNamespace(seed=0)}

    loader, again = make(sampler=WithSettings()), make(sampler=WithSettings())
    batches = iter(loader)
    next(batches), next(batches)
    again.load_state_dict(loader.state_dict())
    assert list(again) == list(batches)


def test_saving_at_the_last_batch_warns_of_what_the_loop_has_changed_in_the_sampler():
    read(loader := make(sampler=samplers.ShufflesAnew()), 4)
    loader.sampler.generator.manual_seed(1)
    with pytest.warns(UserWarning, match="ShufflesAnew has changed since it gave its last batch"):
        loader.state_dict()


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.heavy)])
def test_saving_warns_of_a_count_that_the_loop_keeps_in_the_sampler(workers):
    loader = make(sampler=samplers.NoPosition(), num_workers=workers)
    for _ in itertools.islice(loader, 3):
        loader.sampler.passes += 1
    with pytest.warns(UserWarning, match="NoPosition has changed since it gave its last batch"):
        loader.state_dict()
