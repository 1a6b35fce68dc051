"""`feedline inspect`: what a dataset holds."""

import argparse
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from feedline.cli._audio import describe_audio
from feedline.cli._dataset_sheet import draw_dataset
from feedline.cli._media_fields import Item, MediaFields, bytes_of
from feedline.cli._media_kinds import OTHER
from feedline.cli._sheet import check_sheet_path
from feedline.cli._sweep import non_negative
from feedline.cli._target import Target, add_dataset_arguments, first_samples
from feedline.cli._text import format_count, format_size, say
from feedline.dataset._dataset import Dataset
from feedline.errors import ConfigError, SampleError
from feedline.image import _pillow
from feedline.storage._media import Media, contents_of
from feedline.video._cautions import warn_of_findings
from feedline.video._scan import index_of

_LONGEST_VALUE = 100
_MOST_CLASSES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser)
    parser.add_argument("--rows", type=non_negative, default=3, metavar="N", help="how many rows to show (default: 3)")
    parser.add_argument("--sheet", metavar="OUT.png", help="also draw a contact sheet of images or videos")


def run(args: argparse.Namespace) -> int:
    if args.sheet:
        check_sheet_path(args.sheet)
    target = Target(args)
    dataset = target.open()
    media = MediaFields(dataset, target)
    rows = [_row(dataset, index) for index in range(min(len(dataset), args.rows))]
    _table(_summary(target, dataset), indent="")
    say("fields")
    _table(_types(first_samples(dataset), media).items())
    for index, row in enumerate(rows):
        if isinstance(row, SampleError):
            say(f"row {index} is unreadable: {row}")
            continue
        say(f"row {index}")
        items = {item.field: item for item in reversed(list(media.files(row))) if item.kind != OTHER}
        _table(
            (name, _shown_media(value, items[name]) if name in items else _shown(value)) for name, value in row.items()
        )
    if args.sheet:
        drawn = draw_dataset(args.sheet, dataset, media, target)
        say(f"wrote {format_count(drawn, 'sample')} to {args.sheet}")
    return 0


def _row(dataset: Dataset, index: int) -> Any:
    try:
        return dataset[index]
    except SampleError as error:
        return error


def _table(rows: Iterable[tuple[str, str]], indent: str = "  ") -> None:
    rows = list(rows)
    width = max((len(name) for name, _ in rows), default=0)
    for name, text in rows:
        say(f"{indent}{name:<{width}}  {text}")


def _summary(target: Target, dataset: Dataset) -> list[tuple[str, str]]:
    lines = [("format", target.format), ("samples", f"{len(dataset):,}")]
    if tally := target.tallies.get(target.format):
        each = f", {format_size(tally.size / len(dataset))} a sample" if len(dataset) else ""
        lines.insert(1, ("files", f"{tally.files:,}"))
        lines.append(("size", format_size(tally.size) + each))
    lines += [("left out", line) for line in target.left_out()]
    if classes := dataset.classes:
        more = ", ..." * (len(classes) > _MOST_CLASSES)
        lines.append(("classes", f"{len(classes):,}: {', '.join(classes[:_MOST_CLASSES])}{more}"))
    return lines


def _types(rows: list[Mapping[str, Any]], media: MediaFields) -> dict[str, str]:
    seen: dict[str, dict[str, None]] = {}
    for row in rows:
        kinds = {name: kind for name, kind, _ in media.files(row) if kind != OTHER}
        for name, value in row.items():
            note = f" ({kinds[name].removesuffix('s')})" if name in kinds and value is not None else ""
            seen.setdefault(name, {})[_type_of(value) + note] = None
    return {name: " or ".join(types) for name, types in seen.items()}


def _type_of(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} array"
    if isinstance(value, str):
        return "str"
    return "None" if value is None else type(value).__name__


def _shown_media(value: Any, first: Item) -> str:
    if isinstance(value, list):
        return f"a list of {len(value):,}, first {_shown_media(first.value, first)}"
    data = bytes_of(first.value)
    if first.kind == "videos":
        return _about_video(first.value)
    if first.kind == "audio" and first.value is not None:
        return describe_audio(first.value)
    return _shown(value) if data is None else f"{_about_image(data)}, {format_size(len(data))}"


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{_shown(value.ravel()[:_LONGEST_VALUE].tolist())} (shape {value.shape})"
    long = isinstance(value, str | bytes | list) and len(value) > _LONGEST_VALUE
    text = str(value) if isinstance(value, np.generic) else repr(value[:_LONGEST_VALUE] if long else value)
    text = text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."
    return f"{text} (length {len(value):,})" if long else text


def _about_image(data: bytes) -> str:
    try:
        return _pillow.describe(data)
    except SampleError as error:
        return f"unreadable: {error}"


def _about_video(value: Any) -> str:
    try:
        index = index_of(video := contents_of(value, "video"))
    except (SampleError, TypeError) as error:
        return f"unreadable: {error}"
    except ConfigError as error:  # the rest of the report needs no PyAV
        return str(error)
    warn_of_findings(Media(video), index)
    header, frames = index.header, index.frames
    height, width = index.upright_size
    return (
        f"{header.codec} {width}x{height}, {format_count(len(frames), 'frame')} at {header.fps:.4g} fps "
        f"({len(frames) / header.fps:.1f} s), {format_count(int(frames['key'].sum()), 'key frame')}"
    )
