import itertools
import json
import random
import time

import pytest

import feedline as fl

torch = pytest.importorskip("torch")

from torch.utils import data as theirs  # noqa: E402

from tests.torch import data  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
N = 14


class UnseededSampler:
    """Has a state of its own, and an order that nothing else could replay."""

    def __init__(self):
        self.rng, self.left = random.Random(), None

    def __iter__(self):
        if self.left is None:
            self.left = self.rng.sample(range(N), N)
        while self.left:
            yield self.left.pop()
        self.left = None

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


class CountedSampler:
    """Its state after a pass is the count of that whole pass, as with torchdata's samplers."""

    given = skip = 0

    def __iter__(self):
        self.given, self.skip = self.skip, 0
        while self.given < N:
            self.given += 1
            yield self.given - 1

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.skip = state["given"]


ORDERS = {
    "sequential": dict,
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1), "drop_last": True},
    "weighted": lambda: {"sampler": theirs.WeightedRandomSampler([1.0] * N, N)},
    "eager": lambda: {"sampler": data.EagerSampler(N), "batch_size": None},
    "torch's distributed": lambda: {"sampler": theirs.DistributedSampler(range(N), 2, 1)},
    "our distributed": lambda: {"sampler": fl.torch.DistributedSampler(range(N), 2, 1)},
    "ours, unbatched": lambda: {"sampler": fl.torch.DistributedSampler(range(N), 3, 1), "batch_size": None},
    "enlarged": lambda: {"sampler": fl.compat.EnlargedSampler(range(N), 2, 0, 2)},
}


def make(dataset=range(N), **options):
    return fl.torch.DataLoader(dataset, **{"batch_size": 3, "collate_fn": lambda samples: samples} | options)


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def resumed(state, *arguments, **options):
    loader = make(*arguments, **options)
    loader.load_state_dict(state)
    return loader


def run(loader, first_epoch, epochs, on_batch=lambda epoch, step: None):
    batches = []
    for epoch in range(first_epoch, epochs):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for step, batch in enumerate(loader):
            batches.append(batch)
            data.draws()  # training moves the global generators
            on_batch(epoch, step)
    return batches


def check_every_resume(order, stride=1, **options):
    """Saves after every batch, as a program does that keeps its own epoch and global generators."""
    data.seed_all(0)
    loader, checkpoints = make(**ORDERS[order]() | options), []

    def save(epoch, step):
        checkpoints.append((epoch + (step + 1 == len(loader)), saved(loader), random.getstate(), torch.get_rng_state()))

    whole = run(loader, 0, 3, save)
    for done, (epoch, state, python, generator) in list(enumerate(checkpoints[: 2 * len(loader)], 1))[::-stride]:
        again = resumed(state, **ORDERS[order]() | options)
        assert again.state_dict() == state
        random.setstate(python)
        torch.set_rng_state(generator)
        assert run(again, epoch, 3) == whole[done:], done


@pytest.mark.parametrize("order", ORDERS)
def test_a_resume_after_any_batch_equals_the_unbroken_run(order):
    check_every_resume(order)


@pytest.mark.parametrize(
    ("order", "persistent"),
    [
        ("generator", True),
        ("our distributed", True),
        pytest.param("shuffle", False, marks=pytest.mark.heavy),
        pytest.param("generator", False, marks=pytest.mark.heavy),
    ],
)
def test_what_workers_have_loaded_ahead_is_not_counted(order, persistent):
    check_every_resume(order, stride=3, num_workers=2, prefetch_factor=3, persistent_workers=persistent)


@pytest.mark.parametrize("order", ORDERS)
def test_the_rest_of_a_pass_needs_only_the_state_and_leaves_the_global_generators_alone(order):
    loader = make(**ORDERS[order]())
    batches = iter(loader)
    data.draws()  # a trainer may do other work between `iter` and the first `next`
    next(batches)
    state, rest = saved(loader), list(batches)
    data.seed_all(7)
    expected = data.draws()
    data.seed_all(7)
    assert list(resumed(state, **ORDERS[order]())) == rest
    assert data.draws() == expected


@pytest.mark.parametrize("order", ["generator", "our distributed", "torch's distributed"])
@pytest.mark.parametrize("passes", [0, 1])
def test_a_state_from_between_passes_starts_the_next_one(order, passes):
    loader = make(**ORDERS[order]())
    run(loader, 0, passes)
    assert run(resumed(saved(loader), **ORDERS[order]()), passes, 3) == run(loader, passes, 3)


@pytest.mark.parametrize("sampler", [UnseededSampler, CountedSampler])
def test_a_samplers_own_state_is_taken_at_the_batch_received(sampler):
    loader = make(sampler=sampler(), num_workers=1)
    batches = iter(loader)
    next(batches)
    again = resumed(saved(loader), sampler=sampler())
    assert list(again) == list(batches)
    assert sum(map(len, resumed(saved(again), sampler=sampler()))) == N


def test_another_epoch_drops_the_saved_position():
    loader = make(**ORDERS["torch's distributed"]())
    next(iter(loader))
    assert run(resumed(saved(loader), **ORDERS["torch's distributed"]()), 1, 2) == run(loader, 1, 2)


@pytest.mark.filterwarnings("error:the loaded position")
def test_an_iterator_that_takes_the_position_and_is_dropped_unread_gets_a_warning():
    loader = make()
    next(iter(loader))
    whole, again = list(make()), resumed(saved(loader))
    iter(again)
    with pytest.warns(UserWarning, match="dropped unread.*load_state_dict"):
        assert list(again) == whole
    iter(again)
    again.load_state_dict(saved(loader))
    assert [list(again), list(again)] == [whole[1:], whole]


def test_rank_zeros_state_serves_the_other_ranks():
    first, second = (make(sampler=theirs.DistributedSampler(range(N), 2, rank)) for rank in range(2))
    next(iter(first))
    assert list(resumed(saved(first), sampler=second.sampler)) == list(second)[1:]


def test_with_our_sampler_the_ranks_and_the_batch_size_may_change():
    def samplers(world):
        return [fl.torch.DistributedSampler(range(96), world, rank) for rank in range(world)]

    before = [make(range(96), sampler=sampler) for sampler in samplers(4)]
    seen = [index for loader in before for batch in itertools.islice(loader, 3) for index in batch]
    after = [resumed(saved(before[0]), range(96), sampler=sampler, batch_size=4) for sampler in samplers(3)]
    assert sorted(seen + [index for loader in after for batch in loader for index in batch]) == list(range(96))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs torch's in_order")
def test_batches_that_came_out_of_order_are_not_given_again(tmp_path):
    def read(index):
        while index == 0 and not (tmp_path / "go").exists():
            time.sleep(0.005)
        return index

    loader = make(data.Mapped(N, read), batch_size=None, num_workers=2, in_order=False)
    batches = iter(loader)
    seen = [next(batches) for _ in range(5)]
    state = saved(loader)
    (tmp_path / "go").touch()
    assert 0 not in seen
    assert sorted(seen + list(batches)) == sorted(seen + list(resumed(state, batch_size=None))) == list(range(N))


def test_a_resumed_pass_does_not_repeat_the_workers_random_draws():
    options = {"dataset": data.Mapped(N, lambda index: random.random()), "batch_size": None, "num_workers": 1}
    loader = make(**options)
    seen = list(itertools.islice(loader, 7))
    assert len({*seen, *resumed(saved(loader), **options)}) == N


def test_a_batch_that_failed_is_tried_again_unless_the_loop_went_past_it():
    loader = make(data.Mapped(N, data.SAMPLES["failing"]))
    batches = iter(loader)
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert next(iter(resumed(saved(loader)))) == [3, 4, 5]
    next(batches)
    assert next(iter(resumed(saved(loader)))) == [9, 10, 11]


@pytest.mark.filterwarnings("error:the IterableDataset")
@pytest.mark.parametrize("workers", [0, 3])
def test_a_stream_resumes_by_replay_with_its_random_draws(workers):
    options = {"dataset": data.Stream(20, lambda index: (index, random.random())), "num_workers": workers}
    loader, states, generators, whole = make(**options), [], [], []
    for batch in loader:
        whole.append(batch)
        states.append(saved(loader))
        generators.append(random.getstate())
    for done in (1, 2, 4, len(whole) - 1):
        random.setstate(generators[done - 1])
        assert list(resumed(states[done - 1], **options)) == whole[done:]
    for state in (states[-1], saved(loader)):
        assert sorted(index for batch in resumed(state, **options) for index, _ in batch) == list(range(20))


def test_a_stream_that_replays_differently_gets_a_warning():
    stream = data.Stream(N, lambda index: random.Random().random())
    loader = make(stream)
    next(iter(loader))
    with pytest.warns(UserWarning, match="repeats or omits"):
        iter(resumed(saved(loader), stream))


def test_a_sampler_that_cannot_be_replayed_is_an_error_not_a_wrong_pass():
    def unseeded():
        return {"dataset": range(1000), "sampler": random.Random().sample(range(1000), 1000)}

    loader = make(**unseeded())
    next(iter(loader))
    with pytest.raises(fl.StateError, match="did not repeat"):
        iter(resumed(saved(loader), **unseeded()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": range(N + 1)}, "samples=14.*samples=15"),
        ({"batch_size": 4}, "batch_size=3.*batch_size=4"),
        ({"dataset": data.Stream(N)}, "map-style.*iterable"),
        ({"generator": torch.Generator()}, "another kind of sampler"),
        ({"sampler": theirs.DistributedSampler(range(N), 2, 0)}, "ranks=1.*ranks=2"),
    ],
)
def test_a_state_for_another_loader_says_what_changed(options, message):
    loader = make()
    next(iter(loader))
    with pytest.raises(fl.StateError, match=message):
        resumed(saved(loader), **options)


def test_after_the_last_batch_the_settings_may_change():
    loader = make(shuffle=True)
    list(itertools.islice(loader, len(loader)))
    assert len(list(resumed(saved(loader), range(20), batch_size=2, shuffle=True))) == 10


def test_a_sampler_whose_state_dict_fails_is_replayed():
    class Unfinished(CountedSampler):
        def state_dict(self):
            raise NotImplementedError

    loader = make(sampler=Unfinished())
    batches = iter(loader)
    next(batches)
    assert list(resumed(saved(loader), sampler=Unfinished())) == list(batches)


def test_a_damaged_state_is_refused_and_changes_nothing():
    loader = make(**ORDERS["generator"]())
    next(iter(loader))
    state, target = saved(loader), make(**ORDERS["generator"]())
    broken = [None, {}, state | {"version": 2}, state | {"settings": {}}, state | {"pass": None}]
    broken += [state | {"pass": state["pass"] | {key: bad}} for key in state["pass"] for bad in ("x", [-1, None])]
    broken += [state | {"pass": {k: v for k, v in state["pass"].items() if k != key}} for key in state["pass"]]
    for bad in broken:
        with pytest.raises(fl.StateError):
            target.load_state_dict(bad)
    assert list(target) == list(make(**ORDERS["generator"]()))
