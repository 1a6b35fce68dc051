"""The drop-in on samplers whose state gives their position and not their order."""

import itertools
import random

import pytest

torch = pytest.importorskip("torch")

from tests.torch import samplers  # noqa: E402
from tests.torch.samplers import N, make, read  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:the state of")


@pytest.mark.parametrize("size", [2, 6])
@pytest.mark.parametrize("kind", [samplers.ShufflesAnew, samplers.ShufflesWithNumpy])
def test_a_shuffled_pass_goes_on_in_batches_of_another_size(kind, size):
    loader = make(sampler=kind())
    batches = iter(loader)
    next(batches), next(batches)
    again = make(loader.state_dict(), sampler=kind(), batch_size=size)
    assert list(itertools.chain(*again, *again)) == list(itertools.chain(*batches, *loader))


def test_a_length_that_shrinks_does_not_end_the_pass_early():
    class Shrinks(samplers.ShufflesAnew):
        def __len__(self):
            return N - self.count

    loader = make(sampler=Shrinks())
    batches = iter(loader)
    next(batches), next(batches)
    assert list(make(loader.state_dict(), sampler=Shrinks())) == list(batches)


def test_a_pass_that_the_global_generator_shuffled_is_not_given_again_after_its_last_batch():
    def build(state=None):
        sampler = samplers.LeavesOutItsGenerator()
        sampler.generator = None
        return make(state, sampler=sampler)

    torch.manual_seed(0)
    first = read(loader := build(), 4)
    again = build(loader.state_dict())
    with torch.random.fork_rng():
        expected = list(loader)
    assert list(again) == expected != first


def test_one_ranks_state_brings_back_the_same_shuffle_on_all():
    class Share(samplers.ShufflesWithNumpy):
        def __init__(self, rank):
            super().__init__()
            self.rank, self.num_replicas, self.opened = rank, 2, 0

        def __iter__(self):
            self.opened += 1
            return ((index + self.rank) % N for index in super().__iter__())

        def state_dict(self):
            return super().state_dict() | {"rank": self.rank}

    read(loader := make(sampler=Share(0)), 2)
    for rank in range(2):
        rest = make(loader.state_dict(), sampler=Share(rank))
        assert list(rest) == list(make(sampler=Share(rank)))[2:]
        assert rest.sampler.opened == 1  # or a collective in `__iter__` would hang


@pytest.mark.parametrize(("ranks", "saves"), [(1, itertools.repeat(0)), (2, itertools.count())])
def test_a_pass_that_cannot_be_drawn_again_goes_on_from_the_position_with_a_private_generator_untouched(ranks, saves):
    class Private(samplers.Shuffling):
        def __init__(self, ranks):
            super().__init__()
            self.rank, self.num_replicas, self.count = 0, ranks, 0

        def __iter__(self):
            for index in self.rng.sample(range(N), N)[self.count :: self.num_replicas]:
                self.count += self.num_replicas
                yield index

        def state_dict(self):
            return {"count": self.count, "saves": [next(saves)]}

        def load_state_dict(self, state):
            self.count = state["count"]

    read(loader := make(sampler=Private(2), batch_size=1), 2)
    rest = make(loader.state_dict(), sampler=Private(ranks))
    assert list(itertools.chain(*rest)) == random.Random(0).sample(range(N), N)[4::ranks]


@pytest.mark.parametrize("draws_each", [False, True])
def test_a_long_pass_is_drawn_again_unless_the_state_follows_its_draws(draws_each):
    class Long(samplers.ShufflesWithNumpy):
        given = 0

        def __iter__(self):
            shift = int(self.rng.integers(N)) if not draws_each else 0
            while True:
                self.count, self.given = self.count + 1, self.given + 1
                yield int(self.rng.integers(N)) if draws_each and self.count % 999 == 0 else (self.count + shift) % N

    batches = iter(loader := make(sampler=Long(), batch_size=70_000))
    for _ in range(5):
        next(batches)
    again = make(loader.state_dict(), sampler=Long(), batch_size=70_000)
    assert read(again, 1) == [next(batches)]
    assert again.sampler.given == (1 if draws_each else 6) * 70_000


@pytest.mark.parametrize("size", [3, None])
def test_a_sampler_that_only_counts_is_not_drawn_again(size):
    drawn = []

    class Counts(samplers.LeavesOutItsGenerator):
        def __init__(self):
            self.count = 0

        def __iter__(self):
            while self.count < N:
                drawn.append(self.count)
                self.count += 1
                yield drawn[-1]

    read(loader := make(sampler=Counts(), batch_size=size), 1)
    read(loader := make(loader.state_dict(), sampler=Counts(), batch_size=size), 1)
    drawn.clear()
    list(make(loader.state_dict(), sampler=Counts(), batch_size=size))
    assert drawn == list(range(2 * (size or 1), N))


@pytest.mark.parametrize(("clears", "size"), [(True, 3), (False, 3), (False, 1)])
def test_set_epoch_after_the_last_batch_gives_the_next_shuffle(clears, size):
    class WithEpoch(samplers.ShufflesAnew):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch, self.count = epoch, 0 if clears else self.count

    loader = make(sampler=WithEpoch(), batch_size=size)
    states = [loader.state_dict() for _ in loader]
    again = make(states[-1], sampler=WithEpoch(), batch_size=size)
    for one in (loader, again):
        one.sampler.set_epoch(1)
    assert list(again) == list(loader)
