"""`from_iterable`: data with no random access."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from feedline.dataset._dataset import Dataset
from feedline.dataset._iterable_stream import IterableStream
from feedline.dataset._iterators import may_rewind
from feedline.dataset._stream_stages import StreamItems
from feedline.errors import ConfigError


def from_iterable(
    make: Callable[..., Iterable[Any]] | Iterable[Any], *, shards: Iterable[Any] | None = None
) -> Dataset:
    """A stream. `make()` returns a fresh iterator that gives the same items each time; a re-iterable serves too.

    With `shards`, `make(shard)` opens one shard, each rank opens only its own, and the data is endless.
    """
    if isinstance(make, Iterator) and not may_rewind(make):
        raise ConfigError("an iterator can be read only once; pass the function that makes it, without calling it")
    if isinstance(make, str | bytes | os.PathLike):
        raise ConfigError("a path is not a stream; pass a function that opens it, or use fl.read_jsonl or the like")
    if shards is None:
        if isinstance(make, Iterable):
            make = functools.partial(_itself, make)
        if not callable(make):
            raise ConfigError(f"fl.from_iterable takes a function or a re-iterable object, not {make!r:.80}")
        return Dataset._of(StreamItems(), IterableStream.of(make, None))
    if not callable(make):
        raise ConfigError("with shards, pass a function that opens one: fl.from_iterable(open_shard, shards=[...])")
    # A set's order differs between processes.
    if (
        isinstance(shards, str | bytes | set | frozenset)
        or not isinstance(shards, Iterable)
        or not (listed := tuple(shards))
    ):
        raise ConfigError("shards must be a list with one entry for each shard, such as list(range(16))")
    return Dataset._of(StreamItems(), IterableStream.of(make, listed))


def from_varying_iterable(make: Any) -> Dataset:
    """For other libraries' datasets, which are free to give other items in each pass."""
    stream = from_iterable(make)._order
    assert isinstance(stream, IterableStream)
    return Dataset._of(StreamItems(), dataclasses.replace(stream, first_items=None))


def _itself(items: Iterable[Any]) -> Iterable[Any]:
    return items
