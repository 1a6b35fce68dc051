"""Lists a folder tree into the arrays that `Listing` keeps in the cache."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline._native import files as native
from feedline.errors import SourceError
from feedline.plan._types import Ids
from feedline.sources._sidecars import SidecarTable
from feedline.storage._left_out import Chooser
from feedline.storage._progress import Progress
from feedline.storage._urls import child, is_url, redact
from feedline.storage._versions import WITNESS_BYTES, this_host, warn_touched
from feedline.storage._walk import walk, walk_archive
from feedline.storage._zip import Inside

_MAX_SUMMED_FILES = 4096
_OF_ONE_OPENING = ("left_out", "orphans", "marks", "began")
# Media that a reader may be unable to decode.
_KINDRED = {
    "images": (
        ".heic", ".heif", ".hif", ".jxl", ".jxr", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".apng", ".mpo", ".tga",
        ".pcx", ".qoi", ".dds", ".pfm", ".pam", ".exr", ".hdr", ".psd", ".svg", ".dcm", ".dng", ".cr2", ".cr3", ".nef",
        ".arw", ".orf", ".raf", ".rw2",
    ),
    "sound files": (
        ".webm", ".mp4", ".mkv", ".3gp", ".3ga", ".pcm", ".raw", ".ape", ".tta", ".spx", ".gsm", ".shn", ".dsf", ".dts",
        ".eac3", ".mpga", ".ra", ".voc", ".wv1", ".wv2",
    ),
    "videos": (
        ".qt", ".3g2", ".f4v", ".vob", ".m2v", ".mpe", ".divx", ".xvid", ".rm", ".rmvb", ".ogm", ".dv", ".nut", ".ivf",
        ".h264", ".264", ".h265", ".265", ".hevc", ".obu", ".mjpeg", ".mjpg", ".m3u8", ".mpd",
    ),
}  # fmt: skip


def list_folder(
    root: str,
    inside: Inside | None,
    suffixes: tuple[str, ...],
    options: Mapping[str, Any],
    what: str,
    sidecar_suffixes: tuple[str, ...] = (),
) -> dict[str, Any]:
    """`inside` is where `root` leads if that is in an archive. `left_out` and `orphans` are warnings, or empty.

    The arrays have the samples' files and then any sidecars. `samples` is a digest of the first, and `contents` of all.
    `marks` has the mark of each folder, or is `None` if one has none.
    """
    if not inside and not is_url(root) and os.path.isfile(root):
        raise SourceError(f"{root} is a file, and no zip archive; give the folder that holds the {what}")
    text, sizes, stamps, inodes = bytearray(), bytearray(), bytearray(), bytearray()
    counts: dict[str, int] = {}
    marks: dict[str, int | None] = {}
    seekable, chooser = True, Chooser(suffixes, _KINDRED[what])
    sidecars = SidecarTable(sidecar_suffixes, chooser.takes)
    wanted = (lambda name: sidecars.takes(name) or chooser(name)) if sidecar_suffixes else chooser
    with Progress(f"listing {redact(root)}", None) as progress:
        for folder in walk_archive(root, inside, wanted) if inside else walk(root, options, wanted):
            marks[folder.path] = folder.mark
            if sidecar_suffixes:
                folder = sidecars.split_off(folder)
            top = folder.path.partition("/")[0]
            counts[top] = counts.get(top, 0) + len(folder.names)
            chooser.broken_links += folder.broken_links
            if folder.names:
                text += os.fsencode(folder.path + ("\0" + folder.path).join(folder.names) + "\0")
                sizes += folder.sizes.tobytes()
                stamps += folder.stamps.tobytes()
                inodes += folder.inodes
                seekable &= folder.seekable
                if not is_url(root):  # a remote walk has ended before its first folder comes
                    progress.advance(len(folder.names))
    plugin = ", or register a Pillow plugin for them" * (what == "images")
    remedy = f"convert such files to a format whose suffix is read, such as {suffixes[0]}{plugin}"
    left_out = chooser.report(root, remedy, _names_in(text))
    empty = [top for top, count in counts.items() if top and not count]
    counts = {top: count for top, count in counts.items() if count}
    if not counts:
        none = f"{redact(root)} holds no {what} ({', '.join(suffixes)})"
        raise SourceError(". ".join(filter(None, [none, left_out, sidecars.describe_orphans()])))
    strays = []
    if "" in counts and 2 * counts[""] < sum(counts.values()):  # they come first
        *strays, text = text.split(b"\0", counts.pop(""))
        del sizes[: 8 * len(strays)], stamps[: 8 * len(strays)], inodes[: 8 * len(strays)]
    samples = contents = digest(text, sizes)
    links = {}
    if sidecar_suffixes:
        links["sidecars"] = sidecars.rows(len(sizes) // 8)
        text += sidecars.text
        sizes += sidecars.sizes
        stamps += sidecars.stamps
        inodes += sidecars.inodes
        contents = digest(text, sizes, links["sidecars"].tobytes())
    return {
        **links,
        "text": np.frombuffer(text, np.uint8),
        "edges": np.concatenate([[0], *_ends(np.frombuffer(text, np.uint8))]),
        "sizes": np.frombuffer(sizes, np.int64),
        "stamps": np.frombuffer(stamps, np.int64),
        "inodes": np.frombuffer(inodes, np.int64),
        "tops": list(counts),
        "counts": list(counts.values()),
        "empty": empty,
        "strays": [os.fsdecode(bytes(name)) for name in strays],
        "left_out": left_out,
        "orphans": sidecars.describe_orphans(),
        "seekable": seekable,
        "marks": None if None in marks.values() else marks,
        "samples": samples,
        "contents": contents,
        "key": digest(contents.encode(), stamps),
    }


def _names_in(text: bytearray) -> Iterator[str]:
    for name in re.finditer(rb"[^/\0]+", text):
        yield os.fsdecode(bytes(name[0]))


def to_entry(root: str, table: dict[str, Any]) -> dict[str, Any]:
    """A small local folder gets `checksums`, by which its files are known again if their times change."""
    table = {name: value for name, value in table.items() if name not in _OF_ONE_OPENING}
    sizes = table["sizes"]
    if not 0 < len(table["inodes"]) <= _MAX_SUMMED_FILES or sizes.sum() > WITNESS_BYTES:
        return table
    prefix = os.fsencode(child(root, ""))
    paths = [prefix + name for name in table["text"].tobytes().split(b"\0")[:-1]]
    contents = native.read_files(paths, sizes, int(sizes.max()))
    sums = np.array([native.checksum(data, 0) if isinstance(data, bytes) else 0 for data in contents], np.uint64)
    return table | {"checksums": sums}


def total_checksum(table: Mapping[str, Any]) -> str | None:
    return digest(table["checksums"].tobytes()) if "checksums" in table else None


def list_again(list_files: Callable[[], dict[str, Any]], root: str, first: Mapping[str, Any]) -> dict[str, Any]:
    """For a process whose cache lacks the table. `first` has the `contents`, `key`, `checksum` and `host` of that."""
    table = to_entry(root, list_files())
    touched = table["key"] != first["key"]
    differs = is_url(root) or first["checksum"] not in (None, total_checksum(table))
    if table["contents"] != first["contents"] or (touched and differs):
        raise SourceError(f"the files in {redact(root)} have changed since it was opened; open it again")
    if touched and first["checksum"] is None and first["host"] == this_host():
        warn_touched(f"files in {root}")
    return table


def _ends(text: np.ndarray[Any, Any]) -> Iterator[Ids]:
    step = 1 << 20
    return (np.flatnonzero(text[at : at + step] == 0) + (at + 1) for at in range(0, len(text), step))


def digest(*parts: bytes | bytearray) -> str:
    hashed = hashlib.blake2b(digest_size=16)
    for part in parts:
        hashed.update(part)
    return hashed.hexdigest()
