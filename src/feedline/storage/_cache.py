"""Values that are built once, under a lock, and then shared by a machine's processes or by a cluster."""

import functools
import hashlib
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, TypeAlias, cast

from feedline.errors import SourceError
from feedline.storage import _entry
from feedline.storage._file import File, local_stamp, stamp_of
from feedline.storage._refetching import count_made
from feedline.storage._store import NoRoom, Store, local_store, shared_store
from feedline.storage._urls import is_url
from feedline.storage._versions import check_descriptor, check_path, checksum_of, this_host

Key: TypeAlias = Sequence[Any]  # strings, numbers, files and other values with a stable `repr`
_Accepts: TypeAlias = Callable[[Mapping[str, Any]], bool]

# Plain files are too large to sum at each use. They get this modification time, which any later write replaces.
_SEALED = 1_000_000_000
_unsealed: set[str] = set()  # what this process wrote where times cannot be set

_PROBES = 16
_PROBE_BYTES = 4096
_COMPARED_IN_FULL = 16 << 20
_REPLAYED_BYTES = 32 << 20


def arrays(
    kind: str,
    key: Key,
    build: Callable[[], Mapping[str, Any]],
    *,
    shared: bool = True,
    accepts: _Accepts = lambda values: True,
) -> dict[str, Any]:
    """What `build()` returns, with its arrays mapped from the cache and read-only.

    `kind` names the format and its version. `shared` entries are indexes, which go to the cluster's common folder where
    there is one. If the cache has no room the values stay in memory; a `build` of large ones may then run again.
    An entry that `accepts` refuses is replaced, so it must have no arrays: another machine might have them mapped.
    """
    places = _places(kind, key, shared)
    if (found := _first(places, accepts)) is not None:
        return found
    _check_files(key)
    try:
        return _make(places, build, functools.partial(_check_files, key), accepts)
    except Exception:
        _check_files(key)  # a file that changed under `build` would be blamed as damaged
        raise


def _check_files(key: Key) -> None:
    """What was built from another version of a file must never be kept under the key of this one."""
    for part in key:
        if isinstance(part, File):
            check_path(part)


def _make(
    places: list[tuple[Store, str]],
    build: Callable[[], Mapping[str, Any]],
    check: Callable[[], None],
    accepts: _Accepts,
) -> dict[str, Any]:
    values: Mapping[str, Any] | None = None

    def from_the_start() -> Mapping[str, Any]:
        nonlocal values
        if values is None or not all(part.rewind() for part in values.values() if isinstance(part, _Replay)):
            values = {name: _Replay(part) if isinstance(part, Iterator) else part for name, part in build().items()}
        return values

    for store, name in places:
        try:
            with store.draft(name) as draft:
                if (found := _entry.read(store.path(name))) is None or not accepts(found):
                    _entry.write(draft, from_the_start(), check)
                    found = _entry.read(store.path(name), checked=False)
            if found is not None:
                return found
        except NoRoom as error:
            warn_uncached(error)
    found = _entry.in_memory(from_the_start())
    check()
    return found


class _Replay(Iterator[Any]):
    """Keeps the first chunks of an array, so that a cache which refuses them does not cost the work a second time."""

    def __init__(self, chunks: Iterator[Any]) -> None:
        self._chunks = chunks
        self._kept: list[Any] | None = []
        self._bytes = self._position = 0

    def __next__(self) -> Any:
        if self._kept is not None and self._position < len(self._kept):
            chunk = self._kept[self._position]
        else:
            kept, self._kept = self._kept, None  # an iterator that raises cannot go on
            if (chunk := next(self._chunks, None)) is None:
                self._kept = kept
                raise StopIteration
            self._bytes += chunk.nbytes
            if kept is not None and self._bytes <= _REPLAYED_BYTES:
                kept.append(chunk.copy())
                self._kept = kept
        self._position += 1
        return chunk

    def rewind(self) -> bool:
        self._position = 0
        return self._kept is not None


def lookup(kind: str, key: Key, *, shared: bool = True) -> dict[str, Any] | None:
    """The entry that `arrays` made, if it is there and sound."""
    return _first(_places(kind, key, shared))


def discard(kind: str, key: Key, *, shared: bool = True) -> None:
    for store, name in _places(kind, key, shared):
        store.remove(name)


def file_entry(kind: str, key: Key, write: Callable[[BinaryIO], None], *, size: int | None = None) -> str:
    """The path of a local entry that `write` fills. It may be evicted, so ask again rather than keep the path.

    An entry that was changed, or is not `size` bytes long, is written again. Raises `NoRoom` if it cannot be kept.
    """
    store, name = local_store(), entry_name(kind, key)
    for path in store.paths(name):
        if _use(path, size):
            return path
    path = store.path(name)
    store.check_fits(size or 0)
    with store.draft(name) as draft:
        if not _use(path, size):
            write(cast(BinaryIO, draft))
            if not _seal(draft.fileno()):
                _unsealed.add(path)
            draft.publish(durable=True)
            count_made(store, name, draft.tell())
    return path


def entry_name(kind: str, key: Key, *, portable: bool = False) -> str:
    parts = [(_portable(part) if portable else part.identity) if isinstance(part, File) else part for part in key]
    return f"{hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()}.{kind}"


def warn_uncached(error: NoRoom) -> None:
    _warn_once(f"feedline goes on without caching an entry, which is slower: {error}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _use(path: str, size: int | None) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    if (status.st_mtime != _SEALED and path not in _unsealed) or size not in (None, status.st_size):
        return False
    if time.time() - status.st_ctime > 1:
        _seal(path)  # marks it as used
    return True


def _seal(file: int | str) -> bool:
    try:
        os.utime(file, (time.time(), _SEALED))
        return os.stat(file).st_mtime == _SEALED
    except OSError:
        return False


def _places(kind: str, key: Key, shared: bool) -> list[tuple[Store, str]]:
    """The local cache takes the place of a common folder that this machine cannot write."""
    local = local_store(), entry_name(kind, key)
    common = shared_store() if shared else None
    return [local] if common is None else [(common, entry_name(kind, key, portable=True)), local]


def _first(places: list[tuple[Store, str]], accepts: _Accepts = lambda values: True) -> dict[str, Any] | None:
    paths = (path for store, name in places for path in store.paths(name))
    return next((found for path in paths if (found := _entry.read(path)) is not None and accepts(found)), None)


def _portable(file: File) -> str:
    """Names a file alike on machines that mount it at different paths, or hold copies that kept its time.

    Samples of the contents tell apart files that agree in name, size and time.
    """
    if file.member is not None:
        return f"{_portable(file.member.archive)}\0{file.member.start}\0{file.recipe is None}"
    if is_url(file.url):
        return file.identity
    try:
        with open(file.url, "rb", buffering=0) as stream:
            status = os.fstat(stream.fileno())
            last = max(status.st_size - _PROBE_BYTES, 0)
            probes = [os.pread(stream.fileno(), _PROBE_BYTES, last * i // (_PROBES - 1)) for i in range(_PROBES)]
            digest = hashlib.blake2b(b"".join(probes), digest_size=16).hexdigest()
            name = f"{os.path.basename(file.url)}\0{file.size}\0{status.st_mtime_ns}\0{digest}\0{file.recipe is None}"
            if file.recipe is None:
                check_descriptor(file, stream.fileno())
                name += _difference(name, file, stream.fileno()) if file.size > _PROBES * _PROBE_BYTES else ""
    except OSError as error:
        raise SourceError(f"cannot read {file}: {error.strerror}") from None
    return name


def _difference(name: str, file: File, fd: int) -> str:
    """Sets a file apart from the first to bear its portable `name`, if the two may differ between the samples.

    Small files are compared in full. Of a large one, a copy elsewhere is trusted, but no later version in its place.
    """
    status = os.fstat(fd)
    stamp, place = local_stamp(status.st_mtime_ns, status.st_ctime_ns), stamp_of((this_host(), file.url))

    def describe() -> dict[str, Any]:
        checksum = checksum_of(fd, file.size, 0) if file.size <= _COMPARED_IN_FULL else None
        return {"stamp": stamp, "inode": status.st_ino, "place": place, "checksum": checksum}

    first = arrays("origin1", [name], describe)
    if first["stamp"] == stamp:
        return ""
    if first["checksum"] is None:
        return f"\0{stamp}" if status.st_ino == first["inode"] or place == first["place"] else ""
    own = arrays("origin1", [file.url, stamp], describe, shared=False)["checksum"]
    return "" if own == first["checksum"] else f"\0{own}"
