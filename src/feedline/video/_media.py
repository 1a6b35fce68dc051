"""The names of `storage/_media.py`, for videos."""

import functools

from feedline.storage._media import ListedUrl, Media, contents_of, locate_media

__all__ = ["ListedUrl", "Media", "as_video", "locate_video"]

as_video = functools.partial(contents_of, kind="video")
locate_video = functools.partial(locate_media, kind="video")
