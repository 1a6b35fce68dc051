"""FLAC. libsndfile seeks in it exactly, but notices a cut only when a read reaches it."""

import contextlib
import re

from feedline.audio._recording import Samples, library
from feedline.audio._sndfile import Refusal, SndfileRecording, as_file, in_memory
from feedline.errors import SampleError
from feedline.storage._file import File
from feedline.storage._media import Media, bad_media

MARK = b"fLaC"
_HEAD_BYTES = 42  # the mark, and the first block of metadata, which describes the stream


def states_length(head: bytes) -> bool:
    """One that was written to a pipe does not."""
    return bool(int.from_bytes(head[21:26]) % 2**36)


class FlacRecording(SndfileRecording):
    def __init__(self, contents: File | bytes, media: Media, offset: int) -> None:
        self._head = bytes(media.read(offset, _HEAD_BYTES))
        super().__init__(contents, media, as_file(contents, media, offset))

    def read(self, start: int, stop: int) -> Samples:
        # A header's length must not be trusted with much memory either.
        is_doubtful = stop < self.length or (stop - start) * self.channels > 16 * self._media.size
        if is_doubtful and not self._finds_last_frame():
            try:
                self._sound.seek(self.length - 1)
                self._sound.seek(0)
            except library("soundfile").LibsndfileError:
                self._raise_read_failure()
                problem = f"is truncated or damaged: the last of its {self.length:,} samples is missing"
                raise bad_media(self._media, problem) from None
        return super().read(start, stop)

    def _finds_last_frame(self) -> bool:
        """Decodes it alone, which takes far less than a seek. It gives up on frames of varying length."""
        head, block = self._head, int.from_bytes(self._head[10:12])
        number, last = divmod(self.length - 1, max(block, 1))
        if number >= 0x110000:
            return False
        size = min(5 * block * self.channels + 1024, self._media.size)
        tail = bytes(self._media.read(self._media.size - size, size))
        # A frame starts with a sync code, two bytes of format, and its number in the coding of UTF-8.
        coded = chr(number).encode(errors="surrogatepass")
        starts = [sync.start() for sync in re.finditer(b"\xff\xf8", tail) if tail.startswith(coded, sync.end() + 2)]
        if not starts:
            return False
        file = in_memory(MARK, b"\x80", head[5:], tail[starts[-1] :])  # the flag ends the metadata
        with (
            contextlib.suppress(Refusal, SampleError),
            contextlib.closing(SndfileRecording(b"", self._media, file)) as frame,
        ):
            frame.read(0, last + 1)
            return True
        return False
