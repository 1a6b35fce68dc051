"""Chooses a file's decoder by its contents, since names are often wrong."""

import contextlib
from typing import TYPE_CHECKING

from feedline.audio import _flac, _ogg
from feedline.audio._headers import UNCOMPRESSED, check_size
from feedline.audio._mp3 import Mp3Recording
from feedline.audio._mp3_frames import find_frames, skip_tags, starts_frames
from feedline.audio._recording import Recording, truncated
from feedline.audio._sndfile import Refusal, SndfileRecording, as_file
from feedline.storage._file import LFS_MAGIC, File
from feedline.storage._media import Media, bad_media

if TYPE_CHECKING:
    from feedline.audio._ffmpeg import FfmpegRecording


def open_recording(contents: File | bytes, media: Media) -> Recording:
    offset = _find_start(media)
    if starts_frames(media, offset):
        return Mp3Recording(contents, media, offset)
    with contextlib.suppress(Refusal):
        if (recording := _open_with_libsndfile(contents, media, offset)) is not None:
            return recording
    other = _open_with_ffmpeg(contents, media)
    # FFmpeg has found an MP3 behind padding or part of a frame.
    if other.demuxer == "mp3" and other.codec.startswith("MP3") and (first := find_frames(media, offset)) is not None:
        other.close()
        return Mp3Recording(contents, media, first)
    return other


def open_without_libsndfile(contents: File | bytes, media: Media) -> Recording:
    """It finds the same truncations, but its samples are FFmpeg's in every format."""
    offset = _find_start(media)
    if starts_frames(media, offset):
        Mp3Recording(contents, media, offset)  # counts its frames, and decodes none
    elif UNCOMPRESSED.match(media.read(offset, 12)):
        check_size(media, offset)
    elif media.read(0, len(_ogg.MARK)) == _ogg.MARK:
        _ogg.is_one_stream(media)
    return _open_with_ffmpeg(contents, media)


def _find_start(media: Media) -> int:
    if not media.size:
        raise bad_media(media, "is empty")
    if media.read(0, len(LFS_MAGIC)) == LFS_MAGIC:
        raise bad_media(media, "is a Git LFS pointer, not audio", "run `git lfs pull`")
    if (offset := skip_tags(media, 0)) > media.size:
        raise truncated(media, media.size, offset, "bytes")
    return offset


def _open_with_ffmpeg(contents: File | bytes, media: Media) -> "FfmpegRecording":
    from feedline.audio._ffmpeg import FfmpegRecording  # it brings in the video package, which most workers never need

    return FfmpegRecording(contents, media)


def _open_with_libsndfile(contents: File | bytes, media: Media, offset: int) -> Recording | None:
    head = bytes(media.read(offset, 26))
    if head.startswith(_flac.MARK):
        return _flac.FlacRecording(contents, media, offset) if _flac.states_length(head) else None
    if head.startswith(_ogg.MARK) and not offset:
        return _ogg.OggRecording(contents, media, as_file(contents, media)) if _ogg.is_one_stream(media) else None
    if not UNCOMPRESSED.match(head):
        return None
    recording = SndfileRecording(contents, media, as_file(contents, media, offset, check_size(media, offset)))
    if recording.codec.startswith("MPEG"):  # in a WAV file
        recording.close()
        return None
    return recording
