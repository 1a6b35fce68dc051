"""Ranges of remote files, kept in the cache so that a machine fetches each once.

Whoever claims a piece fetches it, and other processes wait for the entry. The cache is also how pieces that were
read ahead reach the workers.
"""

import asyncio
import collections
import concurrent.futures
import os
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from feedline._native import files as native
from feedline.plan._types import Ids
from feedline.storage import _remote
from feedline.storage._cache import entry_name, warn_uncached
from feedline.storage._file import File
from feedline.storage._refetching import count_made
from feedline.storage._store import Draft, NoRoom, Store, local_store

_SEAL_BYTES = 8
# Neighbouring pieces share a request, up to these limits.
_MAX_GAP = 4096
_MAX_REQUEST_BYTES = 8 << 20
_MAX_REQUEST_PIECES = 32
# A request takes a slot for each piece or each 2 MiB, which bounds open files and memory.
_SLOTS = 256
_SLOT_BYTES = 2 << 20
_POLL_SECONDS = 0.02
_MAX_CHECKED = 1 << 14


class Piece:
    __slots__ = ("file", "name", "size", "start")

    def __init__(self, file: File, start: int, stop: int) -> None:
        self.file, self.start, self.size = file, start, stop - start
        self.name = entry_name("piece1", (file, start, stop))


_Request: TypeAlias = "concurrent.futures.Future[dict[str, bytes]]"


class _Downloads:
    """This process's requests."""

    def __init__(self) -> None:
        self.running: dict[str, _Request] = {}
        self.checked: set[bytes] = set()  # the paths of entries whose checksum held
        self._free = _SLOTS
        self._waiting: collections.deque[tuple[int, Store, list[Piece], _Request]] = collections.deque()
        self._tasks: dict[_Request, asyncio.Task[None]] = {}  # the loop holds its tasks only weakly

    async def enqueue(self, store: Store, work: list[tuple[list[Piece], _Request]]) -> None:
        for run, request in work:
            slots = min(max(len(run), (run[-1].start + run[-1].size - run[0].start) // _SLOT_BYTES), _SLOTS)
            self._waiting.append((slots, store, run, request))
        self._admit()

    def _admit(self) -> None:
        """First come, first served: what was asked for first is needed first."""
        while self._waiting and self._waiting[0][0] <= self._free:
            job = self._waiting.popleft()
            self._free -= job[0]
            self._tasks[job[-1]] = asyncio.create_task(self._serve(*job))

    async def _serve(self, slots: int, store: Store, run: list[Piece], request: _Request) -> None:
        found: dict[str, bytes] = {}
        failure, left = None, run
        try:
            while left := await _fetch_unclaimed(store, left, found):
                await asyncio.sleep(_POLL_SECONDS)
        except Exception as error:
            failure = error
        # First, so that a reader who tries again does not find the request that has just failed.
        for piece in run:
            self.running.pop(piece.name, None)
        if failure is None:
            request.set_result(found)
        else:
            request.set_exception(failure)
        del self._tasks[request]
        self._free += slots
        self._admit()


_traffic: dict[int, _Downloads] = collections.defaultdict(_Downloads)  # by process id, as a fork inherits no request


def load(pieces: Sequence[Piece]) -> list[bytes]:
    store = local_store()
    found = dict(zip([piece.name for piece in pieces], _read_cached(store, pieces), strict=True))
    for request in _request(store, [piece for piece in pieces if found[piece.name] is None]):
        found.update(request.result())
    return [found[piece.name] or b"" for piece in pieces]


def cut(pieces: Sequence[Piece], which: Ids, starts: Ids, stops: Ids) -> list[bytes]:
    """Parts of pieces. A piece is read whole, and checked, only the first time."""
    store, checked = local_store(), _traffic[os.getpid()].checked
    paths = [os.fsencode(store.path(piece.name)) for piece in pieces]
    known = np.array([path in checked for path in paths])[which]
    sizes = np.array([piece.size + _SEAL_BYTES for piece in pieces], np.int64)
    parts, _, error = native.read_spans(paths, sizes, which[known], starts[known], stops[known])
    if error:  # evicted since
        known[:] = False
    elif known.all():
        return parts
    rest = np.unique(which[~known]).tolist()
    whole = dict(zip(rest, load([pieces[index] for index in rest]), strict=True))
    if len(checked) > _MAX_CHECKED:
        checked.clear()
    checked.update(paths[index] for index in rest)
    ready = iter(parts)
    rows = zip(known.tolist(), which.tolist(), starts.tolist(), stops.tolist(), strict=True)
    return [next(ready) if is_known else whole[index][start:stop] for is_known, index, start, stop in rows]


def prefetch(pieces: Sequence[Piece]) -> None:
    store = local_store()
    # In a small cache they would be evicted before their use, and fetched twice.
    if sum(piece.size for piece in pieces) * 16 <= store.limit:
        _request(store, [piece for piece in pieces if not _exists(store, piece)])


def _exists(store: Store, piece: Piece) -> bool:
    return any(os.access(path, os.F_OK) for path in store.paths(piece.name))


def _read_cached(store: Store, pieces: Sequence[Piece]) -> list[bytes | None]:
    paths = [os.fsencode(store.path(piece.name)) for piece in pieces]
    found = native.read_sealed(paths, [piece.size for piece in pieces])
    if store.replaces and None in found:
        return [own or other for own, other in zip(found, _read_cached(store.replaces, pieces), strict=True)]
    return found


def _request(store: Store, pieces: Iterable[Piece]) -> set[_Request]:
    """Starts to fetch what is not on its way yet. Two threads may race to start a piece: its draft lets one fetch."""
    traffic = _traffic[os.getpid()]
    running = traffic.running
    requests, fresh = set(), {}
    for piece in pieces:
        if (request := running.get(piece.name)) is not None:
            requests.add(request)
        else:
            fresh[piece.name] = piece
    work: list[tuple[list[Piece], _Request]] = []
    for run in _runs(sorted(fresh.values(), key=lambda piece: (piece.file.url, piece.start))):
        _remote.connect(run[0].file.url, run[0].file.options)
        work.append((run, concurrent.futures.Future()))
    for run, request in work:
        for piece in run:
            running[piece.name] = request
        requests.add(request)
    if work:
        _remote.start(traffic.enqueue(store, work))
    return requests


def _runs(pieces: Iterable[Piece]) -> list[list[Piece]]:
    runs: list[list[Piece]] = []
    for piece in pieces:
        run = runs[-1] if runs else []
        if (
            0 < len(run) < _MAX_REQUEST_PIECES
            and run[0].file == piece.file
            and 0 <= piece.start - run[-1].start - run[-1].size <= _MAX_GAP
            and piece.start + piece.size - run[0].start <= _MAX_REQUEST_BYTES
        ):
            run.append(piece)
        else:
            runs.append([piece])
    return runs


async def _fetch_unclaimed(store: Store, pieces: list[Piece], found: dict[str, bytes]) -> list[Piece]:
    """Adds to `found` the pieces that no other process is fetching, and returns the others.

    No draft is held while waiting for another, so processes cannot deadlock.
    """
    drafts: dict[Piece, Draft | None] = {}
    absent, left = [], []
    try:
        for piece in pieces:
            try:
                store.check_fits(piece.size + _SEAL_BYTES)
                if (draft := store.draft(piece.name, wait=False)) is None:
                    left.append(piece)
                    continue
            except NoRoom as error:
                warn_uncached(error)
                draft = None
            drafts[piece] = draft
            if _exists(store, piece) and (data := _read_cached(store, [piece])[0]) is not None:
                found[piece.name] = data
            else:
                absent.append(piece)
        for run in _runs(absent):
            first = run[0].start
            whole = await _remote.fetch(run[0].file, first, run[-1].start + run[-1].size)
            for piece in run:
                found[piece.name] = whole[piece.start - first : piece.start - first + piece.size]
                _keep(drafts[piece], found[piece.name])
                count_made(piece.name, piece.size)
    finally:
        for draft in drafts.values():
            if draft is not None:
                draft.close()
    return left


def _keep(draft: Draft | None, data: bytes) -> None:
    if draft is not None:
        try:
            draft.write(data)
            draft.write(native.checksum(data, 0).to_bytes(_SEAL_BYTES, "little"))
            draft.publish()
        except NoRoom as error:
            warn_uncached(error)
