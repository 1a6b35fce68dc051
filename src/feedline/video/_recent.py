"""Keeps the indexes that a process used last, since opening a long video's costs more than decoding a frame."""

import contextlib
from collections import OrderedDict

from feedline.storage._file import File
from feedline.storage._store import local_store
from feedline.video._index import VideoIndex
from feedline.video._scan import cache_key, index_of

# Each index may hold a memory map, of which a process has some 65,000.
_MOST_INDEXES = 1024
_MOST_BYTES = 256 << 20

# Each step on it is atomic, so there is no lock for a fork to inherit.
_recent: OrderedDict[object, VideoIndex] = OrderedDict()


class IndexHandle:
    """Finds a video's index without holding it, so that memory does not grow with the number of handles."""

    def __init__(self, video: File | bytes) -> None:
        self.video = video
        (known_by,) = self._key = cache_key(video)
        self._identity = known_by.identity if isinstance(known_by, File) else known_by

    def get(self) -> VideoIndex:
        key = local_store(), self._identity
        if (index := _recent.get(key)) is None:
            index = index_of(self.video, self._key)
            _make_room(index.nbytes)
            _recent[key] = index
        with contextlib.suppress(KeyError):
            _recent.move_to_end(key)
        return index


def _make_room(needed: int) -> None:
    needed += sum(index.nbytes for index in list(_recent.values()))
    with contextlib.suppress(KeyError):
        while needed > _MOST_BYTES or len(_recent) >= _MOST_INDEXES:
            needed -= _recent.popitem(last=False)[1].nbytes
