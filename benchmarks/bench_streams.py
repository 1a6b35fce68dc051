"""`stream=True` behind a server that adds 50 ms: the first batch, bytes fetched, memory, and decoded images."""

import dataclasses
import itertools
import os
import time
from pathlib import Path

import feedline as fl
from benchmarks.bench_storage import empty_folder
from benchmarks.corpora import invented, local_copies, photo_tar, text_shard
from benchmarks.harness import CORES, Options, compare, memory_mb
from benchmarks.slow_server import serving, totals
from benchmarks.turns import compare_in_turns, count_in_turns

BATCH = 64
LATENCY = 0.05
FILES = {"tar": 40_000, "parquet": 20_000, "jsonl.zst": 20_000}


def run(options: Options) -> None:
    once = dataclasses.replace(options, rounds=1)
    suffixes = list(FILES) if options.tokenizer else ["tar"]
    for suffix in suffixes:
        folder_of(options, suffix)
    compare(
        "The first batch, as one of 8 ranks",
        options,
        {
            f"{count:,} files of {suffix}": (first_batch, {"suffix": suffix, "count": count})
            for suffix in suffixes
            for count in (FILES[suffix], FILES[suffix] // 10)
        },
    )
    compare("Bytes that 8 ranks fetch over bytes delivered", once, {s: (fetched, {"suffix": s}) for s in suffixes})
    compare("Memory of one rank that reads all 64 lanes", once, {s: (memory, {"suffix": s}) for s in suffixes})
    compare_in_turns(
        "Tars of photos to random crops",
        options,
        {
            "feedline, streamed from the server": (crops, {"remote": True}),
            "feedline, local tars, no seek index": (crops, {"remote": False}),
            "webdataset + torchvision, from the server": (crops_webdataset, {}),
        },
        "images/s",
    )


def folder_of(options: Options, suffix: str) -> Path:
    return photo_tar(options) if suffix == "tar" else text_shard(options, "web")


def open_stream(url: str, count: int, suffix: str) -> fl.Dataset:
    read = getattr(fl, f"read_{suffix.partition('.')[0]}")
    return read(invented(url, count, suffix), stream=True).shuffle()


def first_batch(options: Options, suffix: str, count: int) -> dict[str, float]:
    """From the call of the reader, imports included. Bytes are counted once the loader has stopped fetching ahead."""
    with serving(str(folder_of(options, suffix)), LATENCY) as url:
        start = time.perf_counter()
        with fl.Loader(open_stream(url, count, suffix), BATCH, rank=3, world_size=8) as loader:
            next(iter(loader))
            seconds = time.perf_counter() - start
            time.sleep(2)
            return {"seconds": seconds, "fetched_mb": totals(url)[0] / 1e6}


def fetched(options: Options, suffix: str) -> dict[str, float]:
    """Each rank takes 2 GB of photos or 1.5 GB of text. Samples count as they are stored."""
    folder, rows = folder_of(options, suffix), 0
    with empty_folder(options):
        read = getattr(fl, f"read_{suffix.partition('.')[0]}")
        row_bytes = (folder / f"any.{suffix}").stat().st_size / len(read(folder / f"any.{suffix}"))
    batch, steps = (64, 280) if suffix == "tar" else (2048, 250)
    with serving(str(folder), LATENCY) as url, empty_folder(options):
        for rank in range(8):
            with fl.Loader(open_stream(url, FILES[suffix], suffix), batch, rank=rank, world_size=8) as loader:
                rows += batch * sum(1 for _ in itertools.islice(loader, steps))
        cached = sum(path.stat().st_size for path in Path(os.environ["FEEDLINE_CACHE"]).rglob("*") if path.is_file())
        return {"ratio": totals(url)[0] / (rows * row_bytes), "cache_bytes": cached}


def memory(options: Options, suffix: str) -> dict[str, float]:
    """The most in each third of a minute, server aside. Tars are decoded, and text is tokenised and packed."""
    with serving(str(folder_of(options, suffix)), LATENCY) as url:
        server = memory_mb() - memory_mb(children=False)
        data = open_stream(url, FILES[suffix], suffix)
        if suffix == "tar":
            data = data.map(fl.image.Decode(224, crop="random_resized", flip=True), field="jpg")
        else:
            data = data.map(fl.text.Tokenize(options.tokenizer, eos=True)).pack(2048, keep=["id"])
        peaks, start, measured = [0.0] * 3, time.perf_counter(), 0.0
        with fl.Loader(data, BATCH) as loader:
            for _ in loader:
                if (now := time.perf_counter() - start) >= 60:
                    break
                if now > measured + 0.25:
                    measured, peaks[int(now // 20)] = now, max(peaks[int(now // 20)], memory_mb() - server)
        return {f"mb_{third + 1}": peak for third, peak in enumerate(peaks)}


def crops(options: Options, remote: bool, counter: str) -> dict[str, float]:
    """The server runs on the same cores."""
    decode = fl.image.Decode(224, crop="random_resized", flip=True, normalize="imagenet", seek_index=False)
    with serving(str(photo_tar(options)), LATENCY) as url, empty_folder(options):
        if remote:
            data = open_stream(url, FILES["tar"], "tar")
        else:
            data = fl.read_tar(local_copies(options, photo_tar(options), 8, "tar")).shuffle().repeat()
        with fl.Loader(data.map(decode, field="jpg"), BATCH) as loader:
            return count_in_turns((len(batch["jpg"]) for batch in loader), counter, warm_up=4)


def crops_webdataset(options: Options, counter: str) -> dict[str, float]:
    import webdataset
    from torchvision import transforms

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
    with serving(str(photo_tar(options)), LATENCY) as url:
        data = webdataset.WebDataset(invented(url, FILES["tar"], "tar"), shardshuffle=100).shuffle(1000).decode("pil")
        data = data.to_tuple("jpg", "cls").map_tuple(transform, None).batched(BATCH)
        batches = webdataset.WebLoader(data, batch_size=None, num_workers=CORES)
        return count_in_turns((len(batch[0]) for batch in batches), counter, warm_up=4)
