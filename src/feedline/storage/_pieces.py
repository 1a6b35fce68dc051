"""Ranges of remote files, kept in the cache so that a machine fetches each once.

Whoever claims a piece fetches it, and other processes wait for the entry. The cache is also how pieces that were
read ahead reach the workers.
"""

import asyncio
import collections
import os
import threading
from collections.abc import Iterable, Sequence

import numpy as np

from feedline._native import files as native
from feedline.plan._types import Ids
from feedline.storage import _remote, _sealed
from feedline.storage._cache import entry_name, warn_uncached
from feedline.storage._claims import Claim
from feedline.storage._file import File
from feedline.storage._refetching import count_made
from feedline.storage._store import NoRoom, Store, local_store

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


class _PieceRequest:
    """Neighbouring pieces on their way. A `Future` would do, at several times the cost to make and to settle."""

    __slots__ = ("_pending", "failure", "found", "run", "slots", "store")

    def __init__(self, store: Store, run: list[Piece]) -> None:
        self.store, self.run = store, run
        self.slots = min(max(len(run), (run[-1].start + run[-1].size - run[0].start) // _SLOT_BYTES), _SLOTS)
        self.found: dict[str, bytes] = {}
        self.failure: Exception | None = None
        self._pending = threading.Lock()
        self._pending.acquire()

    def finish(self) -> None:
        self._pending.release()

    def result(self) -> dict[str, bytes]:
        with self._pending:
            if self.failure is not None:
                raise self.failure
            return self.found


class _Downloads:
    """This process's requests."""

    def __init__(self) -> None:
        self.running: dict[str, _PieceRequest] = {}
        self.checked: set[bytes] = set()  # the paths of entries whose checksum held
        self._free = _SLOTS
        self._waiting: collections.deque[_PieceRequest] = collections.deque()
        self._tasks: dict[_PieceRequest, asyncio.Task[None]] = {}  # the loop holds its tasks only weakly

    async def enqueue(self, requests: list[_PieceRequest]) -> None:
        self._waiting += requests
        self._admit()

    def _admit(self) -> None:
        """First come, first served: what was asked for first is needed first."""
        while self._waiting and self._waiting[0].slots <= self._free:
            request = self._waiting.popleft()
            self._free -= request.slots
            self._tasks[request] = asyncio.create_task(self._serve(request))

    async def _serve(self, request: _PieceRequest) -> None:
        left = request.run
        try:
            while left := await _fetch_unclaimed(request.store, left, request.found):
                await asyncio.sleep(_POLL_SECONDS)
        except Exception as error:
            request.failure = error
        # First, so that a reader who tries again does not find the request that has just failed.
        for piece in request.run:
            self.running.pop(piece.name, None)
        request.finish()
        del self._tasks[request]
        self._free += request.slots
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
    sizes = np.array([piece.size + _sealed.SEAL_BYTES for piece in pieces], np.int64)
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
        _request(store, [piece for piece in pieces if not _sealed.exists(store, piece.name)])


def _read_cached(store: Store, pieces: Sequence[Piece]) -> list[bytes | None]:
    return _sealed.read(store, [piece.name for piece in pieces], [piece.size for piece in pieces])


def _request(store: Store, pieces: Iterable[Piece]) -> set[_PieceRequest]:
    """Starts to fetch what is not on its way yet. Two threads may race to start a piece: its claim lets one fetch."""
    traffic = _traffic[os.getpid()]
    running = traffic.running
    requests, fresh = set(), {}
    for piece in pieces:
        if (request := running.get(piece.name)) is not None:
            requests.add(request)
        else:
            fresh[piece.name] = piece
    runs = _runs(sorted(fresh.values(), key=lambda piece: (piece.file.url, piece.start)))
    for run in runs:
        _remote.connect(run[0].file.url, run[0].file.options)
    started = [_PieceRequest(store, run) for run in runs]
    running.update({piece.name: request for request in started for piece in request.run})
    if started:
        _remote.start(traffic.enqueue(started))
    return requests.union(started)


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

    No claim is held while waiting for another, so processes cannot deadlock.
    """
    claims: dict[Piece, Claim] = {}
    absent, left = [], []
    try:
        for piece in pieces:
            try:
                store.check_fits(piece.size + _sealed.SEAL_BYTES)
                if (claim := store.claim_briefly(piece.name)) is None:
                    left.append(piece)
                    continue
                claims[piece] = claim
            except NoRoom as error:
                warn_uncached(error)
            if _sealed.exists(store, piece.name) and (data := _read_cached(store, [piece])[0]) is not None:
                found[piece.name] = data
            else:
                absent.append(piece)
        for run in _runs(absent):
            first = run[0].start
            whole = await _remote.fetch(run[0].file, first, run[-1].start + run[-1].size)
            for piece in run:
                found[piece.name] = data = whole[piece.start - first : piece.start - first + piece.size]
                count_made(store, piece.name, piece.size)
                try:
                    if piece in claims:
                        _sealed.publish(store, piece.name, claims.pop(piece), data)
                except NoRoom as error:
                    warn_uncached(error)
    finally:
        for claim in claims.values():
            claim.close()
    return left
