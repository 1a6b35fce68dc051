"""The cache's folder: entries that appear whole or not at all, within a size limit.

An entry is written as a draft and then moved into place. Its writer holds a claim, so that others wait for the entry
rather than make it too. Only files with our own names are ever deleted.
"""

import contextlib
import errno
import functools
import io
import os
import re
import shutil
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline._native import files as native
from feedline.errors import ConfigError, SourceError
from feedline.storage._cache_folder import CACHE_VARIABLE, DRAFTS, LAYOUT, cache_setting, find_scratch, try_folder
from feedline.storage._claims import Claim, try_claim, wait_for_claim
from feedline.storage._drafts import CLAIM_SUFFIX, ENTRY_NAME, create_draft, draft_name, inode_at, move, sweep
from feedline.storage._locks import EntryUse, open_to_write, use_of
from feedline.storage._mounts import nearest_existing

SHARED_VARIABLE = "FEEDLINE_SHARED_INDEXES"

_REPORTED = "_FEEDLINE_REPLACED_CACHE"  # workers inherit it, and so do not repeat the warning
_SIZE = re.compile(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?")
_DEFAULT_LIMIT = 200 * 10**9
_DISK_BLOCK = 4096
# Eviction lists every entry, so it frees a tenth of the limit at a time.
_LOW_WATER = 0.9
# A process reserves room beyond its need, so that small entries seldom take the common lock.
_MAX_CREDIT = 4 << 20
_COPIED_AT_ONCE = 4 << 20


class NoRoom(SourceError):
    """The cache cannot take an entry."""


def local_store() -> "Store":
    return _local_store(cache_setting(), os.environ.get("FEEDLINE_CACHE_SIZE", ""))


def shared_store() -> "Store | None":
    """The folder of indexes common to a cluster. Nothing is evicted from it, since another machine may be reading."""
    folder = os.environ.get(SHARED_VARIABLE)
    return _shared_store(folder) if folder else None


@functools.lru_cache(maxsize=8)
def _shared_store(folder: str) -> "Store":
    return Store(os.path.abspath(os.path.expanduser(folder)), 2**62, SHARED_VARIABLE)


@functools.lru_cache(maxsize=8)
def _local_store(folder: str, size: str) -> "Store":
    folder = os.path.abspath(os.path.expanduser(folder))
    named = Store(folder, _parse_size(size) if size else _default_limit(folder), CACHE_VARIABLE)
    if (fault := try_folder(folder).fault) is None or (scratch := find_scratch()) is None:
        return named
    # The limit was chosen for another disk, and may be more than this one should give.
    limit = min(named.limit if size else _DEFAULT_LIMIT, _default_limit(scratch))
    if os.environ.get(_REPORTED) != folder:
        os.environ[_REPORTED] = folder
        warnings.warn(
            f"the cache in {folder} {fault}, so feedline keeps up to {size_text(limit)} in {scratch} instead; "
            f"set {CACHE_VARIABLE} to another folder, on a local disk, to choose the place",
            RuntimeWarning,
            stacklevel=1,
        )
    return Store(scratch, limit, CACHE_VARIABLE, replaces=named)


def _parse_size(text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip().lower())):
        raise ConfigError(f"FEEDLINE_CACHE_SIZE={text!r} is not a size; write it like 500MB, 20GB or 1TiB")
    power: int = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _default_limit(folder: str) -> int:
    return min(_DEFAULT_LIMIT, shutil.disk_usage(nearest_existing(folder)).total // 4 or _DEFAULT_LIMIT)


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def _on_disk(size: Any) -> Any:
    return (size // _DISK_BLOCK + 1) * _DISK_BLOCK


class Store:
    def __init__(self, folder: str, limit: int, variable: str, replaces: "Store | None" = None) -> None:
        self.folder = folder
        self.limit = limit
        self.replaces = replaces  # the cache that a scratch folder stands in for, whose entries are still read
        self._variable = variable
        self._root = os.path.join(folder, LAYOUT)
        self._drafts = os.path.join(folder, DRAFTS)
        self._swept = False
        self._credit = 0

    def path(self, name: str) -> str:
        return f"{self._root}/{name[:2]}/{name}"

    def paths(self, name: str) -> list[str]:
        """Where an entry may be read."""
        return [self.path(name), *(self.replaces.paths(name) if self.replaces else ())]

    def draft(self, name: str) -> "Draft":
        """Waits for the claim on an entry, which may have appeared meanwhile."""
        path, target = self._claim_path(name), self.path(name)
        try:
            before = inode_at(target)
            claim = wait_for_claim(path, f"writing to {self.folder}", lambda: inode_at(target) not in (None, before))
        except OSError as error:
            raise self.refusal(error) from None
        if claim and claim.taken_over:
            sweep(self._drafts)
        return Draft(self, name, claim, replace=inode_at(target) is not None)

    def claim_briefly(self, name: str) -> Claim | None:
        """`None` if another has the claim. The entry may have appeared meanwhile."""
        try:
            return found if isinstance(found := try_claim(self._claim_path(name), brief=True), Claim) else None
        except OSError as error:
            raise self.refusal(error) from None

    def _claim_path(self, name: str) -> str:
        if not ENTRY_NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a cache entry")
        if not self._swept:
            self._swept = True
            sweep(self._drafts)
        return f"{self._drafts}/{name}{CLAIM_SUFFIX}"

    def draft_path(self, name: str) -> str:
        return f"{self._drafts}/{draft_name(name)}"

    @contextlib.contextmanager
    def editing(self, path: str) -> Iterator[int]:
        """A file that is changed in place. Writers take turns, but its readers must bear two that did not."""
        claim = wait_for_claim(f"{self._drafts}/{os.path.basename(path)}{CLAIM_SUFFIX}", f"writing to {self.folder}")
        assert claim is not None
        with contextlib.closing(claim), open(open_to_write(path), "r+b", buffering=0) as file:
            yield file.fileno()

    def refusal(self, error: OSError) -> NoRoom:
        return NoRoom(
            f"the cache in {self.folder} cannot be written ({error.strerror}); "
            f"free some space, or set {self._variable} to another folder"
        )

    def check_fits(self, size: int) -> None:
        if _on_disk(size) > self.limit:
            raise NoRoom(f"it is larger than the cache's limit of {size_text(self.limit)}; raise FEEDLINE_CACHE_SIZE")

    def reserve(self, size: int) -> None:
        """Makes room for `size` more bytes. They are counted first, so that a crash can only overstate the total."""
        size = _on_disk(size)
        if size <= self._credit:
            self._credit -= size
            return
        credit = min(self.limit // 1000, _MAX_CREDIT)
        with self.editing(f"{self._root}/usage") as fd:
            text = os.pread(fd, 20, 0)
            used = int(text) if len(text) == 20 and text.isdigit() else self.evict(self.limit)
            if used + size + credit > self.limit:
                used = self.evict(int(self.limit * _LOW_WATER) - size)
            os.pwrite(fd, b"%020d" % (used + size + credit), 0)
        self._credit = credit

    def evict(self, target: int) -> int:
        """Deletes the least recently used entries down to `target` bytes, and returns what is left."""
        sweep(self._drafts)
        names, sizes, times = self.entries()
        used = int(sizes.sum())
        mapped = []
        for index in np.argsort(times, kind="stable").tolist():
            if used <= target:
                break
            if (use := use_of(self.path(names[index]))) is EntryUse.NONE:
                used -= self.remove(names[index]) * int(sizes[index])
            elif use is EntryUse.MAPPED:
                mapped.append(index)
        for index in mapped:
            if used > target:
                used -= self.remove(names[index]) * int(sizes[index])
        return used

    def give_way(self) -> bool:
        """On a full disk, gives up half of the cache. Returns whether that freed anything."""
        if self._variable == SHARED_VARIABLE:
            return False
        used = int(self.entries()[1].sum())
        return self.evict(used // 2) < used

    def clear(self) -> None:
        self.evict(0)
        with contextlib.suppress(OSError):
            os.unlink(f"{self._root}/usage")
        if self.replaces:
            self.replaces.clear()

    def remove(self, name: str) -> bool:
        try:
            os.unlink(self.path(name))
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return True

    def entries(self) -> tuple[list[str], np.ndarray[Any, Any], np.ndarray[Any, Any]]:
        """Each entry's name, bytes on disk and time of last use: each use sets its times, and so its ctime."""
        names, tables = [], [np.empty((0, 3), np.int64)]
        for prefix in _listdir(self._root):
            try:
                text, numbers, _ = native.list_folder(os.fsencode(f"{self._root}/{prefix}"))
            except OSError:
                continue
            found, table = os.fsdecode(text).split("\0"), np.frombuffer(numbers, np.int64).reshape(-1, 3)
            files = np.flatnonzero(table[:, 0] >= 0)
            ours = [i for i in files if found[i][:2] == prefix and ENTRY_NAME.fullmatch(found[i])]
            names += [found[i] for i in ours]
            tables.append(table[ours])
        table = np.concatenate(tables)
        return names, _on_disk(table[:, 0]), table[:, 2]


class Draft(io.RawIOBase):
    """An entry being written. Closing it before `publish` leaves nothing behind.

    Unless `replace`, it gives way to an entry that another writer publishes first.
    """

    def __init__(self, store: Store, name: str, claim: Claim | None = None, *, replace: bool = True) -> None:
        self._store, self._name, self._claim, self._replace = store, name, claim, replace
        self._fd: int | None = None
        self._size = 0
        self._owner = os.getpid()
        self.path: str | None = store.draft_path(name)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        """The file is made at first use: many a draft is taken only to find that the entry has appeared."""
        if self._fd is None:
            assert self.path is not None
            try:
                self._fd = create_draft(self.path)
            except OSError as error:
                raise self._store.refusal(error) from None
        return self._fd

    def give_up_claim(self) -> None:
        if self._claim is not None:
            self._claim.close()
            self._claim = None

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        whole = rest = memoryview(data).cast("B") if len(data) else memoryview(b"")
        self._store.check_fits(self._size + len(whole))
        while rest:
            try:
                done = os.pwrite(self.fileno(), rest, self._size)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT) and self._store.give_way():
                    continue
                raise self._store.refusal(error) from None
            self._size += done
            rest = rest[done:]
        return len(whole)

    def publish(self, *, durable: bool = False) -> None:
        """`durable` is for entries with no checksum, which a power cut must not leave half written."""
        assert self.path is not None
        fd = self.fileno()
        try:
            if durable:
                os.fsync(fd)
            self._store.reserve(self._size)
            try:
                move(self.path, self._store.path(self._name), replace=self._replace)
            except FileNotFoundError:
                self._publish_copy(fd)
        except OSError as error:
            raise self._store.refusal(error) from None
        self.path = None

    def _publish_copy(self, fd: int) -> None:
        """The draft was taken for a dead writer's and deleted, but its bytes live on while it is open."""
        with Draft(self._store, self._name) as copy:
            for start in range(0, self._size, _COPIED_AT_ONCE):
                copy.write(os.pread(fd, _COPIED_AT_ONCE, start))
            if copy.tell() != self._size:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            os.fsync(copy.fileno())
            with contextlib.suppress(OSError):
                os.utime(copy.fileno(), ns=(time.time_ns(), os.fstat(fd).st_mtime_ns))
            move(str(copy.path), self._store.path(self._name), replace=self._replace)

    def close(self) -> None:
        if not self.closed and self._owner == os.getpid():  # a forked child must not end its parent's draft
            if self._fd is not None:
                with contextlib.suppress(OSError):  # NFS reports a failed write only now
                    os.close(self._fd)
                if self.path is not None:
                    with contextlib.suppress(OSError):
                        os.unlink(self.path)
            self.give_up_claim()
        super().close()


def _listdir(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
