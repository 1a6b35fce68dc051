"""A folder of images."""

import functools
import os
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from feedline.dataset._columns import Columns
from feedline.dataset._dataset import Dataset
from feedline.dataset._protocols import FilePart, Source
from feedline.errors import ConfigError
from feedline.plan._types import Ids
from feedline.sources._folders import Listing
from feedline.sources._format import Format
from feedline.sources._read_file import MAX_FILE_BYTES, read_whole
from feedline.sources._sidecars import MISSING, check_sidecars, decode_sidecar, expected_name
from feedline.storage._read import read_ahead
from feedline.workers.serialization._pillow_plugins import plugin_suffixes

_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm",
    ".pnm", ".jp2",
)  # fmt: skip


def read_images(
    root: str | os.PathLike[str],
    *,
    class_map: Mapping[str, int] | str | os.PathLike[str] | None = None,
    sidecars: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """The images in a folder, zip or URL, as `{"image": encoded bytes, "label": int, "path": str}`.

    Each top-level folder is a class, numbered in sorted order (`ds.classes`) or by `class_map`: a dict from name to
    label, or a text file with one name a line. A flat folder has no `"label"`. `"path"` is relative to `root`.
    Files count by their suffixes, with those of any Pillow plugin that is registered by then, such as pillow-heif.

    `sidecars={"caption": ".txt"}` adds the file beside each image that has its stem and that suffix, as a field. Text
    becomes a `str`, `.json`, `.npy` and `.cls` are decoded as by `read_tar`, and any other file stays bytes.
    """
    suffixes = tuple(dict.fromkeys([*_SUFFIXES, *plugin_suffixes()]))
    fields = check_sidecars(sidecars)
    listing = Listing(root, suffixes, class_map, storage_options, sidecars=tuple(fields.values()))
    if "label" in fields and listing.classes is not None:
        raise ConfigError("the class folders give the field 'label' already; give that sidecar another name")
    return Dataset(ImageSource(listing, fields))


class ImageSource(Source):
    """`sidecars` gives the suffix of each further field, in the order in which `listing` has them."""

    releases_gil = True
    _file_per_sample_ = True

    def __init__(self, listing: Listing, sidecars: Mapping[str, str] | None = None) -> None:
        self._listing = listing
        self._sidecars = dict(sidecars or {})
        self.classes = listing.classes
        self.fingerprint = listing.fingerprint

    def __len__(self) -> int:
        return len(self._listing)

    def read(self, ids: Ids, wanted: Container[Any] | None = None) -> Columns:
        listing = self._listing
        columns: dict[str, Any] = {}
        names = listing.names(ids) if wanted is None or "image" in wanted or "path" in wanted else None
        if names is not None and (wanted is None or "image" in wanted):
            columns["image"] = self._read_files(ids, names)
        if (labels := listing.labels(ids)) is not None:
            columns["label"] = labels
        if names is not None:
            columns["path"] = names
        for number, (field, suffix) in enumerate(self._sidecars.items()):
            if wanted is None or field in wanted:
                columns[field] = self._read_sidecars(ids, listing.sidecars(ids)[:, number], suffix)
        return Columns._of(columns, len(ids))

    def _read_files(self, ids: Ids, names: list[str]) -> list[bytes]:
        listing = self._listing
        return read_whole(listing.files(ids)) if listing.remote else listing.read_local(ids, names)

    def _read_sidecars(self, images: Ids, ids: Ids, suffix: str) -> list[Any]:
        if len(lacking := images[ids == MISSING]):
            [name] = self._listing.names(lacking[:1])
            raise FileNotFoundError(
                f"{name} has no sidecar {expected_name(name, suffix)}; add that file and open the folder again, or "
                'pass on_error="replace" to the loader'
            )
        contents = self._read_files(ids, self._listing.names(ids))
        return [
            decode_sidecar(data, suffix, functools.partial(self.describe, index))
            for index, data in zip(ids.tolist(), contents, strict=True)
        ]

    def describe(self, index: int) -> str:
        return self._listing.describe(index)

    def _locate_(self, index: int) -> tuple[str | None, int]:
        return self.describe(index), 0

    def _file_parts_(self, ids: Ids, field: Any) -> list[FilePart | None] | None:
        return [FilePart(file, 0, file.size) for file in self._listing.files(ids)] if field == "image" else None

    def _version_(self) -> list[Any]:
        return [*self._listing.version, *self._sidecars.items()]

    def _is_remote_(self) -> bool:
        return self._listing.remote

    def read_ahead(self, ids: Ids) -> None:
        if self._sidecars:
            sidecars = self._listing.sidecars(ids)
            ids = np.concatenate([ids, sidecars[sidecars != MISSING]])
        files = [file for file in self._listing.files(ids) if file.size <= MAX_FILE_BYTES]
        sizes = np.array([file.size for file in files], np.int64)
        read_ahead(files, np.arange(len(files)), np.zeros_like(sizes), sizes, exact=True)


FORMAT = Format("images", "image folders", read_images, _SUFFIXES, file_per_sample=True, hf_builder="imagefolder")
