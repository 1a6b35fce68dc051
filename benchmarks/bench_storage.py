"""Tar shards, remote reads, and the cost of large listings."""

import contextlib
import dataclasses
import io
import math
import os
import shutil
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import feedline as fl
from benchmarks.harness import CORES, Options, compare, memory_mb, throughput
from benchmarks.photos import photo_folder, photo_paths
from benchmarks.slow_server import serving, totals
from benchmarks.turns import compare_in_turns, count_in_turns

BATCH = 64
OBJECTS = 4096


def run(options: Options) -> None:
    once = dataclasses.replace(options, rounds=1)
    compare(
        "Shuffled raw samples from tars of photos",
        options,
        {
            "feedline": (tar_ours, {}),
            "webdataset, no workers": (tar_webdataset, {"workers": 0}),
            f"webdataset, {CORES} workers": (tar_webdataset, {"workers": CORES}),
        },
    )
    compare(
        "Objects of 109 kB from S3, behind a server that adds 20 ms",
        options,
        {
            "feedline, into its cache and out again": (s3_objects, {}),
            "the same through s3fs": (s3_objects, {"native": False}),
            "obstore alone, no cache": (s3_obstore, {}),
        },
        unit="objects/s",
    )
    spare = max(CORES - 1, 1)
    for title, place, settings in [
        ("from a folder, first pass", "http", {}),
        ("from a folder in S3, first pass", "s3", {}),
        ("from a folder, first pass, with a core to spare for fetching", "http", {"workers": spare}),
        ("from tars that were indexed elsewhere, first pass", "http", {"tars": True}),
        ("from a folder, later pass", "cached", {"count": 2048}),
    ]:
        sides = {name: (image_job, settings | {"place": at}) for name, at in (("remote", place), ("local", "local"))}
        compare_in_turns(f"The image job behind a server that adds 50 ms: {title}", options, sides, "images/s")
    compare(
        "Bytes that all ranks fetch in a pass over bytes stored: 64 lanes, separate caches, shared indexes",
        once,
        {"tars of 16 kB samples": (fetched, {})},
    )
    compare("A listed folder", once, {f"{n:,} files": (listing, {"count": n}) for n in (100_000, 1_000_000)})
    compare("Ten times the tar data", once, {f"{n} shards": (tar_pass, {"count": n}) for n in (10, 100)})


@contextlib.contextmanager
def empty_folder(options: Options, variable: str = "FEEDLINE_CACHE") -> Iterator[None]:
    with tempfile.TemporaryDirectory(dir=options.scratch, ignore_cleanup_errors=True) as os.environ[variable]:
        yield


def generated(options: Options, name: str, write: Callable[[Path], None]) -> Path:
    folder = Path(options.scratch, name)
    if not folder.exists():
        partial = Path(tempfile.mkdtemp(dir=options.scratch))
        write(partial)
        partial.rename(folder)
    return folder


def shards(options: Options, name: str, count: int, samples: int, contents: Callable[[int], bytes]) -> Path:
    """`count` shards that are links to one, so that much data takes little disk."""

    def write(folder: Path) -> None:
        with tarfile.open(folder / "0000.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for number in range(samples):
                for field, data in ("jpg", contents(number)), ("cls", b"%d" % (number % 10)):
                    info = tarfile.TarInfo(f"{number:06}.{field}")
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))
        for number in range(1, count):
            os.link(folder / "0000.tar", folder / f"{number:04}.tar")

    return generated(options, f"tars-{name}-{count}-{samples}", write)


def photo_shards(options: Options) -> Path:
    def write(folder: Path) -> None:
        paths = photo_paths(options)
        first = shards(options, folder.name, 1, 256, lambda number: paths[number % len(paths)].read_bytes())
        for number in range(8):  # copies, or they would all fit the processor's cache
            shutil.copyfile(first / "0000.tar", folder / f"{number:04}.tar")
        shutil.rmtree(first)

    return generated(options, f"tars-{Path(options.images or 'generated').name}", write)


def tar_ours(options: Options) -> dict[str, float]:
    with empty_folder(options), fl.Loader(fl.read_tar(photo_shards(options)).shuffle().repeat(), BATCH) as loader:
        return throughput((len(batch["jpg"]) for batch in loader), options.seconds)


def tar_webdataset(options: Options, workers: int) -> dict[str, float]:
    import webdataset

    urls = sorted(map(str, photo_shards(options).iterdir()))
    data = webdataset.WebDataset(urls, shardshuffle=8).repeat().shuffle(1000).to_tuple("jpg", "cls").batched(BATCH)
    batches = webdataset.WebLoader(data, batch_size=None, num_workers=workers) if workers else data
    return throughput((len(batch[0]) for batch in batches), options.seconds)


def small_objects(options: Options) -> Path:
    def write(folder: Path) -> None:
        (folder / "bucket/images").mkdir(parents=True)
        (first := folder / "bucket/images/00000.jpg").write_bytes(os.urandom(109_000))
        for number in range(1, OBJECTS):
            os.link(first, first.with_stem(f"{number:05}"))

    return generated(options, f"objects-{OBJECTS}", write)


def client_cost(counts: Iterator[int]) -> dict[str, float]:
    """This process's CPU time for each object, and that of its busiest thread, after a first batch."""

    def threads() -> dict[int, float]:
        return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}

    next(counts)
    before, cpu, start = threads(), time.process_time(), time.perf_counter()
    seen = sum(counts)
    rate, cpu = seen / (time.perf_counter() - start), time.process_time() - cpu
    busiest = max(seconds - before.get(thread, 0) for thread, seconds in threads().items())
    return {"rate": rate, "cpu_us": cpu / seen * 1e6, "busiest_thread_us": busiest / seen * 1e6}


def s3_objects(options: Options, native: bool = True) -> dict[str, float]:
    if not native:
        import obstore  # noqa: F401 (feedline leaves it to a program that has imported it)
    with serving(str(small_objects(options)), 0.02) as url, empty_folder(options):
        data = fl.read_images("s3://bucket/images", storage_options={"key": "a", "secret": "b", "endpoint_url": url})
        with fl.Loader(data.shuffle(), BATCH, backend="thread") as loader:
            return client_cost(len(batch["image"]) for batch in loader)


def s3_obstore(options: Options) -> dict[str, float]:
    from obstore.store import S3Store

    with serving(str(small_objects(options)), 0.02) as url, ThreadPoolExecutor(128) as pool:
        keys = {"access_key_id": "a", "secret_access_key": "b"}
        store = S3Store("bucket", endpoint=url, client_options={"allow_http": True}, **keys)
        return client_cost(pool.map(lambda n: len(store.get(f"images/{n:05}.jpg").bytes()) // 109_000, range(OBJECTS)))


def image_job(
    options: Options, place: str, counter: str, count: int | None = None, tars: bool = False, workers: int | None = None
) -> dict[str, float]:
    """The server runs on the same cores, and its CPU time counts against the remote side."""
    # Enough files that the first pass outlasts the measurement.
    count = count or 1024 * math.ceil(CORES * (options.rounds * options.seconds + 2))
    folder, read, field = Path(photo_folder(options, count)), fl.read_images, "image"
    if tars:
        paths = photo_paths(options)
        name = Path(options.images or "generated").name
        folder = shards(options, name, count // 256, 256, lambda number: paths[number % len(paths)].read_bytes())
        read, field = fl.read_tar, "jpg"
    decode = fl.image.Decode(224, crop="random_resized", flip=True, seek_index=False)
    with serving(str(folder.parent), 0.05) as url:
        with empty_folder(options):  # not the loader's cache, or indexing a shard would have fetched it already
            if place == "s3":
                data = read(f"s3://{folder.name}", storage_options={"key": "a", "secret": "b", "endpoint_url": url})
            else:
                data = read(folder if place == "local" else f"{url}/{folder.name}/")
        data = data.shuffle().map(decode, field=field)
        with empty_folder(options), fl.Loader(data, BATCH, workers=workers) as loader:
            if place == "cached":
                sum(1 for _ in loader)

            def counts() -> Iterator[int]:
                while True:
                    yield from (len(batch[field]) for batch in loader)
                    if place in ("http", "s3"):
                        raise SystemExit("the first pass ended during the measurement; the folder needs more files")

            return count_in_turns(counts(), counter, warm_up=1)


def fetched(options: Options) -> dict[str, float]:
    folder = shards(options, "16kB", 100, 128, lambda number: os.urandom(16_000))
    stored = sum(path.stat().st_size for path in folder.iterdir())
    with serving(str(folder), 0) as url, empty_folder(options, "FEEDLINE_SHARED_INDEXES"):
        with empty_folder(options):
            data = fl.read_tar(url).shuffle(lanes=64)
        figures = {"indexing_once": totals(url)[0] / stored}
        for ranks in (2, 8, 24, 64):
            before, seen = totals(url)[0], 0
            for rank in range(ranks):
                settings = {"global_batch_size": 1536, "rank": rank, "world_size": ranks, "workers": 0}
                with empty_folder(options), fl.Loader(data, **settings) as loader:
                    # Not a loop over the loader, which would go on to fetch the start of the next pass.
                    seen += sum(len(loader.batch_at(0, step)["jpg"]) for step in range(len(loader)))
            assert seen == len(data)
            figures[f"{ranks}_ranks"] = (totals(url)[0] - before) / stored
        return figures


def listing(options: Options, count: int) -> dict[str, float]:
    """Names are as long as ImageNet's. Memory is what the process has gained after reading every name."""

    def write(folder: Path) -> None:
        (first := folder / "n00000000").mkdir()
        for number in range(1000):
            (first / f"n00000000_{number:05}.JPEG").touch()
        for number in range(1, count // 1000):
            (folder / f"n{number:08}").symlink_to(first.name)

    folder = generated(options, f"listing-{count}", write)
    with empty_folder(options):
        list(fl.Loader(fl.read_images(folder / "n00000000"), 1000, workers=0))  # imports everything
        before, start = psutil.Process().memory_info().rss, time.perf_counter()
        data = fl.read_images(folder)
        seconds = time.perf_counter() - start
        for first in range(0, count, 1000):
            data.select(slice(first, first + 1000)).column("path")
        return {"bytes_a_file": (psutil.Process().memory_info().rss - before) / len(data), "seconds": seconds}


def tar_pass(options: Options, count: int) -> dict[str, float]:
    folder = shards(options, "1kB", count, 5000, lambda number: os.urandom(1000))
    with empty_folder(options):
        list(fl.Loader(fl.read_tar(folder / "0000.tar"), 256))  # imports everything
        start = time.perf_counter()
        data = fl.read_tar(folder).shuffle()
        indexed = time.perf_counter()
        with fl.Loader(data, 256) as loader:
            assert sum(len(batch["jpg"]) for batch in loader) == len(data)
            times = {"index_s": indexed - start, "pass_s": time.perf_counter() - indexed}
            memory = psutil.Process().memory_info()
            return {**times, "mb": memory_mb(), "unmapped_mb": (memory.rss - getattr(memory, "shared", 0)) / 1e6}
