"""Finds the images and videos in samples."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from feedline.cli._formats import format_of
from feedline.dataset._dataset import Dataset
from feedline.errors import SampleError, SourceError

_SAMPLES_TO_LEARN_FROM = 16
_MAGIC = {
    "images": re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftypavi", re.S),
    "videos": re.compile(rb"....ftyp(?!M4[AB]|hei|mif)|\x1a\x45\xdf\xa3|RIFF....AVI ", re.S),
}


def bytes_of(value: Any) -> bytes | None:
    value = value.get("bytes") if isinstance(value, Mapping) else value
    return value if isinstance(value, bytes) else None


def _kind_by_contents(name: str, value: Any) -> str | None:
    if data := bytes_of(value):
        return next((kind for kind, magic in _MAGIC.items() if magic.match(data)), None)
    if name == "video" and isinstance(value, str) and ("://" in value or value.startswith("/")):
        value = {"bytes": None, "path": value.partition("?")[0]}
    return format_of(value.get("path") or "") if isinstance(value, Mapping) and "bytes" in value else None


class MediaFields:
    """A damaged value does not show what it was, so a field's kind comes from its name or from the first samples."""

    def __init__(self, dataset: Dataset, dataset_format: str) -> None:
        self._kinds = {"images": {"image": "images"}, "videos": {"video": "videos"}}.get(dataset_format, {})
        self._named_by_suffix = dataset_format in ("tar", "hf")
        for index in range(0 if self._kinds else min(len(dataset), _SAMPLES_TO_LEARN_FROM)):
            with contextlib.suppress(SampleError, SourceError):
                for name, value in dataset[index].items():
                    if (kind := self._kind(name, value) or _kind_by_contents(name, value)) in _MAGIC:
                        self._kinds[name] = str(kind)

    @property
    def kinds(self) -> set[str]:
        """Of `"images"` and `"videos"`, those that the first samples hold."""
        return set(self._kinds.values())

    def of(self, sample: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
        """The name, kind and value of each."""
        return ((name, kind, value) for name, value in sample.items() if (kind := self._kind(name, value)))

    def _kind(self, name: str, value: Any) -> str | None:
        if name in self._kinds or not (self._named_by_suffix and isinstance(value, bytes)):
            return self._kinds.get(name)
        kind = format_of(f"member.{name}")
        return kind if kind in _MAGIC else None
