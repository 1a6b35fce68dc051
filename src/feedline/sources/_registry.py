"""Every file format. The command line and `read_hf` learn of one from here."""

import os

from feedline.sources import _arrow, _audio, _csv, _images, _jsonl, _parquet, _tar, _tokens, _videos
from feedline.sources._format import Format
from feedline.storage._paths import COMPRESSED_SUFFIXES

FORMATS: dict[str, Format] = {
    module.FORMAT.name: module.FORMAT
    for module in (_images, _videos, _audio, _tar, _parquet, _arrow, _jsonl, _csv, _tokens)
}
# A suffix that two formats claim, such as .gif, goes to the first.
BY_SUFFIX = {suffix: found for found in reversed(FORMATS.values()) for suffix in found.suffixes}
BY_HF_BUILDER = {found.hf_builder: found for found in FORMATS.values() if found.hf_builder}


def format_of(name: str) -> Format | None:
    """The format that a file's name suggests."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix not in COMPRESSED_SUFFIXES:
        return BY_SUFFIX.get(suffix)
    inner = BY_SUFFIX.get(os.path.splitext(stem)[1])
    return None if inner is None or inner.file_per_sample else inner
