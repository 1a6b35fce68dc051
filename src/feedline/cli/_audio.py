"""What the commands find out about a sound file."""

import contextlib
import importlib.util
from typing import Any

from feedline.audio._open import open_recording, open_without_libsndfile
from feedline.audio._recording import Recording
from feedline.cli._text import format_count
from feedline.errors import ConfigError, SampleError, SourceError
from feedline.storage._media import Media, contents_of
from feedline.video._container import open_container
from feedline.video._display import video_streams

_PIECE = 2**25  # samples of all channels: hours of sound would not fit in memory at once


def is_only_audio(value: Any) -> bool:
    """MP4 and WebM files may hold sound alone."""
    with (
        contextlib.suppress(ConfigError, SampleError, SourceError, TypeError),
        open_container(Media(contents_of(value, "video"))) as container,
    ):
        return bool(container.streams.audio) and not video_streams(container)
    return False


def _open(value: Any) -> contextlib.closing[Recording]:
    """PyAV alone can judge a file too, so the `video` extra is enough for the commands."""
    contents = contents_of(value, "audio")
    only_pyav = not importlib.util.find_spec("soundfile") and importlib.util.find_spec("av")
    opener = open_without_libsndfile if only_pyav else open_recording
    return contextlib.closing(opener(contents, Media(contents, "audio")))


def decode_audio(value: Any) -> None:
    """Raises `SampleError` for a bad file, and `ConfigError` if the library for it is not installed."""
    with _open(value) as recording:
        length, step = recording.length, _PIECE // recording.channels
        if length <= step:
            recording.read_all()
            return
    for start in range(0, length, step):
        with _open(value) as recording:
            recording.read(start, min(start + step, length))


def describe_audio(value: Any) -> str:
    try:
        with _open(value) as recording:
            channels, seconds = format_count(recording.channels, "channel"), recording.length / recording.rate
            return f"{recording.codec.lower()}, {recording.rate:,} Hz, {channels}, {seconds:.2f} s"
    except (SampleError, TypeError) as error:
        return f"unreadable: {error}"
    except ConfigError as error:  # the rest of the report needs no decoder
        return str(error)
