"""Raw Parquet text to packed rows, with both generations of `tokenizers`; the first batch; and a resume."""

import contextlib
import dataclasses
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import feedline as fl
from benchmarks.corpora import DOCUMENT_BYTES, invented, text_shard, text_shards
from benchmarks.harness import CORES, Options, compare
from benchmarks.slow_server import serving
from benchmarks.turns import compare_in_turns, count_in_turns

LENGTH, BATCH = 2048, 32
CALL_BYTES = 3_000_000  # of text in a peer's call of the tokenizer


def run(options: Options) -> str | None:
    if not options.tokenizer:
        print(
            "\ntext needs --tokenizer DIR, such as the result of `hf download openai-community/gpt2 --include '*.json'`"
        )
        return None
    for version, kind in itertools.product(("0.x", "1.x"), DOCUMENT_BYTES):
        text_shards(options, kind)
        sides = {
            "feedline": (ours, {"kind": kind}),
            "the tokenizer alone, on its own threads": (tokenizer_alone, {"kind": kind, "callers": 1}),
            f"the tokenizer alone, from {CORES} threads": (tokenizer_alone, {"kind": kind, "callers": CORES}),
            "a plain loop": (plain_loop, {"kind": kind}),
            "datasets streaming": (hugging_face, {"kind": kind, "workers": 0}),
            f"datasets streaming, {CORES} workers": (hugging_face, {"kind": kind, "workers": CORES}),
        }
        with tokenizers_of(version):
            compare_in_turns(f"{kind} documents to rows of {LENGTH}, tokenizers {version}", options, sides, "tokens/s")
    compare(
        "The first packed batch of 64 rows, behind 50 ms",
        options,
        {
            f"{count:,} files of {kind} documents": (first_batch, {"kind": kind, "count": count})
            for kind in DOCUMENT_BYTES
            for count in (2_000, 20_000)
        },
    )
    compare(
        "A resume from rank 0's state under torchrun, from 4 ranks on 3, behind 50 ms",
        dataclasses.replace(options, rounds=1),
        {f"after {steps:,} steps of 24 rows": (resume, {"steps": steps}) for steps in (100, 2500)},
    )
    return None


@contextlib.contextmanager
def tokenizers_of(version: str) -> Iterator[None]:
    """Decides what the sides' processes import."""
    before = dict(os.environ)
    if version == "1.x":
        if not (folder := Path(sys.prefix, "tokenizers-1")).exists():
            raise SystemExit("tokenizers 1.x is missing; run the benchmarks through `make bench`")
        os.environ["PYTHONPATH"] = str(folder)
    yield
    os.environ.clear()
    os.environ.update(before)


def packed(paths: object, tokenizer: str) -> fl.Dataset:
    texts = fl.read_parquet(paths, columns=["text"], stream=True)
    return texts.map(fl.text.Tokenize(tokenizer, eos=True)).shuffle().pack(LENGTH)


def ours(options: Options, kind: str, counter: str) -> dict[str, float]:
    with fl.Loader(packed(text_shards(options, kind), options.tokenizer), BATCH) as loader:
        return count_in_turns((batch["tokens"].size for batch in loader), counter, warm_up=12)


def open_peer(options: Options) -> tuple[Callable[[list[str]], list], Callable[[object], np.ndarray]]:
    """The library's fastest batched call, and its cheapest way to an array."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(f"{options.tokenizer}/tokenizer.json")
    if tokenizers.__version__.startswith("0."):
        return lambda texts: tokenizer.encode_batch_fast(texts, add_special_tokens=False), lambda one: np.array(one.ids)
    compiled = tokenizer.compile()
    return lambda texts: compiled.encode_batch(texts, add_special_tokens=False), lambda one: np.from_dlpack(
        one.ids_dlpack
    )


def text_batches(options: Options, kind: str) -> Iterator[list[str]]:
    import pyarrow.parquet as pq

    for path in itertools.cycle(sorted(text_shards(options, kind).iterdir())):
        for batch in pq.ParquetFile(path).iter_batches(CALL_BYTES // DOCUMENT_BYTES[kind], columns=["text"]):
            yield batch["text"].to_pylist()


def tokenizer_alone(options: Options, kind: str, callers: int, counter: str) -> dict[str, float]:
    """On text that is in memory, with no ids taken out."""
    if callers > 1:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        getattr(__import__("tokenizers"), "set_max_threads", int)(1)
    encode, texts = open_peer(options)[0], list(itertools.islice(text_batches(options, kind), 60))
    with ThreadPoolExecutor(callers) as pool:

        def count(batch: list[str]) -> int:
            return sum(map(len, encode(batch)))

        def counts() -> Iterator[int]:
            running = [pool.submit(count, batch) for batch in texts[-callers:]]
            for batch in itertools.cycle(texts):
                running.append(pool.submit(count, batch))
                yield running.pop(0).result()

        return count_in_turns(counts(), counter, warm_up=4)


def cut_rows(arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Batches of whole rows, from runs of tokens."""
    rest = np.empty(0, np.int64)
    for tokens in arrays:
        rest = np.concatenate([rest, tokens])
        whole = len(rest) - len(rest) % (BATCH * LENGTH)
        if whole:
            yield rest[:whole].reshape(-1, BATCH, LENGTH)
        rest = rest[whole:]


def join(encodings: list, to_array: Callable[[object], np.ndarray]) -> np.ndarray:
    eos = np.array([50256])
    return np.concatenate([part for one in encodings for part in (to_array(one), eos)], dtype=np.int64)


def plain_loop(options: Options, kind: str, counter: str) -> dict[str, float]:
    """It does not shuffle, and gives neither positions nor segments."""
    encode, to_array = open_peer(options)
    runs = (join(encode(texts), to_array) for texts in text_batches(options, kind))
    return count_in_turns((batches.size for batches in cut_rows(runs)), counter, warm_up=4)


def hugging_face(options: Options, kind: str, workers: int, counter: str) -> dict[str, float]:
    import datasets
    import torch

    if workers:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    encode, to_array = open_peer(options)

    def tokenise_and_group(batch: dict[str, list[str]]) -> dict[str, list]:
        tokens = join(encode(batch["text"]), to_array)
        return {"tokens": list(tokens[: len(tokens) - len(tokens) % LENGTH].reshape(-1, LENGTH))}

    files = sorted(map(str, text_shards(options, kind).iterdir()))
    data = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True, columns=["text"])
    data = data.map(
        tokenise_and_group, batched=True, batch_size=CALL_BYTES // DOCUMENT_BYTES[kind], remove_columns="text"
    )
    loader = torch.utils.data.DataLoader(data, BATCH, num_workers=workers)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    return count_in_turns((batch["tokens"].numel() for batch in batches), counter, warm_up=4)


def first_batch(options: Options, kind: str, count: int) -> dict[str, float]:
    """One rank, which so reads all 64 lanes. The time includes imports and loading the tokenizer."""
    with serving(str(text_shard(options, kind)), 0.05) as url:
        start = time.perf_counter()
        with fl.Loader(packed(invented(url, count, "parquet"), options.tokenizer), 64) as loader:
            next(iter(loader))
            return {"seconds": time.perf_counter() - start}


def resume(options: Options, steps: int) -> dict[str, float]:
    """`seconds` is the slowest rank's, from `load_state_dict` to its batch; `open_seconds` is for the dataset."""
    with serving(str(text_shard(options, "web")), 0.05) as url, tempfile.TemporaryDirectory() as folder:
        reports = []
        for ranks, count in ((4, steps), (3, 0)):
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            launch = [
                "torch.distributed.run",
                f"--nproc-per-node={ranks}",
                "--master-addr=127.0.0.1",
                f"--master-port={port}",
            ]
            job = [
                "-m",
                "benchmarks.text_rank",
                invented(url, 20_000, "parquet"),
                options.tokenizer,
                folder,
                str(count),
            ]
            subprocess.run([sys.executable, "-m", *launch, *job], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
            reports.append([json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)])
        unbroken, resumed = (
            [row for step in zip(*(r["rows"] for r in job), strict=True) for rows in step for row in rows]
            for job in reports
        )
        if unbroken != resumed:
            raise SystemExit("the resumed run has other rows than the unbroken one")
        slowest = {name: max(report[name] for report in reports[1]) for name in ("seconds", "open_seconds")}
        return slowest | {"state_kb": Path(folder, "state.json").stat().st_size / 1e3}
