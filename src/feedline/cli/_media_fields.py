"""Finds the images and videos in samples."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from feedline.cli._target import Target, first_samples, guess_media_kind
from feedline.dataset._dataset import Dataset
from feedline.storage._urls import is_url

_MAGIC = {
    "images": re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftypavi", re.S),
    "videos": re.compile(rb"....ftyp(?!M4[AB]|hei|mif)|\x1a\x45\xdf\xa3|RIFF....AVI ", re.S),
}


def bytes_of(value: Any) -> bytes | None:
    value = value.get("bytes") if isinstance(value, Mapping) else value
    return value if isinstance(value, bytes) else None


def items_of(value: Any) -> list[Any]:
    """A field holds one image or video, or a list of them."""
    return value if isinstance(value, list) else [value]


def _kind_by_contents(name: str, value: Any) -> str | None:
    if data := bytes_of(value):
        return next((kind for kind, magic in _MAGIC.items() if magic.match(data)), None)
    if name == "video" and isinstance(value, str) and (is_url(value) or os.path.isabs(value)):
        return guess_media_kind(value)
    return guess_media_kind(value.get("path") or "") if isinstance(value, Mapping) and "bytes" in value else None


class MediaFields:
    """A damaged value does not show what it was, so a field's kind comes from its name or from the first samples."""

    def __init__(self, dataset: Dataset, target: Target) -> None:
        self._kinds = dict(target.media)
        self._named_by_suffix = target.format in ("tar", "hf")
        named: dict[str, None] = {}
        for sample in [] if target.is_media else first_samples(dataset):
            for name, values in sample.items():
                for value in items_of(values):
                    if kind := self._kind(name, value) or _kind_by_contents(name, value):
                        self._kinds[name] = kind
                    elif isinstance(value, str) and guess_media_kind(value):
                        named[name] = None
        # Fields of text that name images or videos, in a dataset that holds none.
        self.unfollowed = [] if self._kinds else list(named)

    @property
    def kinds(self) -> set[str]:
        """Of `"images"` and `"videos"`, those that the first samples hold."""
        return set(self._kinds.values())

    def of(self, sample: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
        """The name, kind and value of each."""
        for name, values in sample.items():
            if kind := self._kind(name, values):
                yield from ((name, kind, value) for value in items_of(values))

    def _kind(self, name: str, value: Any) -> str | None:
        if name in self._kinds or not (self._named_by_suffix and isinstance(value, bytes)):
            return self._kinds.get(name)
        return guess_media_kind(f"member.{name}")
