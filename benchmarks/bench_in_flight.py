"""Large batches on many workers: the memory in flight, the wait for the first batch, and how busy the workers are.

Memory is read for the whole machine, which unlike a sum over 64 processes can be done often enough to see the peak.
That needs Linux, and nothing else running.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import feedline as fl
from benchmarks.harness import Options, compare
from benchmarks.image_sides import RANDOM_CROP, SIDE, crops, each_build, epochs
from benchmarks.photos import photo_folder

SHAPE = (3, SIDE, SIDE)
BUCKETS = ((1024, 1024), (832, 1216), (1216, 832), (896, 1152), (768, 1344))
BUCKET_ROWS = 12  # about 150 MB
NAP = 0.05  # seconds for a sample
MOST_FOR_EARLIER = 8 * 256  # workers times rows; a build that gives each worker whole batches needs 4 GB for this


def _most_workers(batch: int) -> int:
    """For a build that gives each worker whole batches."""
    return MOST_FOR_EARLIER // (256 if batch == BUCKET_ROWS else batch)


def _machine_mb() -> float:
    lines = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(lines[name].split()[0]) for name in ("AnonPages", "Shmem", "PageTables")) * 1024 / 1e6


@contextlib.contextmanager
def _watch_memory() -> Iterator[list[float]]:
    readings, done = [_machine_mb()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            readings.append(_machine_mb())

    (thread := threading.Thread(target=watch)).start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()


def fill(index: int) -> dict:
    return {"image": np.full(SHAPE, index, np.float32), "label": index}


def nap(index: int) -> dict:
    time.sleep(NAP)
    return fill(index)


def fill_bucket(index: int) -> dict:
    return {"image": np.full((3, *BUCKETS[index // BUCKET_ROWS % len(BUCKETS)]), index, np.float32), "label": index}


def is_kept(sample: dict) -> bool:
    return bool(sample["label"] % 10)


def shift(sample: dict) -> dict:
    return sample | {"image": sample["image"] + 1}


def stack(samples: list[dict]) -> dict:
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def halve(batch: dict, info) -> dict:
    return batch | {"image": batch["image"] / 2}


def _loader(work: str, folder: str, batch: int, workers: int) -> fl.Loader:
    decoded = crops(folder, **RANDOM_CROP, normalize="imagenet", seek_index=False).repeat()
    numbers = fl.from_sequence(range(1_000_000))
    stream = fl.from_iterable(lambda _: itertools.count(), shards=[0])
    data, arguments = {
        "Decode": (decoded, {}),
        "Decode, in processes": (decoded, {"backend": "process"}),
        "Decode and a map": (decoded.map(shift), {}),
        "Decode and collate": (decoded, {"collate": stack}),
        "Decode and collate, on threads": (decoded, {"collate": stack, "backend": "thread"}),
        "Decode and Mixup": (decoded, {"map_batch": fl.image.Mixup(8)}),
        "Decode and map_batch": (decoded, {"map_batch": halve}),
        "a map that only fills": (numbers.map(fill), {}),
        "a map that only fills, and collate": (numbers.map(fill), {"collate": stack}),
        "a map that only fills, and a stream's filter": (stream.map(fill).filter(is_kept), {}),
        "buckets": (numbers.map(fill_bucket), {}),
        "buckets, on threads": (numbers.map(fill_bucket), {"backend": "thread"}),
        "a map that sleeps": (numbers.map(nap), {}),
        "a map that sleeps, on threads": (numbers.map(nap), {"backend": "thread"}),
        "a map that sleeps, and collate": (numbers.map(nap), {"collate": stack}),
        "a map that sleeps, in a stream": (fl.from_iterable(itertools.count).map(nap), {}),
    }[work]
    return fl.Loader(data, batch, workers=workers, **arguments)


def load(options: Options, work: str, folder: str, batch: int, workers: int) -> dict[str, float]:
    """The trainer takes batches at once, and at last pauses, so that the queue fills."""
    with _watch_memory() as readings, _loader(work, folder, batch, workers) as loader:
        batches, start = epochs(loader), time.perf_counter()
        next(batches)
        first = time.perf_counter() - start
        # Whole batches come in waves of one from each worker, so the clock runs for whole waves.
        wave = min(workers, _most_workers(batch))
        sum(itertools.islice(batches, 2 * wave - 1))
        samples, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < options.seconds:
            samples += sum(itertools.islice(batches, wave))
        time.sleep(options.seconds / 2)
    figures = {"rate": samples / elapsed, "first_s": first, "peak_mb": max(readings) - readings[0]}
    return figures | ({"busy_workers": figures["rate"] * NAP} if "sleeps" in work else {})


def run(options: Options) -> None:
    decoding = [f"Decode{more}" for more in ("", ", in processes", " and a map", " and collate", " and map_batch")]
    decoding += ["Decode and collate, on threads", "Decode and Mixup"]
    filling = [f"a map that only fills{more}" for more in ("", ", and collate", ", and a stream's filter")]
    sleeping = [f"a map that sleeps{more}" for more in ("", ", on threads", ", and collate", ", in a stream")]
    # Batches of one row show what the workers themselves take.
    cases = list(itertools.product(decoding + filling + sleeping, (256, 32, 1)))
    cases.remove(("Decode and Mixup", 1))  # it takes pairs of rows
    for work, batch in [*cases, ("buckets", BUCKET_ROWS), ("buckets, on threads", BUCKET_ROWS)]:
        if not options.wants(title := f"In flight: {work}; {batch} rows"):
            continue
        sides, job = {}, {"work": work, "folder": photo_folder(options), "batch": batch}
        for workers in (2, 8, 32, 64) if batch == 256 and work not in sleeping else (32, 64):
            builds = list(each_build(options, load, **job, workers=workers).items())
            builds = builds[: 1 if workers > _most_workers(batch) else 2]
            sides |= {f"{name}, {workers} workers": side for name, side in builds}
        compare(title, options, sides)
