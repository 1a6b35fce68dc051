"""The drop-in in the place of torchdata's StatefulDataLoader."""

import collections
import inspect
import io
import itertools
import json
import os
import random
import threading
import warnings

import numpy as np
import pytest

import feedline as fl

torch = pytest.importorskip("torch")

from tests.torch import data, stateful  # noqa: E402
from tests.torch.stateful import reads  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital"),
    pytest.mark.filterwarnings("error:the IterableDataset", "error:the state of the dataset"),
]
heavy = pytest.mark.heavy
SETUPS = {"inline": {}, "workers": {"num_workers": 3}, "persistent": {"num_workers": 3, "persistent_workers": True}}
EACH_SETUP = ["inline", pytest.param("workers", marks=heavy), pytest.param("persistent", marks=heavy)]
KINDS = [
    stateful.CountsEpochs,
    stateful.ResumesOnce,
    stateful.OwnIterator,
    stateful.StateInIterator,
    stateful.EpochOnly,
    stateful.Noisy,
]


@pytest.fixture
def torchdata():
    return pytest.importorskip("torchdata.stateful_dataloader")


def make(dataset, setup="inline", state=None, loader_class=None, **options):
    loader_class = loader_class or fl.torch.DataLoader
    loader = loader_class(dataset, **{"batch_size": 2, "collate_fn": list} | SETUPS[setup] | options)
    if state is not None:
        loader.load_state_dict(state)
    return loader


def cases(kinds, **with_workers):
    """Every kind without workers, and the kinds that are named for each other setup."""
    listed = {"inline": {*kinds, *itertools.chain(*with_workers.values())}} | with_workers
    return [
        pytest.param(kind, setup, marks=[] if setup == "inline" else heavy)
        for setup, chosen in listed.items()
        for kind in sorted(chosen, key=lambda kind: kind.__name__)
    ]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def stopped(loader, batches):
    """The state after `batches`, and the rest of that pass."""
    loop = iter(loader)
    for _ in range(batches):
        next(loop)
    return loader.state_dict(), list(loop)


def passes(loader, count):
    return [batch for _ in range(count) for batch in loader]


@pytest.mark.parametrize(
    ("kind", "setup"),
    cases(
        KINDS, workers=[stateful.StateInIterator, stateful.Noisy], persistent=set(KINDS) - {stateful.StateInIterator}
    ),
)
def test_a_state_from_any_moment_of_two_passes_goes_on_as_the_unbroken_run(kind, setup):
    loader, whole = make(kind(), setup), []
    moments = [(0, saved(loader))]
    for _ in range(2):
        loop = iter(loader)
        moments.append((len(whole), saved(loader)))
        for batch in loop:
            whole.append(batch)
            moments.append((len(whole), saved(loader)))
        moments.append((len(whole), saved(loader)))
    length = len(whole) // 2
    whole += passes(loader, 2)
    assert whole == passes(make(kind(), setup, loader_class=torch.utils.data.DataLoader), 4)
    for done, state in moments[: len(moments) // 2 + 1] if setup == "workers" else moments:
        again = make(kind(), setup, state)
        assert saved(make(kind(), setup, saved(again))) == saved(again)
        end = (done // length + 1) * length
        reads()
        assert list(again) == whole[done:end], done
        if kind is not stateful.EpochOnly:  # which has no position, and is replayed
            assert reads() == sum(map(len, whole[done:end])), done
        if setup != "workers":
            assert list(again) == whole[end : end + length], done


@pytest.mark.parametrize(
    ("kind", "setup"),
    cases(KINDS, workers=[stateful.ShufflesGlobally], persistent=[stateful.ResumesOnce, stateful.Noisy]),
)
def test_a_run_that_is_resumed_after_every_batch_is_the_unbroken_run(kind, setup):
    data.seed_all(0)
    whole = passes(make(kind(), setup), 1 if kind is stateful.ShufflesGlobally else 2)
    data.seed_all(0)
    state = None
    for done, expected in enumerate(whole):
        loader = make(kind(), setup, state)
        loop = iter(loader)
        if done % 3 == 2:
            loop = iter(loader := make(kind(), setup, saved(loader)))
        assert next(loop) == expected, done
        state = saved(loader)
        data.draws()


@pytest.mark.parametrize("setup", EACH_SETUP)
@pytest.mark.parametrize("kind", [stateful.CountsEpochs, stateful.OwnIterator, stateful.StateInIterator])
def test_it_resumes_with_the_batches_and_the_reads_of_torchdata(torchdata, kind, setup):
    results = []
    for loader_class in (torchdata.StatefulDataLoader, fl.torch.DataLoader):
        loader = make(kind(), setup, loader_class=loader_class, snapshot_every_n_steps=1)
        list(loader)
        state, rest = stopped(loader, 2)
        reads()
        results.append((rest, list(make(kind(), setup, state, loader_class)), reads()))
    assert results[0] == results[1]


@heavy
def test_a_state_loads_into_persistent_workers_that_have_run():
    loader = make(stateful.CountsEpochs(), "persistent")
    fresh = saved(loader)
    first = list(loader)
    between = saved(loader)
    inside, rest = stopped(loader, 4)
    loader.load_state_dict(inside)
    assert list(loader) == rest
    loader.load_state_dict(between)
    assert list(loader)[4:] == rest
    loader.load_state_dict(fresh)
    assert list(loader) == first


@pytest.mark.parametrize("setup", ["inline", "workers"])
@pytest.mark.parametrize("finished", [False, True])
def test_set_epoch_after_a_load_has_the_last_word(setup, finished):
    loader = make(stateful.EpochOnly(), setup)
    state, _ = stopped(loader, 2)
    again = make(stateful.EpochOnly(), setup, saved(loader) if finished else state)
    again.dataset.set_epoch(5)
    loader.dataset.set_epoch(5)
    assert list(again) == list(loader)


def test_a_dataset_may_keep_a_global_generator_in_its_state():
    class Draws(stateful.CountsEpochs):
        def __iter__(self):
            return ((item, random.random()) for item in super().__iter__())

        def state_dict(self):
            return super().state_dict() | {"rng": random.getstate()}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            random.setstate(state["rng"])

    state, rest = stopped(make(Draws()), 1)
    assert list(make(Draws(), state=state)) == rest


class Long(stateful.Carries):
    snapshots = 0

    def __iter__(self):
        while self.at < 24:
            self.at += 1
            yield stateful.count((data.whereabouts()[0], self.at, complex(self.snapshots)))  # unseen by replay checks

    def state_dict(self):
        self.snapshots += 1
        return super().state_dict()


@pytest.mark.parametrize(
    ("every", "cargo", "done", "snapshots", "replayed"),
    [
        ("auto", 0, 13, 24, 0),
        (8, 0, 16, 6, 0),
        (8, 0, 13, 6, 5),
        (None, 0, 13, 0, 13),
        pytest.param("auto", 3, 13, 6, 5, marks=heavy),
        pytest.param(1, 3, 13, 24, 0, marks=heavy),
    ],
)
def test_fewer_snapshots_cost_a_short_replay_and_change_no_batch(every, cargo, done, snapshots, replayed):
    options = {"num_workers": 2, "batch_size": 1, "snapshot_every_n_steps": every}
    state, rest = stopped(make(Long(bytes(cargo * 2**20)), **options), done)
    assert rest[-1][0][2] == snapshots
    reads()
    assert [row[:2] for (row,) in make(Long(), state=state, **options)] == [row[:2] for (row,) in rest]
    assert reads() == len(rest) + replayed


def test_a_map_style_dataset_catches_up_from_its_last_snapshot():
    options = {"num_workers": 2, "batch_size": 1, "shuffle": True, "snapshot_every_n_steps": 4}
    state, rest = stopped(make(stateful.Noisy(), **options), 7)
    assert list(make(stateful.Noisy(), state=json.loads(json.dumps(state)), **options)) == rest


def test_a_replay_from_a_snapshot_that_comes_out_differently_gets_a_warning():
    class Unseeded(Long):
        def __iter__(self):
            return (os.urandom(8) for _ in super().__iter__())

    options = {"num_workers": 1, "snapshot_every_n_steps": 2}
    state, _ = stopped(make(Unseeded(), **options), 3)
    with pytest.warns(UserWarning, match="repeats or omits"):
        iter(make(Unseeded(), state=state, **options))


def test_the_arguments_are_those_of_torchdata(torchdata):
    names = list(inspect.signature(fl.torch.DataLoader).parameters)
    assert set(names) <= set(inspect.signature(torchdata.StatefulDataLoader).parameters)
    with pytest.raises(fl.ConfigError, match="snapshot_every_n_steps"):
        make(range(4), snapshot_every_n_steps=-1)


@heavy
def test_lightning_keeps_the_interval_when_it_swaps_the_sampler():
    utilities = pytest.importorskip("lightning.pytorch.utilities.data")
    with pytest.importorskip("lightning.fabric.utilities.data")._replace_dunder_methods(
        torch.utils.data.DataLoader, "dataset"
    ):
        watched = fl.torch.DataLoader(range(4), 2, snapshot_every_n_steps=7)
    for loader in (watched, fl.torch.DataLoader(range(4), 2, snapshot_every_n_steps=7)):
        rebuilt = utilities._update_dataloader(loader, [3, 1])
        assert (rebuilt.snapshot_every_n_steps, [batch.tolist() for batch in rebuilt]) == (7, [[3, 1]])


CARGO = {
    "tensors": [torch.arange(6).reshape(2, 3).T, torch.tensor(1.5).bfloat16(), torch.empty(0, 2), torch.tensor([True])],
    "arrays": (np.arange(6.0).reshape(2, 3).T, np.array(["a", "bc"]), np.empty((0, 2)), np.uint64(2**63)),
    3: {(1, 2): b"\x00\xff", "tuple": {4}, None: 2**100},
    "ordered": collections.OrderedDict(b=[], a={}),
}


def through_torch_save(state, *, weights_only=True):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def test_values_keep_their_types_through_json_and_a_weights_only_load():
    state, rest = stopped(make(stateful.Carries(CARGO)), 1)
    again = make(stateful.Carries(), state=through_torch_save(json.loads(json.dumps(through_torch_save(state)))))
    assert list(again) == rest
    assert data.plain(again.dataset.cargo) == data.plain(CARGO)


def test_other_objects_are_left_to_the_checkpoints_own_pickle():
    state, rest = stopped(make(stateful.Carries(collections.deque([1, 2], 5))), 1)
    again = make(stateful.Carries(), state=through_torch_save(state, weights_only=False))
    assert list(again) == rest
    assert (list(again.dataset.cargo), again.dataset.cargo.maxlen) == ([1, 2], 5)


@heavy
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("setup", ["inline", "persistent"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (lambda: stateful.Carries([CARGO, range(3)]), {}),
        (stateful.StateInIterator, {}),
        (stateful.Noisy, {"shuffle": True}),
        (lambda: range(9), {"shuffle": True, "snapshot_every_n_steps": 1}),
        (lambda: range(9), {"shuffle": True}),
        (lambda: range(9), {"sampler": fl.torch.DistributedSampler(range(9))}),
        (stateful.CountsEpochs, {"snapshot_every_n_steps": None}),
    ],
    ids=["dataset", "iterator", "map-style", "stateless", "default", "sampler", "no snapshots"],
)
def test_a_distributed_checkpoint_loads_into_a_fresh_loader(tmp_path, kind, options, setup):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    loader, again = make(kind(), setup, **options), make(kind(), setup, **options)
    loop = iter(loader)
    next(loop), next(loop)
    checkpoint.save({"loader": loader}, checkpoint_id=tmp_path)
    rest = list(loop)
    checkpoint.load({"loader": again}, checkpoint_id=tmp_path)
    assert list(again) == rest


@heavy
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", [stateful.EpochOnly, stateful.StateInIterator, stateful.Noisy])
def test_a_distributed_checkpoint_of_version_1_loads_though_the_dataset_has_a_state(tmp_path, kind):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    loader = make(kind(), generator=torch.Generator().manual_seed(1), snapshot_every_n_steps=None)
    list(loader)
    assert loader.state_dict()["version"] == 1
    checkpoint.save({"loader": loader}, checkpoint_id=tmp_path)
    again = make(kind(), generator=torch.Generator())
    checkpoint.load({"loader": again}, checkpoint_id=tmp_path)
    assert again.state_dict() == loader.state_dict()


@pytest.mark.parametrize("kind", [stateful.CountsEpochs, stateful.Noisy])
def test_another_number_of_workers_is_refused(kind):
    loader = make(kind(), "persistent")
    inside, _ = stopped(loader, 2)
    for state, workers in itertools.product([inside, saved(loader)], [0, 2]):
        with pytest.raises(fl.StateError, match=f"num_workers=3.*num_workers={workers}"):
            make(kind(), state=state, num_workers=workers)
    assert len(list(make(kind(), state=saved(loader), snapshot_every_n_steps=None))) > 3


def test_a_map_style_state_that_all_workers_share_suits_any_number_of_them():
    class Scaled(stateful.Counter, data.Mapped):
        def __getitem__(self, index):
            return index * self.at

    dataset = Scaled(9)
    dataset.at = 7
    state, rest = stopped(make(dataset, "workers"), 2)
    assert list(make(Scaled(9), state=state)) == list(make(Scaled(9), state=state, num_workers=1)) == rest


def test_the_stream_of_another_rank_is_replayed_and_not_given_this_ranks_state(monkeypatch):
    class Ranked(stateful.Carries):
        def __iter__(self):
            return ((self.cargo, item) for item in super().__iter__())

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    state, _ = stopped(make(Ranked(0)), 2)
    monkeypatch.setenv("RANK", "1")
    with pytest.warns(UserWarning, match="save a state on each rank"):
        again = make(Ranked(1), state=state)
    assert list(again) == list(make(Ranked(1)))[2:]


@pytest.mark.parametrize("every", ["auto", pytest.param(4, marks=heavy)])
def test_the_replacement_of_a_dead_worker_gets_its_state(tmp_path, every):
    def die_once(index):
        if index in (1, 6) and (tmp_path / str(index)).exists():
            (tmp_path / str(index)).unlink()
            os._exit(1)

    options = {"num_workers": 2, "persistent_workers": True, "batch_size": 1, "snapshot_every_n_steps": every}
    loader, unharmed = make(stateful.Noisy(die_once), **options), make(stateful.Noisy(), **options)
    for _ in range(2):
        (tmp_path / "1").touch(), (tmp_path / "6").touch()
        assert list(loader) == list(unharmed)
        assert not any(tmp_path.iterdir())
    idle = loader._iterator._group._pool.pids()[0]
    os.kill(idle, 9)
    assert list(loader) == list(unharmed)


def test_a_sample_that_kills_every_worker_is_named_and_the_pass_can_go_on():
    loop = iter(make(stateful.Noisy(lambda index: index == 2 and os._exit(1)), num_workers=1))
    next(loop)
    with pytest.raises(fl.WorkerError, match=r"in a row died on .*\[2, 3\]"):
        next(loop)
    assert [item // 1000 for batch in loop for item in batch] == [4, 5, 6, 7, 8]


@heavy
def test_new_persistent_workers_take_over_a_streams_state_or_warn():
    loader, unbroken = make(stateful.CountsEpochs(), "persistent"), make(stateful.CountsEpochs(), "persistent")
    first = list(loader)
    loader._iterator._shutdown_workers()
    assert first + list(loader) == passes(unbroken, 2)
    next(iter(loader))
    loader._iterator._shutdown_workers()
    with pytest.warns(UserWarning, match="ended inside a pass"):
        assert list(loader) == first


class NeedsArguments(stateful.CountsEpochs):
    def state_dict(self, samples):
        return super().state_dict()


@pytest.mark.parametrize("setup", ["inline", "workers"])
@pytest.mark.parametrize("kind", [NeedsArguments, lambda: stateful.Carries(threading.Lock())], ids=["raises", "lock"])
def test_a_state_that_cannot_be_taken_stops_no_pass_and_is_replayed_with_a_warning(kind, setup):
    loader = make(kind(), setup)
    loop = iter(loader)
    next(loop), next(loop)
    with pytest.warns(UserWarning, match="could not be taken"):
        state = saved(loader)
    assert list(make(kind(), setup, state)) == list(loop)


class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self):
        rows = fl.from_sequence(range(12)).shuffle().map(stateful.count)
        self.inner = fl.Loader(rows, global_batch_size=2, workers=0)
        self.state_dict, self.load_state_dict = self.inner.state_dict, self.inner.load_state_dict

    def __iter__(self):
        return (batch.tolist() for batch in self.inner)


@pytest.mark.filterwarnings("error")
def test_the_state_of_a_wrapped_native_loader_suits_any_rank(monkeypatch):
    loader = make(Wrapper(), batch_size=None)
    list(loader)
    state, rest = stopped(loader, 2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert list(make(Wrapper(), state=state, batch_size=None)) == [batch[1:] for batch in rest]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_wraps_a_native_loader_resumes_through_its_state(workers):
    options = {"batch_size": None, "num_workers": workers, "persistent_workers": bool(workers)}
    loader = make(Wrapper(), **options)
    whole, states = zip(*((batch, saved(loader)) for _ in range(3) for batch in loader), strict=True)
    for done in (6, 8):
        reads()
        assert passes(make(Wrapper(), state=states[done - 1], **options), 2) == list(whole[done:])
        assert reads() == 2 * len(whole[done:])


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=heavy)])
@pytest.mark.parametrize("name", ["random", "with replacement", "distributed", "batched"])
def test_the_samplers_of_torchdata_resume(torchdata, name, workers):
    def build(state=None):
        module, generator = torchdata.sampler, torch.Generator().manual_seed(int(state is None))
        options = {"sampler": module.StatefulDistributedSampler(range(18), 2, 1)}
        if name == "batched":
            options = {"batch_sampler": module.BatchSampler(options["sampler"], 2, False), "batch_size": 1}
        elif name != "distributed":
            options = {"sampler": module.RandomSampler(range(18), name != "random", 9, generator)}
        return make(range(18), state=state, num_workers=workers, **options)

    loader = build()
    whole, states = zip(*((batch, loader.state_dict()) for _ in range(3) for batch in loader), strict=True)
    for done in (2, 5, 7):
        assert passes(build(through_torch_save(states[done - 1])), 2) == list(whole[done : (done // 5 + 2) * 5])


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=heavy)])
def test_a_state_of_torchdata_is_refused_by_name(torchdata, workers):
    loader = make(stateful.CountsEpochs(), loader_class=torchdata.StatefulDataLoader, num_workers=workers)
    with pytest.raises(fl.StateError, match=r"torchdata.*finish that epoch"):
        make(stateful.CountsEpochs(), state=stopped(loader, 1)[0], num_workers=workers)


def test_a_damaged_state_or_a_dataset_without_the_methods_is_refused():
    state, _ = stopped(make(stateful.CountsEpochs()), 1)
    good, _ = state["pass"]
    texts = [None, "{", "[]", good.replace("inside", "beside"), good.replace("readers", "x")]
    for bad in [{"version": 2}, state | {"version": 3}, *(state | {"pass": (text, [])} for text in texts)]:
        with pytest.raises(fl.StateError):
            make(stateful.CountsEpochs(), state=bad)
    with pytest.raises(fl.StateError, match="has no load_state_dict"):
        make(data.Stream(8), state=state)


@pytest.mark.parametrize("setup", ["inline", "workers"])
def test_a_dataset_without_a_state_still_writes_version_1(setup):
    for dataset in (range(9), data.Stream(9)):
        loader = make(dataset, setup)
        with warnings.catch_warnings(action="error"):
            fresh = loader.state_dict()
        assert [state["version"] for state in (fresh, stopped(loader, 1)[0], loader.state_dict())] == [1, 1, 1]


@heavy
def test_spawned_workers_get_their_states():
    options = {"num_workers": 2, "multiprocessing_context": "spawn"}
    state, rest = stopped(make(stateful.OwnIterator(), **options), 3)
    assert list(make(stateful.OwnIterator(), state=state, **options)) == rest


@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs torch's in_order")
def test_batches_out_of_order_resume_with_each_item_once():
    state, rest = stopped(make(stateful.CountsEpochs(), "workers", in_order=False), 3)
    assert sorted(make(stateful.CountsEpochs(), "workers", state, in_order=False)) == sorted(rest)


@heavy
@pytest.mark.parametrize("setup", ["inline", "persistent"])
def test_accelerates_checkpoint_holds_the_datasets_state(tmp_path, setup):
    accelerate = pytest.importorskip("accelerate")
    accelerators = [accelerate.Accelerator(cpu=True) for _ in range(2)]
    loader, again = (fl.torch.prepare(one, make(stateful.CountsEpochs(), setup)) for one in accelerators)
    list(loader)
    loop = iter(loader)
    next(loop), next(loop)
    accelerators[0].save_state(tmp_path)
    rest = list(loop)
    accelerators[1].load_state(tmp_path)
    reads()
    assert list(again) == rest
    assert reads() == sum(map(len, rest))
    assert list(again) == list(loader)
