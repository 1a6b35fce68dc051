"""Writes sound files for the tests, and decodes them whole with the reference decoders."""

import functools
import io
from typing import NamedTuple

import numpy as np
import pytest

av = pytest.importorskip("av")
soundfile = pytest.importorskip("soundfile")
soxr = pytest.importorskip("soxr")


@functools.cache
def voice(seconds, rate, channels=1):
    """Syllables, clicks and pauses, so that encoders vary their bit rate and block size. Shaped (time, channels)."""
    rng, time = np.random.default_rng(0), np.arange(round(seconds * rate))[:, None] / rate
    phase = 2 * np.pi * np.cumsum(150 + 50 * np.sin(3 * time + np.arange(channels)), axis=0) / rate
    tone = (np.sin(phase) + np.sin(3 * phase) / 2 + np.sin(7 * phase) / 4) * np.sin(9 * time).clip(0)
    noise = rng.normal(size=tone.shape) * np.where(time % 0.7 < 0.02, 0.5, 0.02)
    return (0.25 * (tone + noise) * (time % 5 < 4.5)).astype(np.float32)


def by_libsndfile(samples, rate, format, subtype=None, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format, **options)
    return file.getvalue()


class Pipe:
    """A file that cannot seek, so a writer cannot go back to complete the header."""

    def __init__(self, file):
        self.write = file.write


def by_ffmpeg(samples, rate, format, codec, *, bit_rate=None, options=None, muxer=None, piped=False, video=False):
    file, layout = io.BytesIO(), {1: "mono", 2: "stereo", 6: "5.1"}[samples.shape[1]]
    with av.open(Pipe(file) if piped else file, "w", format, container_options=muxer or {}) as container:
        pictures = container.add_stream("mpeg4", 5, width=32, height=32) if video else None
        stream = container.add_stream(codec, rate, options=options or {}, layout=layout)
        if bit_rate:
            stream.bit_rate = bit_rate
        for number in range(len(samples) * 5 // rate if video else 0):
            container.mux(pictures.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), number % 256, np.uint8))))
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="flt", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(), *(pictures.encode() if video else ())])
    return file.getvalue()


def libsndfile_reads(data):
    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].T


def ffmpeg_reads(data):
    to_floats = av.AudioResampler("fltp")
    with av.open(io.BytesIO(data)) as container:
        return np.hstack(
            [part.to_ndarray() for frame in container.decode(audio=0) for part in to_floats.resample(frame)]
        )


def id3(contents):
    return b"ID3\4\0\0" + bytes(len(contents) >> shift & 127 for shift in (21, 14, 7, 0)) + contents


def _of_unknown_length(flac):
    return flac[:21] + bytes([flac[21] & 0xF0]) + bytes(4) + flac[26:]


class Stored(NamedTuple):
    rate: int
    write: object
    reference: object


def _sndfile(format, subtype=None, *, rate=16_000, channels=1, **options):
    write = functools.cache(lambda: by_libsndfile(voice(3, rate, channels), rate, format, subtype, **options))
    return Stored(rate, write, libsndfile_reads)


def _ffmpeg(format, codec, *, rate=16_000, channels=1, seconds=3, reference=ffmpeg_reads, **options):
    write = functools.cache(lambda: by_ffmpeg(voice(seconds, rate, channels), rate, format, codec, **options))
    return Stored(rate, write, reference)


_NO_XING, _VBR = {"write_xing": "0", "id3v2_version": "0"}, {"abr": "1"}
FORMATS = {
    "wav": _sndfile("WAV"),
    **{f"wav {kind}": _sndfile("WAV", kind) for kind in ("PCM_U8", "PCM_24", "FLOAT", "ULAW", "IMA_ADPCM", "GSM610")},
    "wav extensible 5.1": _sndfile("WAVEX", "PCM_24", channels=6),
    **{format.lower(): _sndfile(format) for format in ("RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC")},
    "flac 24-bit": _sndfile("FLAC", "PCM_24", channels=2),
    "flac of unknown length": Stored(16_000, lambda: _of_unknown_length(FORMATS["flac"].write()), ffmpeg_reads),
    "mp3 vbr": _sndfile("MP3", rate=44_100, channels=2),
    "mp3 cbr": _ffmpeg("mp3", "libmp3lame", reference=libsndfile_reads, bit_rate=64_000),
    "mp3 cbr without a header": _ffmpeg("mp3", "libmp3lame", rate=48_000, bit_rate=32_000, muxer=_NO_XING),
    "mp3 vbr without a header": _ffmpeg("mp3", "libmp3lame", rate=22_050, options=_VBR, muxer=_NO_XING),
    "mp3 with a deep reservoir": _ffmpeg("mp3", "libmp3lame", rate=24_000, channels=2, bit_rate=8000),
    "mp3 at 8 kHz": _sndfile("MP3", rate=8000),
    "mp3 in wav": _ffmpeg("wav", "libmp3lame"),
    "vorbis": _sndfile("OGG", rate=44_100),
    "opus": _ffmpeg("ogg", "libopus", rate=48_000, bit_rate=64_000, reference=libsndfile_reads),
    "opus speech": _ffmpeg("ogg", "libopus", seconds=4.4, bit_rate=14_000, reference=libsndfile_reads),
    "webm from a pipe": _ffmpeg("webm", "libopus", rate=48_000, seconds=1, piped=True),
    "m4a": _ffmpeg("ipod", "aac", channels=2, seconds=1),
    "alac": _ffmpeg("ipod", "alac", channels=2, seconds=1),
    "adts": _ffmpeg("adts", "aac", seconds=1),
    "mp2": _ffmpeg("mp2", "mp2", rate=32_000, seconds=1),
    "mp4 video": _ffmpeg("mp4", "aac", seconds=1, video=True),
    "matroska video": _ffmpeg("matroska", "pcm_s16le", channels=2, seconds=1, video=True),
}
