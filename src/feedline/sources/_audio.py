"""Folders of sound files."""

import os
from collections.abc import Container, Mapping
from typing import Any

from feedline.dataset._columns import Columns
from feedline.dataset._dataset import Dataset
from feedline.errors import ConfigError
from feedline.plan._types import Ids
from feedline.sources._by_path import PathSource, read_small_ahead
from feedline.sources._folders import Listing
from feedline.sources._format import Format
from feedline.sources._images import ImageSource
from feedline.sources._sidecars import MISSING, check_sidecars

_SUFFIXES = (
    ".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".m4b", ".aac", ".aif", ".aiff", ".aifc", ".au",
    ".caf", ".mka", ".weba", ".wma", ".wv", ".w64", ".rf64", ".sph", ".amr", ".ac3", ".mp2",
)  # fmt: skip


class AudioSource(PathSource):
    field = "audio"
    _file_per_sample_ = True

    def __init__(self, listing: Listing, sidecars: Mapping[str, str]) -> None:
        super().__init__(listing)
        self._sidecars = list(sidecars)
        self._whole_files = ImageSource(listing, sidecars)  # only its sidecars are ever read

    def read(self, ids: Ids, wanted: Container[Any] | None = None) -> Columns:
        columns = super().read(ids, wanted)._by_name
        if names := [name for name in self._sidecars if wanted is None or name in wanted]:
            columns |= self._whole_files.read(ids, names)._by_name
        return Columns._of(columns, len(ids))

    def _version_(self) -> list[Any]:
        return self._whole_files._version_()

    def read_ahead(self, ids: Ids) -> None:
        super().read_ahead(ids)
        if self._sidecars:
            sidecars = self.listing.sidecars(ids)
            read_small_ahead(self.listing.files(sidecars[sidecars != MISSING]), exact=True)


def read_audio(
    root: str | os.PathLike[str],
    *,
    class_map: Mapping[str, int] | str | os.PathLike[str] | None = None,
    sidecars: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """The sound files in a folder, zip or URL, as `{"audio": path or URL, "label": int, "path": str}`.

    The arguments are those of `read_images`. No sound file is opened until `fl.audio.Decode` is given a sample's
    `"audio"`, so a window of a long recording reads only that part.
    """
    fields = check_sidecars(sidecars)
    listing = Listing(root, _SUFFIXES, class_map, storage_options, what="sound files", sidecars=tuple(fields.values()))
    if taken := fields.keys() & {"audio", *["label"] * (listing.classes is not None)}:
        raise ConfigError(f"every sample has the field {min(taken)!r} already; give that sidecar another name")
    return Dataset(AudioSource(listing, fields))


FORMAT = Format("audio", "audio folders", read_audio, _SUFFIXES, file_per_sample=True, hf_builder="audiofolder")
