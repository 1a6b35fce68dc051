"""The parts of file names by which samples are paired."""

import os
import re
import string
import unicodedata
from collections.abc import Sequence

# It has a letter, so that the keys `scan.1` and `scan.2` stay apart.
_SUFFIX = re.compile(r"(?<=[^/])\.\d*[A-Za-z][A-Za-z\d]*\Z")


def without_suffix(path: str) -> str:
    """The same for a path as Windows, macOS and Linux spell it."""
    return _SUFFIX.sub("", unicodedata.normalize("NFC", path).replace("\\", "/"))


def last_parts(path: str, count: int) -> str:
    return "/".join(path.rsplit("/", count)[-count:])


def stem_of(path: str) -> str:
    return last_parts(without_suffix(path), 1)


def without_affixes(stems: Sequence[str]) -> list[str]:
    prefix, suffix = _affixes(stems)
    return [stem[len(prefix) : len(stem) - len(suffix)] for stem in stems]


def differing_affixes(groups: Sequence[Sequence[str]]) -> list[tuple[str, str]]:
    """Each group's prefix and suffix, but for what all groups have, such as the `img_` of `img_1` and `lr_img_1`."""
    if all(len(stems) == 1 for stems in groups):  # nothing varies, so the groups can only be held against each other
        lone = [stems[0] for stems in groups]
        shortest = min(lone, key=len)
        core = shortest if all(shortest in stem for stem in lone) else _common_start(lone)
        return [stem.partition(core)[::2] if core else ("", "") for stem in lone]
    affixes = list(map(_affixes, groups))
    before = len(_common_start([prefix[::-1] for prefix, _ in affixes]))
    after = len(_common_start([suffix for _, suffix in affixes]))
    return [(prefix[: len(prefix) - before], suffix[after:]) for prefix, suffix in affixes]


def _affixes(stems: Sequence[str]) -> tuple[str, str]:
    prefix = _common_start(stems)
    return prefix, _common_start([stem[len(prefix) :][::-1] for stem in stems])[::-1]


def _common_start(texts: Sequence[str]) -> str:
    """It never cuts a number in two, so `0011` is not `1` with a prefix."""
    start = os.path.commonprefix(list(texts))  # noqa: RUF071 (these are no paths)
    cuts_a_number = any(text[len(start) : len(start) + 1].isdigit() for text in texts)
    return start.rstrip(string.digits) if cuts_a_number else start
