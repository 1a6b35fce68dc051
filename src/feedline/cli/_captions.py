"""Finds the text that describes a sample's picture."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

# Best first. A field counts if one of the words in its name is among these.
_CAPTIONS = ("txt", "caption", "captions", "text", "prompt", "description", "sentence", "sentences", "alt", "title")
_NOT_PROSE = {"path", "file", "filename", "name", "url", "key", "id", "video", "image", "exif", "label", "license"}


def caption_of(sample: Mapping[Any, Any]) -> str:
    """A field that is named like a caption, at any depth; or else the first text of several words. It may be empty."""
    texts = list(_texts(sample, frozenset()))
    named = (text for word in _CAPTIONS for words, text in texts if word in words and not words & {"url", "id", "path"})
    prose = (text for words, text in texts if len(text.split(maxsplit=1)) > 1 and not words & _NOT_PROSE)
    return next(named, "") or next(prose, "")


def _texts(value: Any, words: frozenset[str]) -> Iterator[tuple[frozenset[str], str]]:
    if isinstance(value, bytes) and "caption" in words:  # a tar member that the reader does not decode
        value = value.decode("utf-8-sig", "replace")
    if isinstance(value, str) and value.strip():
        yield words, value
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _texts(inner, words.union(re.findall("[a-z]+", str(name).lower())))
    elif isinstance(value, list | tuple) and value:
        yield from _texts(value[0], words)
