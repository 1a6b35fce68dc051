"""Batches that are too large for each worker to hold its own, so that workers share their rows."""

import contextlib
import gc
import io
import itertools
import json
import os
import random
import signal
import threading
import time
import types
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

import feedline as fl
from feedline.loader import _active_workers, _budget
from tests.support import numbers, take
from tests.workers.helpers import Family, despite_load, eventually

ROWS, WORKERS, SHAPE = 32, 6, (4, 64, 64)  # batches of 2 MB
BOTH = pytest.mark.parametrize("backend", ["thread", "process"])
THREADS_OR_HEAVY = pytest.mark.parametrize("backend", ["thread", pytest.param("process", marks=pytest.mark.heavy)])


@pytest.fixture(autouse=True)
def small_budget(monkeypatch, request):
    """Three of these batches are in flight, as three of 154 MB are under the real budget."""
    if "real_budget" not in request.node.name:
        monkeypatch.setattr(_budget, "BYTES", 14 << 20)


def picture(index):
    return {"image": np.arange(index, index + 16384, dtype=np.float32).reshape(SHAPE), "label": index}


def pictures(count=8 * ROWS + 5):
    return numbers(count).shuffle().map(picture)


def photos():
    def encode(index):
        Image.effect_noise((40, 30), index + 1).convert("RGB").save(file := io.BytesIO(), "JPEG")
        return {"image": file.getvalue(), "label": index}

    decode = fl.image.Decode(72, crop="random_resized", flip=True, normalize="imagenet")
    return fl.from_sequence([encode(index) for index in range(5 * ROWS + 3)]).shuffle().map(decode, field="image")


def sharing(data, backend, **options):
    return fl.Loader(data, ROWS, workers=WORKERS, backend=backend, **options)


def plain(value):
    """All that tells two batches apart."""
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.strides, value.tobytes()
    if isinstance(value, list | tuple):
        return type(value), [plain(one) for one in value]
    if isinstance(value, dict):
        return [(name, plain(one)) for name, one in value.items()]
    return plain([value.ids, value.valid]) if hasattr(value, "valid") else (type(value), value)


def spans(loader, folder):
    loader.report().save_trace(path := folder / "trace.json")
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["name"] in ("slice", "batch")]


def assert_same_as_inline(data, backend, **options):
    """The batches are kept to the end, so none may be overwritten."""
    with sharing(data, backend, **options) as loader:
        found = list(loader)
    assert plain(found) == plain(list(fl.Loader(data, ROWS, workers=0, **options)))
    return loader


def find_owner(array):
    return find_owner(array.base) if isinstance(array.base, np.ndarray) else array


def first_time(path):
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        return True
    return False


def stack_images(samples):
    return np.stack([sample["image"] for sample in samples]), [sample["label"] for sample in samples]


def add_in_place(batch, info):
    batch["image"] += info.keys[:, None, None, None] % 7
    return batch


def odd_fields(sample):
    image, index = sample["image"], sample["label"]
    return {
        "pair": (image, image),
        "turned": image.transpose(1, 2, 0),
        "small": image[0, 0].astype(">i2"),
        "masked": np.ma.masked_less(image[0], index + 9),
        "text": str(index),
        "list": [image[0]] * (index % 3),
    }


class Columnar(fl.Source):
    def __len__(self):
        return 6 * ROWS

    def read(self, ids):
        first, second = (self.allocate((len(ids), *SHAPE), np.float32) for _ in range(2))
        first[...], second[...] = ids[:, None, None, None], -ids[:, None, None, None]
        last = np.repeat(ids, 4096).reshape(-1, 32, 32, 4).transpose(0, 3, 1, 2)
        return fl.Columns({"b": second, "a": first, "again": first, "last": last, "name": ids.astype(str).tolist()})


class Refills(fl.Transform):
    releases_gil = True
    scratch = threading.local()

    def __init__(self, wrap):
        self.wrap = wrap

    def apply(self, samples, keys):
        rows = vars(self.scratch).setdefault("rows", np.empty((ROWS, 3), int))
        rows[: len(samples)] = np.array(samples)[:, None]
        return [{"own": self.wrap(rows[row]), **picture(index)} for row, index in enumerate(samples)]


def ragged(index):
    return {"wave": np.full(9000 + 300 * (index % 50), index, np.float32), "label": index}


def bucketed(index):
    height, width = [(64, 64), (48, 80), (80, 48), (40, 104), (64, 64)][index // ROWS % 5]
    return {"image": np.arange(index, index + 4 * height * width, dtype="f4").reshape(4, height, width), "label": index}


class Buckets(fl.Transform):
    def apply(self, samples, keys):
        images = [bucketed(index)["image"] for index in samples]
        stacked = np.stack(images, out=self.allocate((len(images), *images[0].shape), np.float32))
        return fl.Columns({"image": stacked, "label": np.array(samples)})


CASES = {
    "Decode": lambda: (photos(), {}),
    "Decode and a map": lambda: (photos().map(lambda image: -image, field="image"), {}),
    "Decode and collate": lambda: (photos(), {"collate": stack_images}),
    "map_batch": lambda: (pictures(), {"map_batch": add_in_place, "with_info": True, "tail": "pad"}),
    "a list": lambda: (pictures().map(odd_fields), {"collate": list}),
    "odd fields": lambda: (pictures().map(odd_fields), {}),
    "columns": lambda: (fl.Dataset(Columnar()).shuffle(), {}),
    "concat": lambda: (fl.concat([fl.Dataset(Columnar()), fl.Dataset(Columnar()).map(dict)]).shuffle(), {}),
    "buckets": lambda: (numbers(12 * ROWS).map(bucketed), {}),
    "buckets from a transform": lambda: (numbers(12 * ROWS).map(Buckets()), {}),
    "buckets, collated": lambda: (numbers(12 * ROWS).map(Buckets()), {"collate": stack_images}),
    "padding": lambda: (numbers(200).map(ragged), {"collate": fl.pad_collate(mask="mask")}),
    "a stream": lambda: (fl.from_iterable(lambda: range(200)).map(picture), {}),
}
QUICK = {"Decode and collate", "map_batch"}


@pytest.mark.parametrize(
    ("case", "backend"),
    [(case, "thread") for case in CASES]
    + [pytest.param(case, "process", marks=[] if case in QUICK else pytest.mark.heavy) for case in CASES],
)
def test_shared_batches_are_those_of_one_worker(case, backend, tmp_path):
    data, options = CASES[case]()
    loader = assert_same_as_inline(data, backend, **options)
    names = [span["name"] for span in spans(loader, tmp_path)]
    assert names.count("slice") > 3 * names.count("batch")


@pytest.mark.heavy
def test_tensors_and_draws_from_the_global_generators_are_unchanged():
    torch = pytest.importorskip("torch")
    data = numbers(150).map(lambda _: (torch.rand(SHAPE), random.random()))
    assert_same_as_inline(data, "process", map_batch=lambda batch, info: (batch[0] + torch.rand(1), batch[1]))


@BOTH
def test_slices_are_written_into_a_few_buffers_that_become_the_batches(backend):
    class Marked(fl.Transform):
        def apply(self, samples, keys):
            out = self.allocate((len(samples), *SHAPE), np.float32)
            out[...] = np.array(samples)[:, None, None, None]
            return fl.Columns({"image": out, "at": [out.ctypes.data + row * out[0].nbytes for row in range(len(out))]})

    gc.disable()
    try:
        with sharing(numbers(40 * ROWS).map(Marked()), backend) as loader:
            seen = [(one["image"].ctypes.data, one["at"].tolist(), one["image"][-1].max()) for one in loader]
    finally:
        gc.enable()
    assert [last for _, _, last in seen] == list(range(ROWS - 1, 40 * ROWS, ROWS))
    assert len({start for start, _, _ in seen[5:]}) <= 8
    if backend == "thread":
        assert all(rows == list(range(start, start + ROWS * 65536, 65536)) for start, rows, _ in seen[5:])


class Stacks(fl.Transform):
    def apply(self, samples, keys):
        return np.stack(samples)


def read_own(samples):
    return stack_images(samples)[0], [int(np.ravel(getattr(one["own"], "row", one["own"]))[-1]) for one in samples]


@pytest.mark.filterwarnings("ignore:only . of the 6 workers")
@pytest.mark.parametrize(
    "make",
    [
        lambda data: data.map(Refills(lambda row: row)),
        lambda data: data.map(Refills(lambda row: row)).map(Stacks(), field="image"),
        lambda data: data.map(Refills(lambda row: np.lib.stride_tricks.sliding_window_view(row, 2))),
        lambda data: data.map(Refills(lambda row: types.SimpleNamespace(row=row))),
        lambda data: data.map(Refills(memoryview)),
    ],
    ids=["an array", "in a column", "read-only", "in an object", "a memoryview"],
)
def test_rows_of_a_buffer_that_the_next_slice_refills_are_right(make):
    with sharing(make(numbers(12 * ROWS)), "thread", collate=read_own) as loader:
        assert [row for _, rows in loader for row in rows] == list(range(12 * ROWS))


def test_rows_of_a_refilled_buffer_are_right_in_a_batch_that_is_loaded_row_by_row():
    data = numbers(ROWS).map(Refills(lambda row: row)).map(lambda one: one if one["label"] != 5 else 1 / 0)
    [batch] = fl.Loader(data, ROWS, workers=0, on_error="replace")
    assert 5 not in batch["label"]
    assert batch["own"][:, 0].tolist() == batch["label"].tolist()


@THREADS_OR_HEAVY
def test_keeping_a_small_field_pins_no_other(backend):
    def load(index):
        return {"image": np.full(1 << 16, index, np.float32), "masks": [np.full(5000, index)]}

    def collate(samples):
        return np.stack([one["image"] for one in samples]), [one["masks"] for one in samples]

    with sharing(numbers(6 * ROWS).map(load), backend, collate=collate) as loader:
        kept = [mask for _, masks in loader for [mask] in masks]
    assert [mask.max() for mask in kept] == list(range(6 * ROWS))
    assert max(find_owner(mask).nbytes for mask in kept) <= 4 * kept[0].nbytes


def test_small_batches_reach_the_users_code_whole_on_any_worker_count():
    class PadsLists:
        def __len__(self):
            return 2 * ROWS

        def __getitem__(self, index):
            return self.__getitems__([index])[0]

        def __getitems__(self, ids):
            return [[1] * max(ids) for _ in ids]

    with sharing(fl.from_sequence(PadsLists()), "thread", collate=list) as loader:
        assert [set(map(len, batch)) for batch in loader] == [{ROWS - 1}, {2 * ROWS - 1}]


@THREADS_OR_HEAVY
def test_all_workers_load_at_once_though_few_batches_are_in_flight(backend, tmp_path):
    def meet(index):
        time.sleep(0.1 if index < ROWS else 0)
        if index >= ROWS:
            (tmp_path / f"{os.getpid()}-{threading.get_ident()}").touch()
            eventually(lambda: len(os.listdir(tmp_path)) == 2 * WORKERS, 30)
        return picture(index)

    with fl.Loader(numbers(4 * ROWS).map(meet), ROWS, workers=2 * WORKERS, backend=backend) as loader:
        assert len(list(loader)) == 4


def test_the_first_batch_is_shared_and_nothing_else_starts_before_it():
    together, started = threading.Barrier(WORKERS), []

    def meet(index):
        started.append(index)
        if index < WORKERS:
            together.wait(60)
            assert max(started) < WORKERS
        return index

    with fl.Loader(numbers(100).map(meet), WORKERS, workers=WORKERS, backend="thread") as loader:
        assert take(loader, 1) == [list(range(WORKERS))]


@pytest.mark.parametrize(
    ("make", "prefetch", "ahead"), [(picture, None, 3), (picture, 5, 5), (picture, 12, 12), (int, None, 9)]
)
def test_the_size_of_batches_limits_those_in_flight_unless_prefetch_is_given(make, prefetch, ahead):
    loaded = set()

    def note(index):
        loaded.add(index)
        return make(index)

    with sharing(numbers(99 * ROWS).map(note), "thread", prefetch=prefetch) as loader:
        take(loader, 2)
        eventually(lambda: len(loaded) >= (2 + ahead) * ROWS)
        time.sleep(0.05)
        assert len(loaded) == (2 + ahead) * ROWS


def test_cheap_batches_share_a_task_only_within_the_budget(tmp_path):
    data = fl.from_arrays(x=np.zeros((64, 50_000), np.uint8)).repeat()
    with fl.Loader(data, 4, workers=WORKERS) as loader:
        take(loader, 300)
        assert max(span["args"]["rows"] for span in spans(loader, tmp_path)) * 50_000 * 3 * WORKERS <= _budget.BYTES


def fail_at(*bad):
    def check(sample):
        if sample["label"] in bad:
            raise ValueError("it is bad")
        return sample

    return check


class RefusesLate(fl.Transform):
    def apply(self, samples, keys):
        return list(map(fail_at(95), samples))


def shrink_one(sample):
    return sample | {"image": sample["image"][: 3 if sample["label"] == 70 else 4]}


@THREADS_OR_HEAVY
@pytest.mark.parametrize("stages", [(RefusesLate(), fail_at(66)), (shrink_one,)], ids=["two stages", "collation"])
def test_an_error_is_the_one_that_the_whole_batch_gives(backend, stages):
    data = numbers(5 * ROWS).map(picture)
    for stage in stages:
        data = data.map(stage)
    errors = []
    for loader in (sharing(data, backend), fl.Loader(data, ROWS, workers=0)):
        with loader, pytest.raises(fl.SampleError) as caught:
            list(loader)
        errors.append((str(caught.value), caught.value.id, type(caught.value.__cause__), loader.state_dict()))
    assert errors[0] == errors[1]


@THREADS_OR_HEAVY
@pytest.mark.parametrize("make", [lambda: numbers(200), lambda: fl.from_iterable(lambda: range(200))])
def test_replaced_samples_keep_their_rows(backend, make):
    data = make().map(picture).map(fail_at(3, 70, 71, 95, 130))
    loader = assert_same_as_inline(data, backend, on_error="replace", with_info=True, map_batch=add_in_place)
    assert [error.id for error in loader.errors] == [3, 70, 71, 95, 130]


@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_deaths_in_a_slice_and_halfway_through_map_batch_change_no_batch(tmp_path, stream):
    trainer = os.getpid()

    def die(name):
        if os.getpid() != trainer and first_time(tmp_path / name):
            os.kill(os.getpid(), signal.SIGKILL)

    def load(index):
        if index in (5, 75):
            die(str(index))
        return picture(index)

    def change(batch, info):
        batch = add_in_place(batch, info)
        if info.step == 3:
            die("join")
        return batch

    data = fl.from_iterable(lambda: range(200)) if stream else numbers(200)
    assert_same_as_inline(data.map(load), "process", map_batch=change)
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.heavy
def test_a_sample_that_kills_its_workers_is_named():
    data = numbers(200).map(lambda index: os._exit(1) if index == 75 else picture(index))
    with sharing(data, "process") as loader, pytest.raises(fl.WorkerError, match=r"sample 75 .* killed 3 workers"):
        list(loader)


@THREADS_OR_HEAVY
def test_a_sample_that_hangs_is_named_and_the_next_try_goes_on(backend, tmp_path):
    def load(index):
        if index == 75 and first_time(tmp_path / "hung"):
            eventually((tmp_path / "over").exists, 60)
        return picture(index)

    with sharing(numbers(200).map(load), backend, timeout=1) as loader:
        batches = iter(loader)
        with pytest.raises(fl.WorkerError, match=r"sample 75 .* timed out"):
            list(batches)
        assert plain(next(batches)["image"]) == plain(np.stack([picture(row)["image"] for row in range(64, 96)]))
    (tmp_path / "over").touch()


def test_a_thread_that_was_given_up_on_cannot_write_to_a_batch(tmp_path):
    go_on, written = threading.Event(), threading.Event()

    class Stalls(fl.Transform):
        def apply(self, samples, keys):
            out = self.allocate((len(samples), *SHAPE), np.float32)
            if stalls := 75 in samples and first_time(tmp_path / "stalled"):
                go_on.wait(60)
            out[...] = 1
            if stalls:
                written.set()
            return out

    with sharing(numbers(200).map(Stalls()), "thread", timeout=0.5) as loader:
        batch = list(itertools.islice(loader, 3))[-1]
        batch[...] = 2
        go_on.set()
        assert written.wait(60)
        assert (batch == 2).all()


@pytest.mark.parametrize("place", ["a block", "a room"])
def test_a_stalled_thread_cannot_overwrite_the_samples_of_its_rerun(place):
    """It wakes after the rerun, while the batch is being made, and gives other values."""
    go_on, stalled = threading.Event(), []

    class Stalls(fl.Transform):
        def apply(self, samples, keys):
            if 139 in samples and not stalled:
                stalled.append(threading.current_thread())
                go_on.wait(60)
                samples = [-1] * len(samples)
            return [np.full(SHAPE, index, np.float32) for index in samples]

    def wake(samples, *_):
        if samples[0].max() == 128:
            go_on.set()
            stalled[0].join(60)
        return np.stack(samples)

    options = {"map_batch" if place == "a block" else "collate": wake}
    with sharing(numbers(5 * ROWS).map(Stalls()), "thread", timeout=0.5, **options) as loader:
        assert [row.min() for batch in loader for row in batch] == list(range(5 * ROWS))
    assert not stalled[0].is_alive()


def test_rows_that_a_worker_keeps_are_not_overwritten():
    kept = []

    def keep(samples):
        kept.append(samples[0])
        return all(plain(sample) == plain(picture(sample["label"])) for sample in kept), stack_images(samples)[0]

    with sharing(pictures(30 * ROWS), "process", collate=keep) as loader:
        assert all(intact for intact, _ in loader)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="it lists open files as Linux does")
def test_closing_frees_the_shared_memory_but_for_the_batches_that_are_held():
    def count_mapped():
        return Path("/proc/self/maps").read_text().count("memfd:feedline")

    gc.collect()
    gc.disable()
    try:
        files, mapped = psutil.Process().num_fds(), count_mapped()
        with sharing(numbers(999).map(picture), "process") as loader:
            [batch] = itertools.islice(loader, 5, 6)
        eventually(lambda: psutil.Process().num_fds() <= files and count_mapped() <= mapped + 1 + WORKERS)
    finally:
        gc.enable()
    assert batch["image"][:, 0, 0, 0].tolist() == list(range(5 * ROWS, 6 * ROWS))


@THREADS_OR_HEAVY
def test_the_loader_lets_go_of_the_memory_of_batches_that_were_kept_for_long(backend):
    with sharing(numbers(50 * ROWS).map(picture), backend) as loader:
        kept = [batch["image"] for batch in loader]
        assert [images[0].min() for images in kept] == list(range(0, 50 * ROWS, ROWS))
        buffers = [weakref.ref(find_owner(images).base.buffer) for images in kept[5:15]]
        del kept
        eventually(lambda: not any(buffer() for buffer in buffers))


class PadsToLongest(fl.Transform):
    def apply(self, samples, keys):
        return np.ones((len(samples), 16384 + max(samples)), np.float32)


class PadsItsLists(fl.Transform):
    def apply(self, samples, keys):
        return [picture(index) | {"tokens": [1] * max(samples)} for index in samples]


class PadsInGetitems:
    def __len__(self):
        return 300

    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, ids):
        return [picture(index) | {"longest": max(ids)} for index in ids]


class Draws(fl.Transform):
    def apply(self, samples, keys):
        return np.random.random((len(samples), 8192))


@pytest.mark.parametrize(
    ("data", "backend", "options", "cause"),
    [
        (numbers(300).map(PadsToLongest()), "thread", {"collate": list}, "other shapes"),
        (numbers(300).map(PadsItsLists()), "thread", {}, "other shapes"),
        (fl.from_sequence(PadsInGetitems()), "thread", {"seed_globals": False}, "__getitems__"),
        pytest.param(numbers(300).map(Draws()), "process", {}, "global random", marks=pytest.mark.heavy),
        pytest.param(
            pictures(300).map(lambda sample: sample | {"lock": threading.Lock()}),
            "process",
            {"collate": stack_images},
            "lock",
            marks=pytest.mark.heavy,
        ),
    ],
)
def test_batches_that_cannot_be_shared_go_whole_with_a_warning(data, backend, options, cause):
    with pytest.warns(UserWarning, match=f"of the {WORKERS} workers are in use.*{cause}.*pass prefetch="):
        assert_same_as_inline(data, backend, **options)


def with_table(table):
    return pictures(6 * ROWS).map(lambda sample: sample | {"table": table})


def look_up(samples):
    return stack_images(samples)[0], [int(sample["table"][sample["label"]]) for sample in samples]


@pytest.mark.parametrize("entries", [20_000, 2_000_000])
def test_threads_leave_alone_a_table_that_samples_refer_to(entries):
    table = np.arange(entries)

    def collate(samples):
        return look_up(samples), sum(sample["table"] is not table for sample in samples)

    with sharing(with_table(table), "thread", collate=collate) as loader:
        found = list(loader)
    assert all(batch[1] == batch[0][:, 0, 0, 0].tolist() for batch, _ in found)
    assert sum(copies for _, copies in found[0 if table.nbytes > _budget.BYTES else 3 :]) == 0


@pytest.mark.parametrize("kind", ["memory map", pytest.param("dict", marks=pytest.mark.heavy)])
def test_processes_load_a_batch_whole_rather_than_copy_a_large_table(kind, tmp_path):
    np.save(tmp_path / "table.npy", np.arange(2_000_000))
    table = (
        np.load(tmp_path / "table.npy", "r") if kind == "memory map" else dict(enumerate(range(200)), x=[b"x" * 2**24])
    )
    with pytest.warns(UserWarning, match="each would copy 1[67] MB that the samples hold or refer to"):
        loader = assert_same_as_inline(with_table(table), "process", collate=look_up)
    assert {span["name"] for span in spans(loader, tmp_path)} == {"batch"}


@pytest.mark.heavy
def test_processes_share_a_batch_whose_samples_refer_to_a_small_table(tmp_path):
    loader = assert_same_as_inline(with_table(np.arange(5000)), "process", collate=look_up)
    assert [span["name"] for span in spans(loader, tmp_path)].count("slice") >= 10


def test_batches_of_varying_rows_and_padding_are_those_of_one_worker(tmp_path):
    class Waves(fl.Source):
        lengths = 2000 + np.arange(300) ** 2

        def __len__(self):
            return 300

        def read(self, ids):
            return [{"wave": np.full(self.lengths[index], index, np.float32)} for index in ids]

    data, options = fl.Dataset(Waves()).shuffle(), {"global_batch_tokens": 600_000, "collate": fl.pad_collate()}
    with fl.Loader(data, workers=WORKERS, backend="thread", **options) as loader:
        found = list(loader)
    assert plain(found) == plain(list(fl.Loader(data, workers=0, **options)))
    assert len({len(batch["wave"]) for batch in found}) > 3
    assert [span["name"] for span in spans(loader, tmp_path)].count("slice") > 2 * len(found)


def test_few_threads_run_collate_though_all_load():
    def load(index):
        time.sleep(0.002)
        return picture(index)

    def collate(samples):
        return stack_images(samples), threading.get_ident()

    with sharing(numbers(16 * ROWS).map(load), "thread", collate=collate) as loader:
        assert len({thread for _, thread in loader}) <= 2


def growing():
    """Twenty batches of 128 KB, and then ones of 2 MB that take hardly longer to make."""
    return numbers(99 * ROWS).map(lambda index: np.zeros(1024 if index < 20 * ROWS else 16384, np.float32))


@THREADS_OR_HEAVY
def test_the_first_large_batch_after_tiny_ones_is_noticed_however_quickly_it_was_made(backend, tmp_path):
    with sharing(growing(), backend, prefetch=4) as loader:
        for _ in itertools.islice(loader, 20 + 4 + 1):  # the tiny ones, those in flight as the size changed, and one
            pass
    assert "slice" in {span["name"] for span in spans(loader, tmp_path)}


@pytest.mark.heavy
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it lists mappings as Linux does")
def test_idle_processes_give_back_the_buffers_of_earlier_small_batches():
    def small_buffers():
        """The files of 128 KB and a header that are mapped. How many larger ones there are depends on timing."""
        lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:feedline" in line]
        ranges = {line[4]: [int(end, 16) for end in line[0].split("-")] for line in lines}
        return {inode for inode, (start, stop) in ranges.items() if 128 << 10 < stop - start < 256 << 10}

    before = small_buffers()
    with sharing(growing(), "process") as loader:
        batches = iter(loader)
        for _ in itertools.islice(batches, 15):
            pass
        used = small_buffers() - before
        assert len(used) >= WORKERS
        for _ in itertools.islice(batches, 35):
            pass
        eventually(lambda: not used & small_buffers())


def test_a_stream_that_enlarges_samples_before_its_filter_loads_few_ahead():
    loaded = []

    def load(index):
        loaded.append(index)
        return np.broadcast_to(np.uint8(index % 256), (8 << 20,))

    data = fl.from_iterable(lambda _: itertools.count(), shards=[0]).map(load).filter(lambda _: True)
    with fl.Loader(data.map(lambda sample: int(sample[0])), 4, workers=WORKERS, backend="thread") as loader:
        assert take(loader, 3) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert len(loaded) <= 60


def test_the_report_counts_each_row_once_and_shows_who_loaded_it(tmp_path):
    def load(index):
        time.sleep(0.2 if index == 77 else 0.002)
        return picture(index)

    def check():
        with sharing(numbers(6 * ROWS).map(load), "thread") as loader:
            list(loader)
            report, found = loader.report(), spans(loader, tmp_path)
        assert (report.batches, report.samples, report.bottleneck) == (6, 6 * ROWS, "transform `load`")
        assert report.slowest[0].sample == "sample 77"
        assert next(stage.seconds for stage in report.stages if "load" in stage.name) > 6 * ROWS * 0.002
        assert sum(span["args"]["rows"] for span in found) == 6 * ROWS
        assert len({span["tid"] for span in found}) == WORKERS

    despite_load(check)


def test_the_report_says_when_the_budget_leaves_workers_idle():
    def slow(samples):
        time.sleep(0.05)
        return stack_images(samples)

    def check():
        with fl.Loader(pictures(), ROWS, workers=24, backend="thread", collate=slow) as loader:
            list(loader)
            assert "so large that only 2 are in flight; collation takes" in loader.report().verdict

    despite_load(check)


@pytest.mark.heavy
@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="it reads Linux's accounts of memory")
@pytest.mark.parametrize(
    ("backend", "workers", "rows", "collate"),
    [("thread", 64, 32, np.stack), ("thread", 64, 256, None), ("process", 64, 256, np.stack)],
)
def test_the_real_budget_holds_batches_of_19_and_154_mb_under_1_5_gb(backend, workers, rows, collate):
    family, data = Family(), numbers(100_000).map(lambda index: np.full((3, 224, 224), index, np.float32))
    before = psutil.Process().memory_full_info().pss
    with fl.Loader(data, rows, workers=workers, backend=backend, collate=collate) as loader:
        for step, batch in enumerate(itertools.islice(loader, 3072 // rows)):
            assert batch[:, 0, 0, 0].tolist() == list(range(step * rows, (step + 1) * rows))
        time.sleep(0.5)
        assert sum(process.memory_full_info().pss for process in [psutil.Process(), *family.all()]) - before < 1.5e9


@pytest.mark.heavy
def test_processes_far_beyond_the_cpus_get_rows_only_if_loading_waits(monkeypatch):
    monkeypatch.setattr(_active_workers, "usable_cpus", lambda: 1)

    def load(index):
        if index >= 20 * ROWS:
            time.sleep(0.005)
        return picture(index) | {"worker": os.getpid()}

    def check():
        with sharing(numbers(30 * ROWS).map(load), "process") as loader:
            workers = [set(batch["worker"].tolist()) for batch in loader]
        assert min(len(set().union(*workers[step : step + 3])) for step in range(17)) <= 2
        assert len(set().union(*workers[24:])) == WORKERS

    despite_load(check)
