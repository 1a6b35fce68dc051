"""Large shards for the streaming benchmarks. The server invents as many copies of each as a pattern asks for."""

import io
import json
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.bench_storage import generated
from benchmarks.harness import Options
from benchmarks.photos import photo_paths, source_name

DOCUMENT_BYTES = {"web": 3_000, "long": 200_000}  # on average
_RARE_WORDS = 0.03  # with this share, GPT-2's tokenizers are about as fast as on English prose


def invented(url: str, count: int, suffix: str) -> str:
    return f"{url}/invented/{{00000..{count - 1:05}}}.{suffix}"


def local_copies(options: Options, folder: Path, count: int, suffix: str) -> Path:
    def write(links: Path) -> None:
        for number in range(count):
            os.link(folder / f"any.{suffix}", links / f"{number:05}.{suffix}")

    return generated(options, f"{folder.name}-{count}-{suffix}", write)


def photo_tar(options: Options, size: int = 10**9) -> Path:
    def write(folder: Path) -> None:
        photos = [path.read_bytes() for path in photo_paths(options)]
        with tarfile.open(folder / "any.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            number = 0
            while archive.offset < size:
                for field, data in ("jpg", photos[number % len(photos)]), ("cls", b"%d" % (number % 1000)):
                    info = tarfile.TarInfo(f"{number:06}.{field}")
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))
                number += 1

    return generated(options, f"photo-tar-{source_name(options)}-{size}", write)


def _documents(options: Options, mean: int, total: int) -> Iterator[str]:
    """The tokenizer's own words at Zipf's frequencies, in documents of log-normal lengths."""
    vocabulary = json.loads(Path(options.tokenizer, "tokenizer.json").read_text())["model"]["vocab"]
    words = [f" {word[1:]}" for word in sorted(vocabulary, key=vocabulary.get) if word[0] == "Ġ" and word[1:].isascii()]
    words = np.array([",", ".", *words[:30], "\n", "\u2019s", "s", *words[30:]], object)
    endings = np.array(sorted(piece for piece in vocabulary if piece.isascii() and piece.islower() and piece.isalpha()))
    rng, odds = np.random.default_rng(0), np.cumsum(1 / (np.arange(len(words)) + 3))
    while total > 0:
        count = int(rng.lognormal(np.log(mean / 4.7) - 0.5, 1)) + 1
        chosen = words[np.searchsorted(odds, rng.random(count) * odds[-1])]
        rare = np.flatnonzero(rng.random(count) < _RARE_WORDS)
        chosen[rare] += rng.choice(endings, len(rare)).astype(object)
        text = "".join(chosen)
        total -= len(text)
        yield text


def text_shard(options: Options, kind: str, size: int = 200_000_000) -> Path:
    """`any.parquet`, in row groups of about 3 MB, and `any.jsonl.zst`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def write(folder: Path) -> None:
        texts, group = list(_documents(options, DOCUMENT_BYTES[kind], size)), 3_000_000 // DOCUMENT_BYTES[kind]
        pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), folder / "any.parquet", row_group_size=group)
        with pa.CompressedOutputStream(str(folder / "any.jsonl.zst"), "zstd") as out:
            for number, text in enumerate(texts):
                out.write(json.dumps({"id": number, "text": text}).encode() + b"\n")

    return generated(options, f"text-{kind}-{Path(options.tokenizer).name}-{size}", write)


def text_shards(options: Options, kind: str, count: int = 64, size: int = 12_000_000) -> Path:
    """Parquet files of equal size that share no document, since a tokenizer is faster on text that it has just seen."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def write(folder: Path) -> None:
        documents = _documents(options, DOCUMENT_BYTES[kind], 2 * count * size)
        for number in range(count):
            texts, room = [], size
            while room:
                texts.append(next(documents)[:room])
                room -= len(texts[-1])
            group = 3_000_000 // DOCUMENT_BYTES[kind]
            pq.write_table(pa.table({"text": texts}), folder / f"{number:05}.parquet", row_group_size=group)

    return generated(options, f"texts-{kind}-{Path(options.tokenizer).name}-{count}-{size}", write)
