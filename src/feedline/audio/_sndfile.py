"""Decoding by libsndfile, which takes the GIL only where it must read through Python."""

import contextlib
import functools
import io
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.audio._recording import Recording, Samples, library, truncated
from feedline.storage._file import File
from feedline.storage._media import Media, bad_media
from feedline.storage._read import check_unchanged, local_error

# Up to this size, one request or copy of the whole file costs less than reads of its parts.
SMALL_BYTES = 2**21
_SKIP_SAMPLES = 2**18


@functools.cache
def _without_seeks(sound_file: type) -> Any:
    def seekable(self: Any) -> bool:
        return False

    # After each read of a seekable file, soundfile seeks to where it already is, which upsets the lossy decoders.
    return type("SoundFile", (sound_file,), {"seekable": seekable})


class MediaView:
    """`media` from `offset` on as a file, with `head` in place of its first bytes.

    An exception cannot pass through libsndfile, so it waits in `failure`.
    """

    def __init__(self, media: Media, offset: int = 0, head: bytes = b"") -> None:
        self._media, self._offset, self._head = media, offset, head
        self._position = 0
        self.failure: BaseException | None = None

    def readinto(self, buffer: Any) -> int:
        data: Any = self._head[self._position : self._position + len(buffer)]
        try:
            if self.failure is None and len(data) < len(buffer):
                data += self._media.read(self._offset + self._position + len(data), len(buffer) - len(data))
        except BaseException as error:
            self.failure = error
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._media.size - self._offset)[whence], 0)
        return self._position

    def tell(self) -> int:
        return self._position


def in_memory(*parts: Any) -> Any:
    """The parts as one file: where the system can, one with a descriptor, which is read without the GIL."""
    if not hasattr(os, "memfd_create"):
        return io.BytesIO(b"".join(parts))
    file = io.FileIO(os.memfd_create("feedline-audio"), "r+")
    with io.BufferedWriter(io.FileIO(file.fileno(), "w", closefd=False)) as writer:
        writer.writelines(parts)
    file.seek(0)
    return file


def as_file(contents: File | bytes, media: Media, offset: int = 0, head: bytes = b"") -> Any:
    """The cheapest file for libsndfile to read that holds what `MediaView(media, offset, head)` does."""
    if isinstance(contents, File) and not (contents.remote or contents.recipe or offset or head):
        try:
            return io.FileIO(contents.url)
        except OSError as error:
            raise local_error(contents, error.errno or 0) from None
    if media.size <= SMALL_BYTES:
        return in_memory(head, media.read(offset + len(head), media.size))
    return MediaView(media, offset, head)


class Refusal(Exception):
    """libsndfile does not open the file. FFmpeg may."""


class SndfileRecording(Recording):
    """Takes over `file`. This class suits the codecs in which libsndfile's seeks are exact."""

    def __init__(self, contents: File | bytes, media: Media, file: Any) -> None:
        self._contents, self._media, self._file = contents, media, file
        self._sound: Any = None
        soundfile = library("soundfile")
        try:
            # libsndfile closes a descriptor that it fails to open, whatever it is told.
            source = os.dup(file.fileno()) if isinstance(file, io.FileIO) else file
            self._sound = _without_seeks(soundfile.SoundFile)(source)
        except soundfile.LibsndfileError as error:
            self.close()
            self._raise_read_failure()
            raise Refusal(error.error_string) from None
        self.rate, self.channels, self.codec = self._sound.samplerate, self._sound.channels, self._sound.subtype

    @property
    def length(self) -> int:
        return int(self._sound.frames)

    def read(self, start: int, stop: int) -> Samples:
        with self._naming_failures():
            self._reach(start)
            return self._take(start, stop)

    def close(self) -> None:
        if self._sound is not None:
            self._sound.close()
        if isinstance(self._file, io.IOBase):
            self._file.close()

    def _reach(self, start: int) -> None:
        if start and library("soundfile").SoundFile.seekable(self._sound):
            self._sound.seek(start)
        else:
            self._skip(0, start)

    def _skip(self, start: int, stop: int) -> None:
        for at in range(start, stop, _SKIP_SAMPLES):
            self._take(at, min(at + _SKIP_SAMPLES, stop))

    def _take(self, start: int, stop: int) -> Samples:
        # NumPy makes the same floats of 16-bit samples several times faster than libsndfile does.
        as_integers = self.codec == "PCM_16" and self._sound.format != "FLAC"
        samples = np.empty((stop - start, self.channels), np.int16 if as_integers else np.float32)
        if (count := len(self._sound.read(len(samples), out=samples))) < len(samples):
            raise truncated(self._media, start + count, self.length, "samples")
        return np.multiply(samples, 2**-15, dtype=np.float32) if as_integers else samples

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except library("soundfile").LibsndfileError as error:
            raise bad_media(self._media, f"is truncated or damaged: libsndfile says {error.error_string!r}") from None
        finally:
            self._raise_read_failure()

    def _raise_read_failure(self) -> None:
        """A file that could not be read, or that changed meanwhile, is not a damaged one."""
        if isinstance(self._file, MediaView) and self._file.failure is not None:
            raise self._file.failure
        if isinstance(self._contents, File):
            check_unchanged(self._contents)
