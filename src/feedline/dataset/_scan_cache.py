"""Keeps the result of `filter` or `measure` in the cache, for the very data that it was made from."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from feedline.dataset._code_digest import PYTHON, code_digest
from feedline.dataset._content import Content
from feedline.dataset._map import MapEach, MapMany
from feedline.dataset._scan_job import ScanJob, ids_of, run_scan
from feedline.errors import SampleError
from feedline.plan._types import Ids
from feedline.storage import _cache
from feedline.storage._index import CachedIndex, IndexArray

_KIND = "scan1"
_VERIFIED = 32  # samples of each outcome


def cached_scan(scan: ScanJob, backend: str, cache_key: str) -> IndexArray:
    content = scan.stage.children[0]
    # Format 1 has only these four parts, which other files of the same names and sizes share.
    loose_key = (scan.operation, cache_key, content.fingerprint(), content.size)
    key = (*loose_key, *content.version())
    code = code_of(content, scan.fn)
    spent: list[_cache.Key] = []
    index = CachedIndex(_KIND, key, functools.partial(_build, scan, backend, key, code, spent), copy_small=True)
    if is_by_other_code(index.open(), code):
        warnings.warn(describe_other_code(scan.stage.label, cache_key), stacklevel=5)
    for spent_key in spent:
        _cache.discard(_KIND, spent_key)
    return IndexArray(index, "values")


def code_of(content: Content, *others: Any) -> str:
    return code_digest([*(node.fn for node in content.walk() if isinstance(node, MapEach | MapMany)), *others])


def is_by_other_code(entry: Mapping[str, Any], code: str) -> bool:
    return bool(entry.get("python") == PYTHON and entry["code"] != code)


def describe_other_code(label: str, cache_key: str) -> str:
    return (
        f"{label} takes the result cached under cache_key={cache_key!r}, which other code made; "
        "change the key if the result should change"
    )


def _build(scan: ScanJob, backend: str, key: tuple[Any, ...], code: str, spent: list[_cache.Key]) -> dict[str, Any]:
    """Runs under the entry's lock, so a machine's other ranks wait for it. Each chunk is kept as it ends.

    The keys of the entries that this one replaces are added to `spent`.
    """
    if (loose := _cache.lookup(_KIND, key[:4])) is not None and _fits(scan, loose["values"]):
        spent.append(key[:4])  # or a later edit of the files, too small for `_fits` to see, would get it too
        return {"values": loose["values"], "python": PYTHON, "code": code}
    # Naming a file in a shared cache reads parts of it, which is too much to do for each chunk.
    name = _cache.entry_name(_KIND, key, portable=True)

    def values() -> Iterator[Ids]:
        saved = {chunk for chunk in scan.chunks if _cache.lookup(_KIND, (name, chunk)) is not None}
        missing = [chunk for chunk in scan.chunks if chunk not in saved]
        with contextlib.closing(run_scan(scan, backend, missing)) as fresh:
            for chunk in scan.chunks:
                # A saved chunk is worked out again only if it was evicted a moment ago.
                found = None if chunk in saved else next(fresh)
                yield _cache.arrays(_KIND, (name, chunk), functools.partial(_chunk, scan, chunk, found))["values"]

    spent += [(name, chunk) for chunk in scan.chunks]
    return {"values": values(), "python": PYTHON, "code": code}


def _chunk(scan: ScanJob, chunk: int, found: Ids | None) -> dict[str, Ids]:
    return {"values": scan.run_here(ids_of(scan.span(chunk))) if found is None else found}


def _fits(scan: ScanJob, values: Ids) -> bool:
    """Whether some samples, among them both kept and dropped ones, give the result that is in `values`."""
    ids = _spread(scan.stage.size)
    if scan.filters:
        dropped = _spread(scan.stage.size - len(values))
        dropped += np.searchsorted(values - np.arange(len(values)), dropped, side="right")
        ids = np.union1d(expected := values[_spread(len(values))], dropped)
    else:
        expected = values[ids]
    try:
        return np.array_equal(scan.run_here(ids), expected)
    except SampleError:
        return False


def _spread(count: int) -> Ids:
    return np.unique(np.linspace(0, count - 1, min(count, _VERIFIED)).astype(np.int64))
