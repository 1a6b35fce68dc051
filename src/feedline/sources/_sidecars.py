"""Files that lie beside an image under its stem, such as captions and masks: finding them, and decoding them."""

import array
import os
import posixpath
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline.errors import ConfigError
from feedline.sources._class_map import canonical
from feedline.sources._tar_fields import decoder
from feedline.storage._walk import Folder

MISSING = -1
_TEXT = (".txt", ".text", ".caption", ".captions", ".prompt", ".tags", ".transcript")


def check_sidecars(sidecars: Any) -> dict[str, str]:
    if sidecars is None:
        return {}
    if not isinstance(sidecars, Mapping) or not all(isinstance(x, str) for pair in sidecars.items() for x in pair):
        raise ConfigError(f'sidecars gives a suffix for each new field, as in {{"caption": ".txt"}}; got {sidecars!r}')
    for field, suffix in sidecars.items():
        if field in ("image", "path"):
            raise ConfigError(f"every sample has the field {field!r} already; give that sidecar another name")
        if "/" in suffix:
            raise ConfigError(
                f"the sidecar suffix {suffix!r} names a folder, but a sidecar lies beside its image; for another "
                'folder, write fl.zip(on="path", image=fl.read_images(...), mask=fl.read_images(...))'
            )
        if "*" in suffix or not suffix.partition(".")[2]:
            raise ConfigError(
                f"the sidecar suffix {suffix!r} must be all that follows an image's stem, with its dot: "
                "'.txt' for a.txt, or '_mask.png' for a_mask.png"
            )
    return dict(sidecars)


def expected_name(image: str, suffix: str) -> str:
    return posixpath.splitext(image)[0] + suffix


def decode_sidecar(data: bytes, suffix: str, shown: Callable[[], str]) -> Any:
    """`shown` gives the file's name, which only an error needs."""
    decode = _text if suffix.lower().endswith(_TEXT) else decoder(suffix.lower(), "common")
    try:
        return data if decode is None else decode(data)
    except MemoryError:
        raise
    except Exception as error:
        remedy = "save it as UTF-8" if isinstance(error, UnicodeError) else "mend it"
        raise ValueError(f"its sidecar {shown()} cannot be decoded: {error}; {remedy}") from None


def _text(data: bytes) -> str:
    """The kind of line end, and white space there or around the text, are an editor's doing."""
    return "\n".join(line.rstrip() for line in data.decode("utf-8-sig").splitlines()).strip()


class SidecarTable:
    """Takes the sidecars out of each folder of a walk, and notes which belongs to which image."""

    def __init__(self, suffixes: tuple[str, ...], is_image: Callable[[str], bool]) -> None:
        self._suffixes, self._is_image = suffixes, is_image
        self._endings = tuple(map(str.lower, suffixes))
        self._rows = array.array("q")  # for each image and suffix, the sidecar's row here or `MISSING`
        self.text, self.sizes, self.stamps, self.inodes = bytearray(), bytearray(), bytearray(), bytearray()
        self.orphans: list[str] = []  # images that are named like a sidecar, and belong to no image

    def takes(self, name: str) -> bool:
        return name.lower().endswith(self._endings)

    def split_off(self, folder: Folder) -> Folder:
        """The folder with only its samples."""
        names = folder.names
        images = [at for at, name in enumerate(names) if not self.takes(name)]
        by_stem = [_by_stem(names, suffix) for suffix in self._suffixes]
        first, used = len(self.sizes) // 8, dict[int, int]()
        for at in images:
            stem = canonical(posixpath.splitext(names[at])[0])
            for found in by_stem:
                self._rows.append(used.setdefault(found[stem], first + len(used)) if stem in found else MISSING)
        self.orphans += [
            folder.path + name
            for at, name in enumerate(names)
            if at not in used and self.takes(name) and self._is_image(name)
        ]
        sidecars = _part(folder, list(used))
        self.text += os.fsencode("".join(f"{folder.path}{name}\0" for name in sidecars.names))
        self.sizes += sidecars.sizes.tobytes()
        self.stamps += sidecars.stamps.tobytes()
        self.inodes += sidecars.inodes
        return _part(folder, images)

    def rows(self, count: int) -> np.ndarray[Any, Any]:
        """For the last `count` images, their sidecars' rows in a table that has these images and then the sidecars."""
        rows = np.frombuffer(self._rows, np.int64).reshape(-1, len(self._suffixes))[-count:]
        return np.where(rows == MISSING, MISSING, rows + count)

    def describe_orphans(self) -> str:
        if not self.orphans:
            return ""
        return (
            f"{len(self.orphans):,} of its image files, such as {self.orphans[0]!r}, end like a sidecar and so are no "
            "samples, but no image beside them has their stem; add the images or remove these files, or pair two "
            'folders with fl.zip(on="path", ...)'
        )


def _by_stem(names: list[str], suffix: str) -> dict[str, int]:
    """The suffix counts in any case. Of `a.txt` and `a.TXT`, the one that is spelt as asked is taken."""
    found: dict[str, int] = {}
    for at, name in enumerate(names):
        if name[-len(suffix) :].lower() == suffix.lower():
            stem = canonical(name[: -len(suffix)])
            if stem not in found or name.endswith(suffix):
                found[stem] = at
    return found


def _part(folder: Folder, rows: list[int]) -> Folder:
    inodes = np.frombuffer(folder.inodes, np.int64)[rows].tobytes() if folder.inodes else b""
    names = [folder.names[row] for row in rows]
    return folder._replace(names=names, sizes=folder.sizes[rows], stamps=folder.stamps[rows], inodes=inodes)
