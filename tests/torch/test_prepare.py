"""`prepare` in one process. `tests/frameworks/test_accelerate.py` runs it on several."""

import itertools
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest

import feedline as fl

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("error::UserWarning:feedline", "error::UserWarning:tests")]
torch = pytest.importorskip("torch")

from tests.torch import samplers  # noqa: E402

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-accelerate-1.json"


@pytest.fixture
def accelerate():
    module = pytest.importorskip("accelerate")
    yield module
    module.state.AcceleratorState._reset_state(reset_partial_state=True)
    module.state.GradientState._reset_state()


@pytest.fixture
def start(accelerate):
    """Begins a run, and returns its accelerator and its prepared loader."""

    def start(loader, **options):
        accelerator = accelerate.Accelerator(cpu=True, **options)
        return accelerator, fl.torch.prepare(accelerator, loader)

    return start


class Numbers(torch.utils.data.IterableDataset):
    def __init__(self, fails_at=None):
        self.epoch, self.fails_at = 0, fails_at

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for place, number in enumerate(random.Random(self.epoch).sample(range(11), 11)):
            if place == self.fails_at:
                raise OSError("unreadable")
            yield number


class Counting(torch.utils.data.IterableDataset):
    """Goes on from its state, which also holds `extra`."""

    def __init__(self, extra=None):
        self.next, self.extra = 0, extra

    def __iter__(self):
        while self.next < 11:
            self.next += 1
            yield self.next - 1
        self.next = 0

    def state_dict(self):
        return {"next": self.next, "extra": self.extra}

    def load_state_dict(self, state):
        self.next, self.extra = state["next"], state["extra"]


class OwnStateSampler(torch.utils.data.Sampler):
    """Its order comes from a generator that only its state can restore."""

    def __init__(self):
        self.rng, self.left = random.Random(0), []

    def __len__(self):
        return 11

    def __iter__(self):
        self.left = self.left or self.rng.sample(range(11), 11)
        while self.left:
            yield self.left.pop()

    def state_dict(self):
        return {"rng": self.rng.getstate(), "left": self.left}

    def load_state_dict(self, state):
        self.rng.setstate(state["rng"])
        self.left = state["left"]


def drop_in(data=range(11), size=3, **options):
    return fl.torch.DataLoader(data, size, **options)


# Each has 11 samples in 4 batches.
LOADERS = {
    "loader": lambda: fl.Loader(fl.from_sequence(range(11)).shuffle(), 3, workers=0),
    "finite stream": lambda: fl.Loader(fl.from_iterable(lambda: range(11)), 3, workers=0),
    "shuffle": lambda: drop_in(shuffle=True),
    "persistent": lambda: drop_in(shuffle=True, num_workers=2, persistent_workers=True),
    "distributed": lambda: drop_in(sampler=fl.torch.DistributedSampler(range(11)), num_workers=1),
    "torch's distributed": lambda: drop_in(sampler=torch.utils.data.DistributedSampler(range(11), 1, 0)),
    "sampler's state": lambda: drop_in(sampler=OwnStateSampler()),
    **{kind.__name__: lambda kind=kind: drop_in(sampler=kind()) for kind in samplers.KINDS},
    "shuffles anew, with a worker": lambda: drop_in(sampler=samplers.ShufflesAnew(), num_workers=1),
    "unbatched": lambda: drop_in(np.array_split(np.arange(11), 4), None, shuffle=True),
    "stream": lambda: drop_in(Numbers()),
    "stream in a worker": lambda: drop_in(Numbers(), num_workers=1, collate_fn=torch.tensor),
    "dataset's state": lambda: drop_in(Counting()),
    "dataset's state in a worker": lambda: drop_in(Counting(), num_workers=1),
}


def listed(loader):
    return [batch.tolist() for batch in loader]


def until(epochs, loader):
    return [batch for _ in range(loader.epoch, epochs) for batch in listed(loader)]


@pytest.mark.parametrize("name", LOADERS)
def test_every_checkpoint_goes_on_after_the_last_batch_received(start, name, tmp_path):
    accelerator, loader = start(LOADERS[name]())
    whole = []
    accelerator.save_state(tmp_path / "0")
    for batch in itertools.chain(loader, loader, loader):
        whole.append(batch.tolist())
        accelerator.save_state(tmp_path / str(len(whole)))
    assert sorted(itertools.chain(*whole)) == sorted([*range(11)] * 3)
    for stop in (0, 1, 2, 3, 4, 6, 8):
        accelerator, loader = start(LOADERS[name]())
        accelerator.load_state(tmp_path / str(stop))
        accelerator.save_state(tmp_path / "again")
        accelerator.load_state(tmp_path / "again")
        loader.set_epoch(stop // 4)
        assert until(3, loader) == whole[stop:], stop


def test_saving_warns_of_what_the_loop_has_changed_in_the_sampler(start, tmp_path):
    accelerator, loader = start(drop_in(sampler=(sampler := samplers.NoPosition())))
    batches = iter(loader)
    next(batches)
    sampler.passes += 1
    with pytest.warns(UserWarning, match="NoPosition has changed since it gave its last batch"):
        accelerator.save_state(tmp_path)


def test_torchdatas_sampler_is_drawn_again_from_the_start_of_a_later_epoch(start, tmp_path):
    def build():
        module = pytest.importorskip("torchdata.stateful_dataloader.sampler")
        sampler = module.StatefulDistributedSampler(range(11), 1, 0)
        return drop_in(size=1, batch_sampler=module.BatchSampler(sampler, 3, False))

    whole = until(3, start(build())[1])
    accelerator, loader = start(build())
    list(itertools.islice(itertools.chain(loader, loader), 6))
    accelerator.save_state(tmp_path)
    accelerator, loader = start(build())
    accelerator.load_state(tmp_path)
    assert until(3, loader) == whole[6:]


@pytest.mark.parametrize("name", ["loader", "shuffle", "stream"])
@pytest.mark.parametrize("function", [False, True])
def test_skipping_after_load_state_never_skips_twice(accelerate, start, name, function, tmp_path):
    accelerator, loader = start(LOADERS[name]())
    skip = accelerate.skip_first_batches if function else accelerator.skip_first_batches
    whole = []
    for batch in itertools.chain(loader, loader):
        whole.append(batch.tolist())
        accelerator.save_state(tmp_path / str(len(whole)))

    accelerator.load_state(tmp_path / "2")
    assert listed(skip(loader, 2)) + listed(loader) == whole[2:]
    for miscounted in (0, 3):
        accelerator.load_state(tmp_path / "2")
        with pytest.warns(UserWarning, match="already goes on after batch 2 of epoch 0"):
            assert listed(skip(loader, miscounted)) == whole[2:4]
    accelerator.load_state(tmp_path / "4")
    assert listed(skip(loader, 0)) == whole[4:]
    accelerator.load_state(tmp_path / "4")
    assert [listed(skip(loader, 4)), listed(loader)] == [[], whole[4:]]


@pytest.mark.parametrize("name", ["loader", "finite stream", "distributed", "stream"])
def test_a_loader_that_skips_ends_the_epoch_of_the_one_that_it_was_made_from(start, name):
    whole = until(3, start(LOADERS[name]())[1])
    accelerator, loader = start(LOADERS[name]())
    assert listed(accelerator.skip_first_batches(loader, 3)) == whole[3:4]
    assert listed(accelerator.skip_first_batches(loader, 9)) == []
    assert listed(loader) == whole[8:]


@pytest.mark.parametrize("native", [False, True])
def test_skipped_batches_are_not_loaded(start, native):
    class Watched(list):
        def __getitem__(self, index):
            read.append(index)
            return index

    read, data = [], Watched(range(11))
    accelerator, loader = start(fl.Loader(data, 3, workers=0) if native else drop_in(data))
    skipping = accelerator.skip_first_batches(loader, 2)
    assert (len(loader), len(skipping), skipping.total_batch_size, skipping.total_dataset_length) == (4, 2, 3, 11)
    listed(skipping)
    assert read == [6, 7, 8, 9, 10]


def test_automatic_checkpoint_naming_saves_every_loader_as_json(accelerate, start, tmp_path):
    def run():
        project = accelerate.utils.ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=2)
        accelerator, first = start(fl.Loader(range(11), 3, workers=0), project_config=project)
        accelerator.prepare(torch.utils.data.DataLoader(range(3)))
        return accelerator, first, fl.torch.prepare(accelerator, drop_in(size=2))

    accelerator, first, second = run()
    for _ in itertools.islice(zip(first, second, strict=False), 3):
        accelerator.save_state()
    files = sorted((tmp_path / "checkpoints" / "checkpoint_2").glob("feedline*"))
    assert [json.loads(file.read_text())["version"] for file in files] == [1, 1]
    accelerator, first, second = run()
    accelerator.load_state()
    assert (listed(first), listed(second)) == ([[9, 10]], [[6, 7], [8, 9], [10]])


def test_checkpoints_of_the_first_format_still_load(start, tmp_path):
    for name, case in json.loads(FIXTURE.read_text()).items():
        (tmp_path / "feedline_loader_0_0.json").write_text(json.dumps(case["file"]))
        accelerator, loader = start(LOADERS[name]())
        accelerator.load_state(tmp_path)
        assert until(3, loader) == case["rest"]


def test_a_datasets_state_may_hold_tensors_but_no_object_that_needs_a_pickle(start, tmp_path):
    accelerator, loader = start(drop_in(Counting({1: (torch.ones(2, dtype=torch.bfloat16), np.arange(2))})))
    next(iter(loader))
    accelerator.save_state(tmp_path)
    accelerator, loader = start(drop_in(Counting()))
    accelerator.load_state(tmp_path)
    assert next(iter(loader)).tolist() == [3, 4, 5]
    tensor, array = loader.dataset.extra[1]
    assert (tensor.dtype, tensor.tolist(), array.tolist()) == (torch.bfloat16, [1, 1], [0, 1])

    with pytest.raises(fl.StateError, match="holds a Random"):
        start(drop_in(Counting(random.Random())))[0].save_state(tmp_path)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda text: text[:50], "damaged"),
        (lambda text: "[]", "not the state"),
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "has version 2"),
        (lambda text: json.dumps(json.loads(text) | {"epoch": "1"}), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"accumulation": None}), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"loader": {"object": 0}}), "damaged"),
    ],
    ids=["cut", "foreign", "later", "epoch", "accumulation", "loader"],
)
def test_a_bad_file_is_a_state_error(start, edit, words, tmp_path):
    accelerator, _ = start(drop_in())
    accelerator.save_state(tmp_path)
    file = tmp_path / "feedline_loader_0_0.json"
    file.write_text(edit(file.read_text()))
    with pytest.raises(fl.StateError, match=words):
        accelerator.load_state(tmp_path)


def test_files_that_an_older_run_left_in_the_folder_are_never_taken_for_the_position(start, tmp_path):
    accelerator, loader = start(drop_in())
    main, batches = tmp_path / "feedline_loader_0_0.json", iter(loader)
    for process, processes in [(1, 2), (2, 4)]:
        next(batches)
        accelerator.save_state(tmp_path)
        main.write_text(json.dumps(json.loads(main.read_text()) | {"processes": processes}))
        (tmp_path / f"feedline_loader_0_{process}.json").write_text(main.read_text())
    accelerator.load_state(tmp_path)
    assert listed(loader) == [[6, 7, 8], [9, 10]]
    main.unlink()  # as on a second machine with a disk of its own
    with pytest.raises(fl.StateError, match="runs on different numbers of processes"):
        accelerator.load_state(tmp_path)


def test_a_prepared_loader_is_saved_again_once_it_is_prepared_again(accelerate, start, tmp_path):
    first, loader = start(drop_in())
    first.free_memory()
    for accelerator in (first, accelerate.Accelerator(cpu=True)):
        assert fl.torch.prepare(accelerator, loader) is loader
        next(iter(loader))
        accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        assert listed(loader) == [[3, 4, 5], [6, 7, 8], [9, 10]]


def test_a_checkpoint_of_another_loader_is_refused_and_one_of_none_gets_a_warning(accelerate, start, tmp_path):
    start(LOADERS["loader"]())[0].save_state(tmp_path / "other")
    accelerate.Accelerator(cpu=True).save_state(tmp_path / "none")
    accelerator, loader = start(drop_in())
    with pytest.raises(fl.StateError, match="in the order in which they were prepared"):
        accelerator.load_state(tmp_path / "other")
    with pytest.warns(UserWarning, match="holds no state"):
        accelerator.load_state(tmp_path / "none")
    assert listed(accelerator.skip_first_batches(loader, 3)) == [[9, 10]]


def test_a_checkpoint_inside_a_loaders_step_goes_back_to_its_start_with_the_accumulation(start, tmp_path):
    def run(batches):
        for batch in itertools.islice(loader, batches):
            with accelerator.accumulate():
                yield batch.tolist(), accelerator.sync_gradients

    accelerator, loader = start(fl.Loader(range(16), 2, accumulate=2, workers=0), gradient_accumulation_steps=2)
    list(run(3))
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert list(run(2)) == [([4, 5], False), ([6, 7], True)]


def test_a_stream_that_fails_first_gives_the_batch_before(start):
    _, loader = start(drop_in(Numbers(fails_at=7)))
    batches = iter(loader)
    assert len([next(batches), next(batches)]) == 2
    with pytest.raises(OSError, match="unreadable"):
        next(batches)
    _, mended = start(drop_in(Numbers()))
    mended.load_state_dict(loader.state_dict())
    assert listed(mended) == listed(drop_in(Numbers()))[2:]


@pytest.mark.parametrize("name", ["loader", "shuffle", "stream"])
@pytest.mark.parametrize("placement", [True, False])
def test_batches_go_to_the_accelerators_device(accelerate, name, placement):
    accelerator = accelerate.Accelerator(cpu=True, device_placement=placement)
    accelerator.state.device = torch.device("meta")
    loader = fl.torch.prepare(accelerator, LOADERS[name]())
    assert {batch.device.type for batch in loader} == {"meta" if placement else "cpu"}


def test_the_workers_and_their_report_are_feedlines(start):
    _, loader = start(drop_in(num_workers=1, collate_fn=lambda _: os.getpid()))
    assert os.getpid() not in set(loader)
    assert (loader.num_workers, loader.report().batches) == (1, 4)


def test_a_loader_keeps_its_position_and_shares_it_with_the_prepared_one(start):
    loader = fl.Loader(range(11), 3, workers=0)
    loader.skip(1)
    _, prepared = start(loader)
    assert next(iter(prepared)).tolist() == [3, 4, 5]
    assert loader.state_dict()["position"] == 6


def test_the_drop_in_that_was_copied_warns_of_its_state(accelerate, start):
    loader = drop_in()
    start(loader)
    with pytest.warns(UserWarning, match="that feedline.torch.prepare returned"):
        state = loader.state_dict()
    loader = drop_in()
    loader.load_state_dict(state)
    with pytest.raises(fl.ConfigError, match="prepare it first"):
        start(loader)
    with pytest.warns(UserWarning, match="without its loaded state"):
        accelerate.Accelerator(cpu=True).prepare(loader)


def test_an_epoch_that_is_set_on_the_distributed_sampler_is_followed(start):
    plain, sampler = LOADERS["distributed"](), fl.torch.DistributedSampler(range(11))
    _, loader = start(drop_in(sampler=sampler))
    sampler.set_epoch(5)
    plain.sampler.set_epoch(5)
    assert (listed(loader), loader.epoch) == (listed(plain), 6)


def test_a_loop_that_was_left_no_longer_steers_the_accelerator(accelerate, start):
    accelerator, outer = start(drop_in())
    inner = fl.torch.prepare(accelerator, fl.Loader(range(1), 2, tail="pad", with_info=True, workers=0))
    for batch in outer:
        for rows, _ in accelerate.skip_first_batches(inner, 0):
            assert accelerator.gather_for_metrics(rows).tolist() == [0]
            break
        assert accelerator.gather_for_metrics(batch).tolist() == batch.tolist()
    assert not accelerator.gradient_state.in_dataloader


def test_replacements_are_left_out_of_metrics_and_values_that_hide_them_get_a_warning(start):
    data = fl.from_sequence(range(4)).map(lambda number: 6 // number)
    accelerator, loader = start(fl.Loader(data, 4, on_error="replace", workers=0))
    for batch in loader:
        assert accelerator.gather_for_metrics(batch).tolist() == [6, 3, 2]
        with pytest.warns(UserWarning, match="8 values for a batch of 4 rows"):
            accelerator.gather_for_metrics(batch.repeat(2))


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda: torch.utils.data.DataLoader(range(4)), {}, "other loaders to accelerator.prepare"),
        (lambda: fl.Loader(range(8), 2, accumulate=2), {"gradient_accumulation_steps": 3}, "make the two equal"),
        (lambda: drop_in(size=None), {}, "batch_size=None"),
        (lambda: fl.Loader(fl.from_sequence(range(4)).measure([1] * 4), batch_tokens=2), {}, "global_batch_tokens"),
    ],
    ids=["torch", "accumulation", "unbatched", "tokens"],
)
def test_what_cannot_work_is_refused(accelerate, start, make, options, words):
    with pytest.raises(fl.ConfigError, match=words):
        start(make(), dataloader_config=accelerate.DataLoaderConfiguration(split_batches=True), **options)
