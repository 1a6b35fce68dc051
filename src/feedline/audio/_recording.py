"""What the decoder of each format offers, and the errors that they share."""

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline._optional import require
from feedline.errors import SampleError
from feedline.storage._media import Media, bad_media

Samples: TypeAlias = NDArray[np.float32]  # (time, channels), as decoders and the resampler have them

# A lossy codec builds each frame on those before it, so decoding starts this long before a segment.
LEAD_SECONDS = 2
# Opus's speech mode never forgets its rounding, nor AAC the state of its noise generator, so only a decode from the
# start repeats them bit for bit. That is worth its cost for a segment that starts this early.
NEAR_START_SECONDS = 30


def library(name: str) -> Any:
    return require(name, "Decoding audio", extra="audio")


def truncated(media: Media, found: int, declared: int, unit: str) -> SampleError:
    return bad_media(media, f"is truncated or damaged: it has {found:,} of {declared:,} {unit}")


class Recording(ABC):
    """One open file, for one thread and one read. Positions count the samples of one channel."""

    rate: int
    channels: int
    codec: str
    has_vorbis_order = False  # 5.1 sound has its centre second and its bass last, and not third and fourth

    @property
    @abstractmethod
    def length(self) -> int:
        """As many samples as `read_all` gives."""

    @abstractmethod
    def read(self, start: int, stop: int) -> Samples:
        """`read_all()[start:stop]`, where `0 <= start < stop <= length`."""

    def read_all(self) -> Samples:
        return self.read(0, self.length) if self.length else np.empty((0, self.channels), np.float32)

    def close(self) -> None:
        return None
