"""Random combinations of arguments, run through torch's DataLoader and ours."""

import inspect
import itertools
import random

import pytest

import feedline as fl
from tests.support import heavy_after

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def arguments(seed, workers):
    """The same seed gives equal arguments, made afresh. Most can work; some contradict each other."""
    import torch
    from torch.utils import data as theirs

    from tests.torch import data

    rng = random.Random(seed)
    n = rng.choice([0, 1, 7, 12, 12, 12, 23, 23])
    kind = rng.choice([data.Mapped, data.Mapped, data.Mapped, data.Batched, data.Stream, data.SizedStream])
    dataset = kind(n, data.SAMPLES[rng.choice([*data.SAMPLES, "random", "random", "random"])])
    generator = torch.Generator().manual_seed(seed) if rng.random() < 0.4 else None
    samplers = [
        lambda: data.EagerSampler(n),
        lambda: [i * 5 % n for i in range(n)],
        lambda: theirs.SubsetRandomSampler(range(0, n, 2), generator=generator),
        lambda: theirs.WeightedRandomSampler([1.0] * max(n, 1), 9),
        lambda: theirs.DistributedSampler(dataset if kind is data.Mapped else range(n), 2, 1),
    ]
    orders = [
        lambda: {"shuffle": True},
        lambda: {"shuffle": True},
        lambda: {"sampler": rng.choice(samplers)()},
        lambda: {"sampler": rng.choice(samplers)()},
        lambda: {"batch_sampler": theirs.BatchSampler(rng.choice(samplers)(), 4, False), "batch_size": 1},
        lambda: {"batch_sampler": [[3, 1], (0,), range(4, 7)], "batch_size": 1},
    ]
    options = {"batch_size": rng.choice([None, 1, 2, 3, 5, 30]), "num_workers": workers, "generator": generator}
    if not issubclass(kind, data.Stream) and rng.random() < 0.85:
        options |= rng.choice(orders)()
    if options["batch_size"] not in (None, 1):
        options["drop_last"] = rng.random() < 0.4
    options["collate_fn"] = rng.choice(
        [None, None, None, lambda samples: samples, lambda samples: (theirs.default_collate(samples), data.draws())]
    )
    options["pin_memory"] = rng.random() < 0.1
    if workers:
        options["persistent_workers"] = rng.random() < 0.5
        options["prefetch_factor"] = rng.choice([None, 1, 3])
        options["timeout"] = rng.choice([0, 120])
        options["multiprocessing_context"] = "fork"
        options["worker_init_fn"] = rng.choice([None, lambda worker: random.seed(worker)])
    if not workers and rng.random() < 0.3:
        mistakes = {
            "shuffle": True,
            "sampler": [0],
            "batch_sampler": [[0]],
            "batch_size": rng.choice([0, None, 1.5]),
            "drop_last": True,
            "num_workers": -1,
            "timeout": rng.choice([-1, 1]),
            "prefetch_factor": 2,
            "persistent_workers": True,
            "multiprocessing_context": "fork",
        }
        options.update(rng.sample(list(mistakes.items()), 1))
    return dataset, options, rng.choice([None, None, 2])


def story(cls, seed, workers):
    """All that a program can see of two or three passes: lengths, batches, kinds of error, and its own generators."""
    from tests.torch import data

    events, iterators = [], []

    def attempt(action):
        try:
            return action()
        except Exception as error:
            events.append(type(error))

    dataset, options, cut = arguments(seed, workers)
    data.seed_all(seed)
    loader = attempt(lambda: cls(dataset, **options))
    # What abandoned workers have drawn from a stream depends on timing, in torch too.
    cut = None if workers and isinstance(dataset, data.Stream) else cut
    for limit in [] if loader is None else [cut, None] if workers else [None, cut, None]:
        events.append(attempt(lambda: len(loader)))
        batches = attempt(lambda: iter(loader))
        for _ in itertools.islice(range(0 if batches is None else 100), limit):
            attempt(lambda batches=batches: events.append(data.plain(next(batches))))
            if events[-1] is StopIteration:
                break
        events.append(data.plain(data.draws()))
        iterators.append(batches)
    # Left to the garbage collector, each of torch's workers takes five seconds to end.
    for batches in iterators if workers else []:
        batches._shutdown_workers()
    return events


def check(torch, seed, workers):
    ours, theirs = story(fl.torch.DataLoader, seed, workers), story(torch.utils.data.DataLoader, seed, workers)
    assert ours == theirs, (seed, arguments(seed, workers))


def test_it_is_a_torch_dataloader_with_the_same_parameters_and_one_more(torch):
    assert issubclass(fl.torch.DataLoader, torch.utils.data.DataLoader)
    *ours, added = inspect.signature(fl.torch.DataLoader).parameters.values()
    assert ours == list(inspect.signature(torch.utils.data.DataLoader).parameters.values())
    assert added.name == "snapshot_every_n_steps"


def test_without_workers_it_gives_torchs_batches_and_errors(torch):
    for seed in range(300):
        check(torch, seed, 0)


@pytest.mark.parametrize("seed", heavy_after(6, range(30)))
def test_with_workers_it_gives_torchs_batches_and_errors(torch, seed):
    check(torch, seed, 1 + seed % 3)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from torch's half-made iterator
@pytest.mark.parametrize(
    "options",
    [{"prefetch_factor": 0}, {"prefetch_factor": -1}, {"multiprocessing_context": "threads"}, {"timeout": -1}],
    ids=str,
)
def test_bad_options_for_workers_raise_what_torch_raises(torch, options):
    def kind(cls):
        try:
            iter(cls(range(4), num_workers=1, **options))
        except (ValueError, AssertionError) as error:
            return type(error)

    assert kind(fl.torch.DataLoader) is kind(torch.utils.data.DataLoader) is not None
