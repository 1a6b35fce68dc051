"""Walks a folder tree, local, remote or in a zip archive, leaving out junk."""

import contextlib
import contextvars
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline._native import files as native
from feedline._ordered_map import ordered_map
from feedline.errors import SourceError
from feedline.plan._types import Ids
from feedline.storage._cache import Key
from feedline.storage._file import File, Missing, local_stamp, stamp_of
from feedline.storage._offers import take_or_offer
from feedline.storage._read import local_error
from feedline.storage._urls import child, is_junk, is_url, redact
from feedline.storage._zip import Archive, Archives, Inside

MANY_NAMES = 512  # from here on, a stream asks for a remote file's size only when it opens the file
# Another file system may be one process's own, and on the Hub a reader needs the commit that its own listing notes.
_SHARED_SCHEMES = ("http://", "https://", "s3://", "s3a://", "gs://", "gcs://", "az://", "abfs://")
_THREADS = 8
_FINE_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0
_sizes_optional = contextvars.ContextVar("sizes_optional", default=False)


@contextlib.contextmanager
def leaving_sizes_unknown(allowed: bool) -> Iterator[None]:
    """Inside the block, a walk over a web server's pages may list many files without asking about each."""
    token = _sizes_optional.set(allowed)
    try:
        yield
    finally:
        _sizes_optional.reset(token)


class Folder(NamedTuple):
    """The wanted files directly inside one folder, sorted by name."""

    path: str  # relative to the root, and ending with a slash unless it is the root
    names: list[str]
    sizes: Ids
    stamps: Ids  # in an archive, the members' rows
    seekable: bool = True
    archive: Archive | None = None
    inodes: bytes = b""  # of local files, as int64
    broken_links: Sequence[str] = ()  # those without a suffix, which may have led to folders
    mark: int | None = None  # of a local folder, if any later change to its names is sure to alter its `folder_mark`

    def files(self, root: str, options: Mapping[str, Any]) -> list[File]:
        urls = [child(root, self.path + name) for name in self.names]
        if self.archive is not None:
            return self.archive.files(self.stamps, urls, self.names, options)
        rows = zip(urls, self.names, self.sizes.tolist(), self.stamps.tolist(), strict=True)
        return [File(url, name, size, stamp, options, self.seekable) for url, name, size, stamp in rows]


def walk(
    root: str,
    options: Mapping[str, Any],
    wanted: Callable[[str], bool],
    depth: int | None = None,
    *,
    shared_as: Key | None = None,
) -> Iterator[Folder]:
    """Folders in the order of their paths within each top-level folder, as torchvision's `ImageFolder` has them.

    `wanted` is asked about base names. A remote walk yields no folders that hold no wanted file. Ranks that
    walk a server's folder at the same time do it once between them if they give one `shared_as`, which names `wanted`.
    """
    if inside := Archives(options).find(root):
        return walk_archive(root, inside, wanted, depth)
    return _walk_remote(root, options, wanted, depth, shared_as) if is_url(root) else _walk_local(root, wanted, depth)


def walk_archive(
    root: str, inside: Inside, wanted: Callable[[str], bool], depth: int | None = None
) -> Iterator[Folder]:
    archive, rows = inside.archive, inside.archive.rows_below(inside.path)
    if inside.path and not rows:
        raise Missing(f"{redact(root)} does not exist")
    archive.warn_of_repeats()
    folders: dict[str, list[tuple[str, int]]] = {}
    for row, path in zip(rows, archive.names_below(inside.path), strict=True):
        folder, slash, name = path.rpartition("/")
        folders.setdefault(folder + slash, []).append((name, row))
    for folder in sorted(folders, key=_order):
        if (depth is None or folder.count("/") < depth) and not any(map(is_junk, folder.split("/"))):
            kept = {name: row for name, row in folders[folder] if name and not is_junk(name) and wanted(name)}
            chosen = np.array(list(kept.values()), np.int64)
            yield Folder(folder, list(kept), archive.sizes(chosen), chosen, archive=archive)


def _order(path: str) -> tuple[str, str]:
    top, _, rest = path.removesuffix("/").partition("/")
    return top, rest


def _walk_remote(
    root: str, options: Mapping[str, Any], wanted: Callable[[str], bool], depth: int | None, shared_as: Key | None
) -> Iterator[Folder]:
    from feedline.storage import _remote

    _remote.connect(root, options)
    too_many = MANY_NAMES if _sizes_optional.get() else None

    def list_files(wanted: Callable[[str], bool]) -> Mapping[str, Sequence[int]]:
        return _remote.run(_remote.walk(root, options, lambda path: wanted(path.rpartition("/")[2]), depth, too_many))

    if shared_as is not None and root.startswith(_SHARED_SCHEMES):
        key = (File(root, "", 0, 0, options).identity, shared_as, depth, too_many)
        found = _list_once(key, list_files, wanted)
    else:
        found = list_files(wanted)
    folders: dict[str, list[str]] = {}
    for path in found:
        folder, slash, name = path.rpartition("/")
        folders.setdefault(folder + slash, []).append(name)
    for folder in sorted(folders, key=_order):
        names = sorted(folders[folder], key=os.fsencode)
        table = np.array([found[folder + name] for name in names], np.int64)
        yield Folder(folder, names, table[:, 0], table[:, 1], bool(table[:, 2].all()))


def _list_once(
    key: Key,
    list_files: Callable[[Callable[[str], bool]], Mapping[str, Sequence[int]]],
    wanted: Callable[[str], bool],
) -> Mapping[str, Sequence[int]]:
    """In each rank, `wanted` hears of all the names that it refuses, since it may warn of them."""
    refused: list[str] = []

    def ask(name: str) -> bool:
        if not (is_wanted := wanted(name)):
            refused.append(name)
        return is_wanted

    offer = take_or_offer(key, lambda: {"files": list_files(ask), "refused": refused})
    for name in () if refused else offer["refused"]:
        wanted(name)
    files: Mapping[str, Sequence[int]] = offer["files"]
    return files


def _walk_local(root: str, wanted: Callable[[str], bool], depth: int | None) -> Iterator[Folder]:
    from concurrent.futures import ThreadPoolExecutor

    def list_folder(path: str) -> tuple[Folder, list[str]]:
        mark = folder_mark(f"{root}/{path}", settled=True)
        try:
            text, numbers, inodes = native.list_folder(os.fsencode(f"{root}/{path}"))
        except OSError as error:
            raise local_error(f"{root}/{path}", error.errno or 0) from None
        names, table = os.fsdecode(text).split("\0"), np.frombuffer(numbers, np.int64).reshape(-1, 3)
        keep = [i for i in np.flatnonzero(table[:, 0] >= 0).tolist() if wanted(names[i]) and not is_junk(names[i])]
        inner = [f"{path}{names[i]}/" for i in np.flatnonzero(table[:, 0] < 0).tolist() if not is_junk(names[i])]
        unknown = [names[i] for i in np.flatnonzero(~table.any(axis=1)).tolist()]
        broken = [path + name for name in unknown if "." not in name and not os.path.exists(f"{root}/{path}{name}")]
        table = table[keep]
        folder = Folder(
            path,
            [names[i] for i in keep],
            table[:, 0].copy(),
            local_stamp(table[:, 1], table[:, 2]),
            inodes=np.frombuffer(inodes, np.int64)[keep].tobytes(),
            broken_links=broken,
            mark=None if broken else mark,
        )
        return folder, inner if depth is None or path.count("/") + 1 < depth else []

    def tree(path: str, above: frozenset[tuple[int, int]]) -> list[Folder]:
        if (place := _place(f"{root}/{path}")) in above:
            return []  # a link back up: its files are listed already
        folder, inner = list_folder(path)
        return [folder, *(found for name in inner for found in tree(name, above | {place}))]

    top, subfolders = list_folder("")
    yield top
    subfolders.sort(key=_order)
    start = frozenset([_place(root)])
    # A network file system answers each question slowly, but many at once.
    with ThreadPoolExecutor(_THREADS, "feedline-list") as pool:
        for future in ordered_map(lambda path: pool.submit(tree, path, start), subfolders, ahead=2 * _THREADS):
            yield from sorted(future.result(), key=lambda folder: _order(folder.path))


def folder_mark(path: str, *, settled: bool = False) -> int | None:
    """Changes when a name in the folder is added, removed or replaced; `None` if it cannot be read.

    With `settled`, also `None` if the folder changed so lately that its clock might not show a further change.
    """
    try:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)  # opening makes NFS ask its server, which `stat` need not
        try:
            status = os.fstat(fd)
        finally:
            os.close(fd)
    except OSError:
        return None
    tick = _FINE_TICK_SECONDS if status.st_ctime_ns % 10**9 else _COARSE_TICK_SECONDS
    if settled and time.time() - status.st_ctime < tick:
        return None
    return stamp_of((status.st_ino, status.st_mtime_ns, status.st_ctime_ns))


def are_unchanged(root: str, marks: Mapping[str, int]) -> bool:
    """Whether these folders below `root` still have their marks."""
    from concurrent.futures import ThreadPoolExecutor

    def check(paths: list[str]) -> bool:
        return all(folder_mark(f"{root}/{path}") == marks[path] for path in paths)

    with ThreadPoolExecutor(_THREADS, "feedline-list") as pool:
        return all(pool.map(check, [list(marks)[start::_THREADS] for start in range(_THREADS)]))


def _place(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}") from None
    return status.st_dev, status.st_ino
