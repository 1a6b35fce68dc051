"""Small sharded corpora, and short ways to stream them."""

import contextlib
import csv
import gzip
import io
import json
import tarfile
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
from tests.support import loader, through_json


def documents(count, seed=0, longest=200):
    sizes = np.random.default_rng(seed).integers(1, longest, count).tolist()
    return [{"id": number, "text": "é" * (number % 3) + "x" * size} for number, size in enumerate(sizes)]


def tar_bytes(members, format=tarfile.USTAR_FORMAT):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=format) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def _tar(rows, prefix="", **options):
    members = [(f"{prefix}{row['id']:06}.{name}", value) for row in rows for name, value in _tar_fields(row)]
    return tar_bytes(members, **options)


def _tar_fields(row):
    return [("cls", b"%d" % row["id"]), ("txt", row["text"].encode())]


def _jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def _csv(rows):
    writer = csv.DictWriter(text := io.StringIO(), ["id", "text"])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def _parquet(rows, group=7):
    pq.write_table(pa.Table.from_pylist(rows), data := io.BytesIO(), row_group_size=group, write_page_checksum=True)
    return data.getvalue()


def _arrow(rows, new):
    table = pa.Table.from_pylist(rows)
    with new(data := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    return data.getvalue()


WRITERS = {
    "tar": _tar,
    "pax.tar": lambda rows: _tar(rows, prefix="long" * 40 + "/", format=tarfile.PAX_FORMAT),
    "tar.gz": lambda rows: gzip.compress(_tar(rows), mtime=0),
    "jsonl": _jsonl,
    "jsonl.zst": lambda rows: pa.compress(_jsonl(rows), "zstd", asbytes=True),
    "utf16.jsonl": lambda rows: _jsonl(rows).decode().encode("utf-16"),
    "json": lambda rows: json.dumps(rows, indent=1).encode(),
    "csv": _csv,
    "csv.gz": lambda rows: gzip.compress(_csv(rows), mtime=0),
    "parquet": _parquet,
    "whole.parquet": lambda rows: _parquet(rows, len(rows)),
    "arrow": lambda rows: _arrow(rows, pa.ipc.new_file),
    "arrows": lambda rows: _arrow(rows, pa.ipc.new_stream),
}


def write(folder, kind, rows, shards):
    folder.mkdir(parents=True, exist_ok=True)
    for shard, part in enumerate(np.array_split(np.arange(len(rows)), shards)):
        (folder / f"{shard:04}.{kind}").write_bytes(WRITERS[kind]([rows[row] for row in part]))
    return folder


def reader(kind):
    return next(getattr(fl, f"read_{name}") for name in ("tar", "csv", "parquet", "arrow", "jsonl") if name[:4] in kind)


def stream(folder, kind, **options):
    return reader(kind)(folder, stream=True, **options)


def id_of(sample):
    return int(sample["cls"] if "cls" in sample else sample["id"])


def tokenise(sample):
    """Every token of the corpus is a different number."""
    return {"tokens": 1000 * id_of(sample) + 1 + np.arange(len(sample.get("text", sample.get("txt"))))}


def plain(value):
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


@contextlib.contextmanager
def quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        yield


def run(data, batch, world_size, steps, state=None, **options):
    """The rows of all ranks step by step, each rank's state after the last, and the errors that were listed."""
    ranks, states, errors = [], [], []
    for rank in range(world_size):
        with quiet(), loader(data, batch, rank=rank, world_size=world_size, collate=list, **options) as source:
            if state is not None:
                source.load_state_dict(through_json(state))
            batches = iter(source)
            ranks.append([[plain(row) for row in next(batches)] for _ in range(steps)])
            states.append(source.state_dict())
            errors += map(str, source.errors)
    return [row for parts in zip(*ranks, strict=True) for part in parts for row in part], states, sorted(errors)


def rows_of(data, count, **options):
    """In the order of their positions."""
    return run(data, 1, 1, count, **options)[0]
