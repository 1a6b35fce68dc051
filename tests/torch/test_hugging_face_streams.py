"""A Hugging Face stream under the drop-in, side by side with torchdata."""

import copy
import inspect
import json
from contextlib import nullcontext

import pytest

import feedline as fl

torch = pytest.importorskip("torch")
datasets = pytest.importorskip("datasets")
torchdata = pytest.importorskip("torchdata.stateful_dataloader")

import pyarrow as pa  # noqa: E402
import pyarrow.parquet as pq  # noqa: E402
from datasets.distributed import split_dataset_by_node  # noqa: E402
from packaging.version import Version  # noqa: E402

from tests.torch.stateful import count, reads  # noqa: E402

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore", "error:the IterableDataset")]
FILES, ROWS = 8, 50
INTERLEAVES = "max_buffer_input_shards" in inspect.signature(datasets.IterableDataset.shuffle).parameters
MAPS_LOSE_ROWS = Version(datasets.__version__) < Version("5.0.1")
needs_exact_maps = pytest.mark.skipif(MAPS_LOSE_ROWS, reason="such a stream is replayed")


@pytest.fixture(autouse=True)
def no_pause_after_a_shuffled_pass(monkeypatch):
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stream")
    for file in range(FILES):
        pq.write_table(pa.table({"id": range(file * ROWS, (file + 1) * ROWS)}), folder / f"{file}.parquet", 20)
    return datasets.IterableDataset.from_generator(
        rows, gen_kwargs={"files": sorted(map(str, folder.iterdir()))}
    ), datasets.load_dataset(str(folder), split="train", streaming=True, cache_dir=str(folder.with_name("cache")))


def rows(files):
    for file in files:
        yield from map(count, pq.read_table(file).to_pylist())


def stream(base, form):
    generated, parquet = base
    dataset = generated.map(dict) if form == "generator" else parquet.map(count)
    if "shuffled" in form:
        dataset = dataset.shuffle(seed=1, buffer_size=20, **({"max_buffer_input_shards": 2} if INTERLEAVES else {}))
    if "node" in form:
        dataset = split_dataset_by_node(dataset, rank=1, world_size=2)
    if "epoch" in form:
        dataset.set_epoch(3)
    return dataset


def ids(rows):
    return [row["id"] for row in rows]


def make(dataset, workers, state=None, loader_class=fl.torch.DataLoader, **options):
    loader = loader_class(dataset, batch_size=10, num_workers=workers, collate_fn=ids, **options)
    if state is not None:
        loader.load_state_dict(state)
    return loader


def stopped(loader):
    loop = iter(loader)
    for _ in range(15):
        next(loop)
    return json.loads(json.dumps(loader.state_dict())), list(loop)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("form", ["parquet", "generator", "shuffled", "epoch", "node", "shuffled, epoch, node"])
def test_a_resume_reads_no_more_rows_than_under_torchdata(base, form, workers):
    if MAPS_LOSE_ROWS and form != "generator":
        pytest.skip("such a stream is replayed")
    results = []
    for loader_class in (torchdata.StatefulDataLoader, fl.torch.DataLoader):
        state, rest = stopped(make(stream(base, form), workers, None, loader_class))
        reads()
        results.append((rest, list(make(stream(base, form), workers, state, loader_class)), reads()))
    (their_rest, theirs, their_reads), (rest, ours, our_reads) = results
    assert (rest, ours) == (their_rest, theirs)
    assert our_reads <= their_reads
    assert ours == rest or "shuffled" in form  # Hugging Face's state leaves out the shuffle buffer


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stage", ["none", "map", "batched map", "filter"])
def test_no_release_of_datasets_loses_rows_in_a_resume(base, stage, workers):
    def build(state=None):
        stages = {
            "none": lambda rows: rows,
            "map": lambda rows: rows.map(dict),
            "batched map": lambda rows: rows.map(dict, batched=True, batch_size=8),
            "filter": lambda rows: rows.filter(lambda row: row["id"] % 7),
        }
        return make(stages[stage](copy.deepcopy(base[1])), workers, state)

    state, rest = stopped(build())
    with pytest.warns(UserWarning, match="upgrade datasets") if MAPS_LOSE_ROWS and stage != "none" else nullcontext():
        assert list(build(state)) == rest


class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


@needs_exact_maps
@pytest.mark.parametrize(
    ("form", "workers", "wrapped"),
    [("shuffled", 2, False), ("shuffled, epoch", 0, False), ("shuffled, epoch, node", 2, False), ("shuffled", 0, True)],
)
def test_a_shuffle_buffer_gets_a_warning_whose_remedy_resumes_exactly(base, form, workers, wrapped):
    def build(form, state=None, **options):
        return make(Wrapper(stream(base, form)) if wrapped else stream(base, form), workers, state, **options)

    state, rest = stopped(build(form))
    form = form.replace("epoch", "")  # the state brings it
    with pytest.warns(UserWarning, match="shuffle buffer.*snapshot_every_n_steps=None"):
        build(form, state)
    assert list(build(form, state, snapshot_every_n_steps=None)) == rest


@pytest.mark.skipif(not INTERLEAVES, reason="needs a shuffle that interleaves files")
def test_a_stream_that_cannot_load_its_own_state_is_replayed(base):
    def build(state=None):
        return make(stream(base, "parquet").shuffle(seed=1, buffer_size=20), 2, state)

    state, rest = stopped(build())
    assert list(build(state)) == rest


@pytest.mark.parametrize("workers", [0, 2])
def test_the_passes_after_a_resumed_one_are_whole(base, workers):
    def build(state=None):
        return make(stream(base, "parquet"), workers, state, persistent_workers=bool(workers))

    loader = build()
    whole = list(loader)
    between = loader.state_dict()
    loop = iter(loader)
    next(loop)
    again = build(loader.state_dict())
    assert list(again) == whole[1:]
    assert list(again) == list(build(between)) == whole


def test_the_epoch_comes_back_with_the_state(base):
    state, rest = stopped(make(stream(base, "epoch"), 2))
    assert list(make(stream(base, "parquet"), 2, state)) == rest
