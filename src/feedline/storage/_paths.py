"""Turns what a user calls `paths` into files."""

import dataclasses
import fnmatch
import glob
import hashlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from feedline.errors import ConfigError, SourceError
from feedline.storage import _cache
from feedline.storage._file import LFS_MAGIC, LFS_MAX_BYTES, UNKNOWN, File, Missing, Witness, lfs_message
from feedline.storage._left_out import UNFINISHED, Chooser, doubts, is_marker, warn
from feedline.storage._read import read_once
from feedline.storage._stat import stat_local, stat_remote
from feedline.storage._urls import (
    WILDCARD,
    child,
    expand_braces,
    is_http,
    is_junk,
    is_url,
    path_parts,
    plain_path,
    redact,
    split_query,
)
from feedline.storage._versions import WITNESS_BYTES, take_witness, this_host
from feedline.storage._walk import MANY_NAMES, leaving_sizes_unknown, walk
from feedline.storage._zip import Archives

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_MANY_FILES = 256
_THREADS = 8
_BY_PATTERN = "to read files named otherwise, give a pattern such as '*', or '**/*' to reach into subfolders"


def resolve(
    paths: Any,
    suffixes: Sequence[str],
    storage_options: Mapping[str, Any] | None,
    *,
    compressed: bool = False,
    names_only: bool = False,
) -> list[File]:
    """The files of a path, folder, glob, brace pattern or URL, or of a list of these.

    Lists and braces keep their order; folders and globs are sorted. `suffixes` choose among a folder's files, and
    `compressed` also takes them with a further suffix such as `.gz`. A name that exists is never read as a pattern.
    A zip archive is a folder. With `names_only` no file is opened, and where many remote files would each cost a
    request, their sizes are `UNKNOWN`.
    """
    options = check_options(storage_options)
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | Mapping)
    given = [path if isinstance(path, File) else plain_path(path) for path in (paths if several else [paths])]
    if not given:
        raise ConfigError("paths is empty; give at least one file, folder, pattern or URL")
    if isinstance(paths, set | frozenset):  # whose order differs between processes
        given.sort(key=str)
    endings = tuple(s.lower() + extra for s in suffixes for extra in ("", *(COMPRESSED_SUFFIXES if compressed else ())))
    archives = Archives(options)
    targets = [_in_full(target, archives) for path in given for target in _spell_out(path)]
    if names_only and len(targets) >= MANY_NAMES:
        targets = [_taken_for_a_file(target, endings, archives, options) for target in targets]
    files = []
    with leaving_sizes_unknown(names_only):
        for target, found in zip(targets, _look_up(targets, archives, options), strict=True):
            if isinstance(found, File):
                files.append(found)
            else:
                files += _expand(str(target), found, endings, suffixes, archives, options)
    if names_only:
        return _name_files(files)
    for file in files:
        _refuse_pointer(file)
    return _name_files(_with_witnesses(files))


def locate(url: Any, storage_options: Mapping[str, Any] | None = None) -> File:
    """One file, by its exact path or URL."""
    path, options = plain_path(url, "the file"), check_options(storage_options)
    found = _look_up([path], Archives(options), options, zip_is_folder=False)[0]
    if isinstance(found, File):
        # It may be one of millions, so its witness is the cheapest.
        return found if found.remote else dataclasses.replace(found, witness=take_witness(found, 0))
    raise SourceError(f"{redact(path)} is a folder, not a file") if found else Missing(f"{redact(path)} does not exist")


def is_folder(path: str, options: Mapping[str, Any]) -> bool:
    archives = Archives(options)
    return _look_up([_in_full(path, archives)], archives, options)[0] is True


def in_full(path: str, archives: Archives) -> str:
    """`path`, with the top folder of an archive put in where it was left out."""
    if path.startswith("zip://") or not (inside := archives.find(path, or_itself=False)):
        return path
    found = inside.through_top_folder()
    return path if found == inside else child(inside.archive.file.url, found.path)


def _in_full(path: str | File, archives: Archives) -> str | File:
    return path if isinstance(path, File) else in_full(path, archives)


def _taken_for_a_file(
    target: str | File, endings: tuple[str, ...], archives: Archives, options: Mapping[str, Any]
) -> str | File:
    if isinstance(target, File) or not is_url(target) or archives.find(target):
        return target
    base = split_query(target)[0]
    is_plain = base.lower().endswith(endings) and not WILDCARD.search(base)
    return File(target, "", UNKNOWN, 0, options) if is_plain else target


def _with_witnesses(files: list[File]) -> list[File]:
    local = [file for file in files if file.witness is None and file.recipe is None and not file.remote]

    def take(file: File) -> Witness | None:
        return take_witness(file, WITNESS_BYTES // len(local))

    def take_all() -> dict[str, Any]:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_THREADS, "feedline-list") as pool:
            return {"all": np.array([found or (0,) * 5 for found in pool.map(take, local)], np.uint64)}

    if len(local) <= _MANY_FILES:
        witnesses = list(map(take, local))
    else:  # on a network file system, opening each would slow every start
        rows = _cache.arrays("witnesses1", local, take_all, shared=False)["all"].tolist()
        witnesses = [Witness(*row)._replace(host=this_host()) if any(row) else None for row in rows]
    found = dict(zip(local, witnesses, strict=True))
    return [dataclasses.replace(file, witness=found[file]) if file in found else file for file in files]


def fingerprint(files: Iterable[File], *extra: object) -> str:
    """The same for a copy of the data under another root."""
    digest = hashlib.blake2b(ascii(extra).encode(), digest_size=16)
    for file in files:
        digest.update(os.fsencode(f"{file.name}\0{file.size}\0"))
    return digest.hexdigest()


def check_options(storage_options: Mapping[str, Any] | None) -> dict[str, Any]:
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise ConfigError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    options = dict(storage_options or {})
    if isinstance(archive := options.get("fo"), str | os.PathLike) and not options.get("target_protocol"):
        options["fo"] = archive if is_url(str(archive)) else plain_path(archive, "fo")
    return options


def _spell_out(path: str | File) -> Sequence[str | File]:
    if isinstance(path, File) or "{" not in path or os.path.lexists(path):
        return [path]
    return expand_braces(path)


def _look_up(
    targets: Sequence[str | File], archives: Archives, options: Mapping[str, Any], *, zip_is_folder: bool = True
) -> list[File | bool]:
    """For each target its file, or `True` for a folder, or `False` if there is nothing of that name."""
    paths = [target for target in targets if isinstance(target, str)]
    found = {p: inside.look_up(p, options) for p in paths if (inside := archives.find(p, or_itself=zip_is_folder))}
    if urls := [path for path in paths if path not in found and is_url(path) and "*" not in split_query(path)[0]]:
        found |= dict(zip(urls, stat_remote(urls, options), strict=True))
    found |= {path: not is_url(path) and stat_local(path) for path in paths if path not in found}
    return [target if isinstance(target, File) else found[target] for target in targets]


def _expand(
    target: str,
    is_folder: bool,
    endings: tuple[str, ...],
    suffixes: Sequence[str],
    archives: Archives,
    options: Mapping[str, Any],
) -> list[File]:
    chooser = Chooser(endings)
    if is_folder:
        files = _list_files(target, chooser, options)
    elif WILDCARD.search(split_query(target)[0]):
        files = _glob(target, chooser, archives, options)
    else:
        raise Missing(f"{redact(target)} does not exist")
    files = sorted(set(files), key=lambda file: path_parts(file.url))
    depth = len(path_parts(child(target, ""))) - 1 if is_folder else -1
    below = [path_parts(file.url)[depth:] for file in files]
    warn(chooser.report(target, _BY_PATTERN, itertools.chain.from_iterable(below)))
    if not files and is_folder:
        raise SourceError(
            f"{redact(target)} holds no {' or '.join(suffixes)}{' ' * bool(suffixes)}files; {_BY_PATTERN}"
        )
    if not files:
        raise Missing(f"no file matches {redact(target)}")
    if is_folder:
        warn(doubts(target, list(map("/".join, below))))
    return files


def _glob(target: str, chooser: Chooser, archives: Archives, options: Mapping[str, Any]) -> list[File]:
    base, query = split_query(target)
    if is_url(base) and "::" in base:  # refuses a chain, whose end the folder listed below would lack
        from feedline.storage._connect import transport

        transport(target, options)
    # The longest leading part that exists is literal, so "data [v2]/*.tar" works.
    parts = base.split("/")
    has_host = is_url(base) and not base.startswith("zip://")
    count = next((i for i, p in enumerate(parts) if WILDCARD.search(p) and not (has_host and i == 2)), None)
    if count is None:
        return []
    while (
        count < len(parts) - 1 and "*" not in parts[count] and is_folder("/".join(parts[: count + 1]) + query, options)
    ):
        count += 1
        while count < len(parts) - 1 and not WILDCARD.search(parts[count]):
            count += 1
    root, pattern = "/".join(parts[:count]) + "/" + query, [part for part in parts[count:] if part]
    pattern = [unquote(part) for part in pattern] if is_http(root) else pattern
    return _glob_below(in_full(root, archives), pattern, chooser, archives, options)


def _glob_below(
    root: str, pattern: list[str], chooser: Chooser, archives: Archives, options: Mapping[str, Any]
) -> list[File]:
    """A pattern takes the files that it names, and the data files inside the folders and archives that it names."""
    in_archive = archives.find(root) is not None
    files, opened = [], set()
    for count, part in enumerate(() if in_archive else pattern, 1):
        if part.lower().endswith(".zip"):
            for file in _match(root, pattern[:count], Chooser((".zip",)), is_url(root), options):
                if archives.find(file.url):
                    opened.add(file.url)
                    if rest := pattern[count:]:
                        files += _glob_below(file.url, rest, chooser, archives, options)
                    else:
                        files += _list_files(file.url, chooser, options)
    for file in _match(root, pattern, chooser, in_archive or is_url(root), options):
        if file.name.lower().endswith(UNFINISHED) and not pattern[-1].lower().endswith(UNFINISHED):
            chooser.left_out.append(file.name)
        elif file.url not in opened and not is_marker(file.name):
            files.append(file)
    return files


def _match(root: str, pattern: list[str], chooser: Chooser, by_walk: bool, options: Mapping[str, Any]) -> list[File]:
    if not by_walk:
        return _match_local(root, pattern, chooser)
    # "*.tar" is after files, and need not list all that lies in the folders beside them.
    shallow = "**" not in pattern and chooser.takes(pattern[-1])
    files = _match_walked(root, pattern, chooser, options, len(pattern)) if shallow else []
    return files or _match_walked(root, pattern, chooser, options, None)


def _match_local(root: str, pattern: list[str], chooser: Chooser) -> list[File]:
    files = []
    names_all = pattern[-1] == "**" or pattern[-2:] == ["**", "*"]  # so a folder's files come by themselves
    for name in glob.iglob("/".join(pattern), root_dir=root, recursive=True):
        if any(is_junk(part) and not part.startswith(".") for part in name.split("/")):
            continue
        found = stat_local(root + name)
        if found is False:
            raise Missing(f"{root + name} is a broken link")
        if isinstance(found, File):
            files.append(found)
        elif not names_all:
            files += _list_files(root + name.rstrip("/"), chooser, {})
    return files


def _match_walked(
    root: str, pattern: list[str], chooser: Chooser, options: Mapping[str, Any], depth: int | None
) -> list[File]:
    files = []

    def is_wanted(name: str) -> bool:
        return fnmatch.fnmatchcase(name, pattern[-1]) or chooser.takes(name)

    for folder in walk(root, options, is_wanted, depth, shared_as=(chooser.endings, pattern[-1])):
        above = folder.path.split("/")[:-1]
        inside = any(_matches(above[:count], pattern) for count in range(1, len(above) + 1))
        for file in folder.files(root, options):
            if _matches([*above, file.name], pattern) or (inside and chooser.takes(file.name)):
                files.append(file)
    return files


def _matches(parts: list[str], pattern: list[str]) -> bool:
    if pattern[:1] == ["**"]:
        return any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts) + 1))
    if not parts or not pattern:
        return parts == pattern
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _list_files(root: str, chooser: Chooser, options: Mapping[str, Any]) -> list[File]:
    files = []
    for folder in walk(root, options, chooser, shared_as=(chooser.endings,)):
        files += folder.files(root, options)
        chooser.broken_links += folder.broken_links
    return files


def _name_files(files: list[File]) -> list[File]:
    """Names each file from the deepest folder that they share, or by its base name if they lie in unrelated places."""
    parts = [path_parts(file.url) for file in files]
    if len({tuple(path[:3]) if path[0] else () for path in parts}) > 1:
        return [dataclasses.replace(file, name=path[-1]) for file, path in zip(files, parts, strict=True)]
    shared = next(i for i in itertools.count() if any(i == len(p) - 1 or p[i] != parts[0][i] for p in parts))
    return [dataclasses.replace(file, name="/".join(path[shared:])) for file, path in zip(files, parts, strict=True)]


def _refuse_pointer(file: File) -> None:
    if len(LFS_MAGIC) < file.size <= LFS_MAX_BYTES and read_once(file, [0], [len(LFS_MAGIC)])[0] == LFS_MAGIC:
        raise SourceError(lfs_message(file))
