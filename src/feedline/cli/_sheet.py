"""Lays out pictures with their titles and captions as a contact sheet, and writes it."""

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from feedline.cli._text import printable
from feedline.errors import ConfigError

_MARGIN, _TITLE, _LINE = 4, 16, 12
_CAPTION_LINES = 4
_LONGEST_TEXT = 1000
_SOFTWARE = "feedline inspect"  # how a sheet is known again, whichever command or release wrote it


class Tile(NamedTuple):
    picture: Image.Image | None  # `None` marks a failure
    title: str
    caption: str = ""


def check_sheet_path(path: str) -> None:
    """Only an earlier sheet is replaced: the shell turns `--sheet photos/*.png` into a photo and a list of the rest."""
    if not path.lower().endswith(".png"):
        raise ConfigError(f"--sheet takes the PNG file to write, such as sheet.png, not {path}")
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
        raise ConfigError(f"cannot write the sheet to {path}; name a file in a folder that exists")
    if not os.path.isfile(path) or not os.path.getsize(path):
        return
    with contextlib.suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        if image.info.get("Software") == _SOFTWARE:
            return
    raise ConfigError(f"{path} exists and is not a contact sheet; give --sheet another name, or remove that file")


def write_sheet(path: str, tiles: Sequence[Tile | None], *, columns: int, side: int) -> None:
    """No picture is larger than `side`. `None` leaves a place empty."""
    font = ImageFont.load_default()
    captions = [_wrap(tile.caption, font, side - 4) if tile else [] for tile in tiles]
    tall = side + _TITLE + _LINE * max(map(len, captions), default=0)
    width, height = side + _MARGIN, tall + _MARGIN
    size = (min(len(tiles), columns) * width + _MARGIN, -(-len(tiles) // columns) * height + _MARGIN)
    sheet = Image.new("RGB", size, "white")
    for number, (tile, lines) in enumerate(zip(tiles, captions, strict=True)):
        if tile is None:
            continue
        cell = Image.new("RGB", (side, tall), "whitesmoke")
        if picture := tile.picture:
            cell.paste(picture, ((side - picture.width) // 2, (side - picture.height) // 2))
        draw = ImageDraw.Draw(cell)
        draw.text((2, side + 2), drawable(tile.title), "black" if picture else "red", font)
        for row, line in enumerate(lines):
            draw.text((2, side + _TITLE - 1 + row * _LINE), line, "navy", font)
        sheet.paste(cell, (_MARGIN + number % columns * width, _MARGIN + number // columns * height))
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", _SOFTWARE)
    notes.add_itxt("Description", "\n".join(_in_full(tile) for tile in tiles if tile))
    try:
        sheet.save(path, "PNG", pnginfo=notes)
    except OSError as error:
        raise ConfigError(f"cannot write the sheet to {path}: {error.strerror}; give another path") from None


def drawable(text: str) -> str:
    """Pillow's own font has little beyond ASCII, so other characters are spelled out."""
    return _one_line(text).encode("ascii", "backslashreplace").decode()


def _one_line(text: str) -> str:
    return printable(" ".join(text[:_LONGEST_TEXT].split()))


def _in_full(tile: Tile) -> str:
    return "\t".join(_one_line(text) for text in (tile.title, tile.caption) if text)


def _wrap(caption: str, font: ImageFont.ImageFont | ImageFont.FreeTypeFont, width: int) -> list[str]:
    rest, lines = drawable(caption), list[str]()
    while rest and len(lines) < _CAPTION_LINES:
        fits = 1
        while fits < len(rest) and font.getlength(rest[: fits + 1]) <= width:
            fits += 1
        if fits < len(rest) and (space := rest.rfind(" ", 0, fits + 1)) > 0:
            fits = space
        lines.append(rest[:fits])
        rest = rest[fits:].lstrip()
    if rest:
        lines[-1] = lines[-1][:-3] + "..."
    return lines
