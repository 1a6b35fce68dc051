"""Turns what a user calls `paths` into files."""

import dataclasses
import fnmatch
import glob
import hashlib
import itertools
import os
import re
import stat
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from feedline.errors import ConfigError, SourceError
from feedline.storage._file import LFS_MAGIC, LFS_MAX_BYTES, File, Missing, lfs_message, local_stamp
from feedline.storage._read import local_error, read_once
from feedline.storage._urls import child, expand_braces, is_http, is_junk, is_url, plain_path, redact, split_query
from feedline.storage._walk import walk

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_WILDCARD = re.compile(r"[*?\[]")


def resolve(
    paths: Any, suffixes: Sequence[str], storage_options: Mapping[str, Any] | None, *, compressed: bool = False
) -> list[File]:
    """The files of a path, folder, glob, brace pattern or URL, or of a list of these.

    Lists and braces keep their order; folders and globs are sorted. `suffixes` choose among a folder's files, and
    `compressed` also takes them with a further suffix such as `.gz`. A name that exists is never read as a pattern.
    """
    options = check_options(storage_options)
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | Mapping)
    given = [path if isinstance(path, File) else plain_path(path) for path in (paths if several else [paths])]
    if not given:
        raise ConfigError("paths is empty; give at least one file, folder, pattern or URL")
    if isinstance(paths, set | frozenset):  # whose order differs between processes
        given.sort(key=str)
    endings = tuple(s.lower() + extra for s in suffixes for extra in ("", *(COMPRESSED_SUFFIXES if compressed else ())))
    targets = [target for path in given for target in _spell_out(path)]
    files = []
    for target, found in zip(targets, _look_up(targets, options), strict=True):
        files += [found] if isinstance(found, File) else _expand(str(target), found, endings, suffixes, options)
    for file in files:
        _refuse_pointer(file)
    return _name_files(files)


def locate(url: Any, storage_options: Mapping[str, Any] | None = None) -> File:
    """One file, by its exact path or URL."""
    path = plain_path(url, "the file")
    found = _look_up([path], check_options(storage_options))[0]
    if isinstance(found, File):
        return found
    raise SourceError(f"{redact(path)} is a folder, not a file") if found else Missing(f"{redact(path)} does not exist")


def fingerprint(files: Iterable[File], *extra: object) -> str:
    """The same for a copy of the data under another root."""
    digest = hashlib.blake2b(ascii(extra).encode(), digest_size=16)
    for file in files:
        digest.update(os.fsencode(f"{file.name}\0{file.size}\0"))
    return digest.hexdigest()


def check_options(storage_options: Mapping[str, Any] | None) -> dict[str, Any]:
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise ConfigError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    return dict(storage_options or {})


def _spell_out(path: str | File) -> Sequence[str | File]:
    if isinstance(path, File) or "{" not in path or os.path.lexists(path):
        return [path]
    return expand_braces(path)


def _look_up(targets: Sequence[str | File], options: Mapping[str, Any]) -> list[File | bool]:
    """For each target its file, or `True` for a folder, or `False` if there is nothing of that name."""
    urls = [t for t in targets if isinstance(t, str) and is_url(t) and "*" not in split_query(t)[0]]
    found = dict(zip(urls, _look_up_remote(urls, options), strict=True)) if urls else {}
    return [t if isinstance(t, File) else found.get(t, False) if is_url(t) else _look_up_local(t) for t in targets]


def _look_up_local(path: str) -> File | bool:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise local_error(path, error.errno or 0) from None
    if stat.S_ISDIR(status.st_mode):
        return True
    if not stat.S_ISREG(status.st_mode):
        raise SourceError(f"{path} is a pipe or device, which cannot be read in place; save its data to a file")
    return File(path, os.path.basename(path), status.st_size, local_stamp(status.st_mtime_ns, status.st_ctime_ns))


def _look_up_remote(urls: list[str], options: Mapping[str, Any]) -> list[File | bool]:
    from feedline.storage import _remote

    async def look_up(url: str) -> File | bool:
        try:
            found = await _remote.stat(url, options)
        except Missing:
            if not _WILDCARD.search(split_query(url)[0]) and not is_http(url):
                raise
            return False
        if found is None:
            return True
        return File(url, _parts(url)[-1], found.size, found.stamp, options, found.seekable)

    for url in urls:
        _remote.connect(url, options)
    return _remote.run(_remote.each(look_up, urls))


def _expand(
    target: str, is_folder: bool, endings: tuple[str, ...], suffixes: Sequence[str], options: Mapping[str, Any]
) -> list[File]:
    if is_folder:
        return _in_folder(target, endings, suffixes, options)
    base, query = split_query(target)
    if not _WILDCARD.search(base):
        raise Missing(f"{redact(target)} does not exist")
    # The longest leading part that exists is literal, so "data [v2]/*.tar" works.
    parts = base.split("/")
    count = next(i for i, part in enumerate(parts) if _WILDCARD.search(part) and not (is_url(base) and i == 2))
    while count < len(parts) - 1 and "*" not in parts[count] and _is_folder(parts[: count + 1], query, options):
        count += 1
        while count < len(parts) - 1 and not _WILDCARD.search(parts[count]):
            count += 1
    root, pattern = "/".join(parts[:count]) + "/" + query, [part for part in parts[count:] if part]
    if is_url(root):
        pattern = [unquote(part) for part in pattern] if is_http(root) else pattern
        # "*.tar" is after files, and need not list all that lies in the folders beside them.
        shallow = "**" not in pattern and pattern[-1].lower().endswith(endings)
        files = _glob_remote(root, pattern, endings, options, len(pattern)) if shallow else []
        files = files or _glob_remote(root, pattern, endings, options, None)
    else:
        files = _glob_local(root, pattern, endings)
    if not files:
        raise Missing(f"no file matches {redact(target)}")
    return sorted(set(files), key=lambda file: _parts(file.url))


def _is_folder(parts: list[str], query: str, options: Mapping[str, Any]) -> bool:
    return _look_up(["/".join(parts) + query], options)[0] is True


def _glob_local(root: str, pattern: list[str], endings: tuple[str, ...]) -> list[File]:
    files = []
    for name in glob.iglob("/".join(pattern), root_dir=root, recursive=True):
        if any(is_junk(part) and not part.startswith(".") for part in name.split("/")):
            continue
        found = _look_up_local(root + name)
        if found is False:
            raise Missing(f"{root + name} is a broken link")
        files += [found] if isinstance(found, File) else _list_files(root + name.rstrip("/"), endings, {})
    return files


def _glob_remote(
    root: str, pattern: list[str], endings: tuple[str, ...], options: Mapping[str, Any], depth: int | None
) -> list[File]:
    """A pattern takes the files that it names, and the data files inside the folders that it names."""
    files = []
    for folder in walk(
        root, options, lambda name: fnmatch.fnmatchcase(name, pattern[-1]) or _ends(name, endings), depth
    ):
        above = folder.path.split("/")[:-1]
        inside = any(_matches(above[:count], pattern) for count in range(1, len(above) + 1))
        for name, size, stamp in zip(folder.names, folder.sizes.tolist(), folder.stamps.tolist(), strict=True):
            if _matches([*above, name], pattern) or (inside and _ends(name, endings)):
                files.append(File(child(root, folder.path + name), name, size, stamp, options, folder.seekable))
    return files


def _matches(parts: list[str], pattern: list[str]) -> bool:
    if pattern[:1] == ["**"]:
        return any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts) + 1))
    if not parts or not pattern:
        return parts == pattern
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _ends(name: str, endings: tuple[str, ...]) -> bool:
    return not endings or name.lower().endswith(endings)


def _in_folder(root: str, endings: tuple[str, ...], suffixes: Sequence[str], options: Mapping[str, Any]) -> list[File]:
    if files := _list_files(root, endings, options):
        return sorted(files, key=lambda file: _parts(file.url))
    kinds = f"{' or '.join(suffixes)} " if suffixes else ""
    raise SourceError(
        f"{redact(root)} holds no {kinds}files; to read files named otherwise, give a pattern such as '*'"
    )


def _list_files(root: str, endings: tuple[str, ...], options: Mapping[str, Any]) -> list[File]:
    return [
        File(child(root, folder.path + name), name, size, stamp, options, folder.seekable)
        for folder in walk(root, options, lambda name: _ends(name, endings))
        for name, size, stamp in zip(folder.names, folder.sizes.tolist(), folder.stamps.tolist(), strict=True)
    ]


def _parts(url: str) -> list[str]:
    return (unquote(redact(url)) if is_http(url) else redact(url)).split("/")


def _name_files(files: list[File]) -> list[File]:
    """Names each file from the deepest folder that they share, or by its base name if they lie in unrelated places."""
    parts = [_parts(file.url) for file in files]
    if len({tuple(path[:3]) if path[0] else () for path in parts}) > 1:
        return [dataclasses.replace(file, name=path[-1]) for file, path in zip(files, parts, strict=True)]
    shared = next(i for i in itertools.count() if any(i == len(p) - 1 or p[i] != parts[0][i] for p in parts))
    return [dataclasses.replace(file, name="/".join(path[shared:])) for file, path in zip(files, parts, strict=True)]


def _refuse_pointer(file: File) -> None:
    if len(LFS_MAGIC) < file.size <= LFS_MAX_BYTES and read_once(file, [0], [len(LFS_MAGIC)])[0] == LFS_MAGIC:
        raise SourceError(lfs_message(file))
