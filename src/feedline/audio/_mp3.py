"""MP3, decoded by libsndfile from just the frames that a read needs.

Given the file itself, libsndfile guesses the length of one with no Xing header and stops at its guess, and after a seek
it decodes frames whose bit reservoir it has not seen.
"""

import contextlib
import itertools
from typing import Any

import numpy as np

from feedline.audio._mp3_frames import LONGEST_FRAME, FrameFormat, scan_frames
from feedline.audio._recording import Recording, Samples
from feedline.audio._sndfile import Refusal, SndfileRecording, in_memory
from feedline.storage import _cache
from feedline.storage._file import File
from feedline.storage._media import Media, bad_media

_KIND = "mp3frames1"
_CACHED_FROM_BYTES = 2**20  # a smaller file is scanned sooner than an entry is opened
_RESERVOIR = 511  # a frame's data may start this many bytes back, in the frames before it
_OVERLAP = 2  # a frame's samples depend on those of this many before it
_PERIOD = 8  # the decoder adds up its terms in an order that repeats after this many frames
_SMALLEST, _LARGEST = 1, 14  # bit rates


class Mp3Recording(Recording):
    codec = "MP3"

    def __init__(self, contents: File | bytes, media: Media, first: int) -> None:
        form = FrameFormat.of(media.read(first, 4))
        assert form is not None
        self._media, self._form = media, form
        self.rate, self.channels = form.rate, form.channels

        def scan() -> dict[str, Any]:
            table = scan_frames(media, first, form)
            return table._asdict() | {"starts": np.frombuffer(table.starts, np.int64)}

        is_cached = isinstance(contents, File) and media.size >= _CACHED_FROM_BYTES
        table = _cache.arrays(_KIND, (contents,), scan) if is_cached else scan()
        self._starts, self._skipped, self._length = table["starts"], int(table["skipped"]), int(table["length"])
        self._resumptions = list(table["resumptions"])

    @property
    def length(self) -> int:
        return self._length

    def read(self, start: int, stop: int) -> Samples:
        form = self._form
        start, stop = start + self._skipped, stop + self._skipped
        first = self._first_needed(max(start // form.samples - _OVERLAP, 0))
        frames = self._frames(first, -(-stop // form.samples))
        # libsndfile divides the size by that of the first frame, so the smallest makes its guess long enough. The
        # largest stands in for the reservoir. Their number keeps the decoder in step with `soundfile.read`.
        count = (first + self._skipped // form.samples - 3) % (_PERIOD * 576 // form.samples) + 3
        small, large = form.silent_frame(_SMALLEST), form.silent_frame(_LARGEST)
        file = in_memory(small * (count - 2) + large, large, frames, large)
        shift = (count - first) * form.samples
        try:
            piece = SndfileRecording(b"", self._media, file)
        except Refusal as error:
            raise bad_media(self._media, f"is damaged: libsndfile says {str(error)!r}") from None
        with contextlib.closing(piece):
            return piece.read(0, stop + shift)[start + shift :]

    def _first_needed(self, frame: int) -> int:
        """One in which the data of `frame` starts at the earliest."""
        if not frame:
            return 0
        sizes = np.diff(self._starts[max(frame - _RESERVOIR, 0) : frame + 1])[::-1] - 6 - self._form.side_bytes
        # Where tags lie between frames a new file starts, and its first frame needs no reservoir.
        return max(frame - 1 - int(np.searchsorted(np.cumsum(sizes), _RESERVOIR)), 0)

    def _frames(self, first: int, stop: int) -> bytearray:
        """These frames with no tags between them. Those whose data starts before the first are made silent."""
        form, starts = self._form, self._starts[first:stop]
        base = int(starts[0])
        stored = self._media.read(base, int(starts[-1]) + LONGEST_FRAME - base)
        edges = [0, *(frame - first for frame in self._resumptions if first < frame < stop), len(starts)]
        data = bytearray()
        for begin, end in itertools.pairwise(edges):
            last = int(starts[end - 1]) - base
            data += stored[int(starts[begin]) - base : last + form.size(stored[last : last + 3])]
        at = held = 0
        while held < _RESERVOIR and at < len(data):
            side, size = at + (4 if data[at + 1] & 1 else 6), form.size(data[at : at + 3])
            # Its first 9 or 8 bits say how far back the data starts, and also keep the reservoir going.
            ninth = data[side + 1] & 0x80 if form.version == 3 else 0
            if (data[side] * 2 + bool(ninth) if form.version == 3 else data[side]) > held:
                data[side + 1 : side + form.side_bytes] = bytes([ninth]).ljust(form.side_bytes - 1, b"\0")
            at += size
            held += at - side - form.side_bytes
        return data
