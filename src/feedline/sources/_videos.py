"""Folders of videos."""

import os
from collections.abc import Mapping
from typing import Any

from feedline.dataset._dataset import Dataset
from feedline.sources._by_path import PathSource
from feedline.sources._folders import Listing
from feedline.sources._format import Format

_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".flv", ".wmv",
    ".asf", ".ogv", ".mxf", ".y4m", ".gif",
)  # fmt: skip


class VideoSource(PathSource):
    field = "video"


def read_videos(
    root: str | os.PathLike[str],
    *,
    class_map: Mapping[str, int] | str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Videos in a folder for each class, or flat and unlabelled: `{"video": path or URL, "label": int, "path": str}`.

    Nothing is opened until `fl.video.Clip` or `fl.video.Reader` is given a sample's `"video"`.
    """
    return Dataset(VideoSource(Listing(root, _SUFFIXES, class_map, storage_options, what="videos")))


FORMAT = Format("videos", "video folders", read_videos, _SUFFIXES, file_per_sample=True)
