"""Notices the files of a folder that look like data but are left out, and those that are taken but may be none."""

import os
import re
import sys
import warnings
from collections.abc import Iterable, Sequence

from feedline.storage._urls import is_junk, redact

# What browsers, wget-like tools, rclone, gsutil and Hadoop call a file that is still being written.
UNFINISHED = (
    ".part", ".partial", ".crdownload", ".download", ".incomplete", ".aria2", ".filepart", ".tmp", ".gstmp",
    "._copying_", ".inprogress",
)  # fmt: skip
_SIDECARS = (
    ".json", ".txt", ".md", ".xml", ".xmp", ".yaml", ".yml", ".csv", ".log", ".idx", ".index", ".lock", ".metadata",
    ".meta", ".crc", ".md5", ".sha1", ".sha256", ".sha512", ".sig", ".asc", ".dvc", ".bak", ".orig", ".old", ".srt",
    ".vtt", ".npy", ".pt", ".pkl", ":zone.identifier",
)  # fmt: skip
_ALIASES = {".tar": (".tbz", ".tbz2", ".txz", ".tzst", ".tlz"), ".jsonl": (".jl", ".jsonlines"), ".csv": (".tab",)}
_NUMBERED = re.compile(r"[._-](part)?\d")  # as in `a.jsonl.1`, which is more data
# Markers of Databricks' and Amazon EMR's writers.
_MARKER = re.compile(r"_(started|committed)_\w+|.*_\$folder\$")
_HF_CACHE = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")


class Chooser:
    """Takes the names with one of `endings`, and counts others that look like data: `kindred` suffixes among them."""

    def __init__(self, endings: tuple[str, ...], kindred: Sequence[str] = ()) -> None:
        self.endings = endings
        self._kindred = (".zip", *kindred, *(alias for ending in endings for alias in _ALIASES.get(ending, ())))
        self._within = re.compile(f"({'|'.join(map(re.escape, endings))})[._-]")
        self.left_out: list[str] = []
        self.broken_links: list[str] = []

    def takes(self, name: str) -> bool:
        return not self.endings or name.lower().endswith(self.endings)

    def __call__(self, name: str) -> bool:
        if self.takes(name):
            return True
        lower = name.lower()
        looks_like_data = lower.endswith(self._kindred) or self._within.search(lower)
        if looks_like_data and not lower.endswith(_SIDECARS) and not is_junk(name):
            self.left_out.append(name)
        return False

    def _owner(self, name: str) -> str | None:
        """What `name` would be a note on or a packed copy of: `a.jpg` for `a.jpg.caption`, `cats` for `cats.zip`."""
        if (lower := name.lower()).endswith(".zip"):
            return name[: -len(".zip")]
        match = self._within.search(lower)
        if match is None or _NUMBERED.match(lower, match.end(1)) or lower.endswith(self._kindred + UNFINISHED):
            return None
        return name[: match.end(1)]

    def report(self, root: str, remedy: str, taken: Iterable[str]) -> str:
        """What was left out, with `remedy` for names that need no other; empty if nothing was.

        `taken` has the names of the files that are read, and of their folders below `root`.
        """
        owners = set(filter(None, map(self._owner, self.left_out)))
        present = owners.intersection(taken) if owners else owners
        groups: dict[str, list[str]] = {}
        for name in self.left_out:
            if self._owner(name) not in present:
                groups.setdefault(_remedy(name.lower()) or remedy, []).append(name)
        if self.broken_links:
            groups["such links lead nowhere, so mend or remove them"] = self.broken_links
        found = [f"{_some(names)}: {advice}" for advice, names in sorted(groups.items())]
        return f"{redact(root)}: left out {'; and '.join(found)}" if found else ""


def _remedy(name: str) -> str | None:
    if name.endswith(".zip"):
        return "to read what a zip archive holds, give the archive's own path"
    if name.endswith((".lz4", ".br", ".snappy", ".sz", ".lz", ".lzo", ".7z", ".rar")):
        return "unpack such files"
    if name.endswith(UNFINISHED):
        return "finish or remove such unfinished downloads"
    if name.endswith((".heic", ".heif", ".hif")):
        return "install pillow-heif, and call pillow_heif.register_heif_opener() before opening the folder"
    return None


def _some(names: list[str]) -> str:
    return f"{len(names):,} files, such as {min(names)!r}" if names[1:] else f"1 file, {names[0]!r}"


def is_marker(name: str) -> bool:
    return _MARKER.fullmatch(name) is not None


def doubts(root: str, paths: Sequence[str]) -> str:
    """A warning about files, among others, that their writers do not mean as data; empty if there are none."""
    odd = [path for path in paths if "/_" in f"/{path}" or _HF_CACHE.fullmatch(path.rpartition("/")[2])]
    if not 0 < len(odd) < len(paths):
        return ""
    return (
        f"{redact(root)}: read as data {_some(odd)}, though Spark and pyarrow skip names that start with `_`, and "
        "Hugging Face keeps the results of `map` in `cache-*` files; to choose, give a pattern or a list of files"
    )


def warn(message: str) -> None:
    """Warns, if there is a message, at the nearest frame outside feedline."""
    package, frame, level = os.path.dirname(os.path.dirname(__file__)), sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    if message:
        warnings.warn(message, stacklevel=level)
