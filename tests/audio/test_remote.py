"""A segment of a remote file takes only a part of it."""

import numpy as np
import pytest

import feedline as fl
from tests.audio.sounds import by_ffmpeg, by_libsndfile
from tests.servers import serve_http
from tests.support import heavy_after

RATE = 48_000
WRITERS = {
    "wav": (200, lambda x: by_libsndfile(x, RATE, "WAV", "PCM_24")),
    "flac": (200, lambda x: by_libsndfile(x, RATE, "FLAC", "PCM_24")),
    "m4a": (400, lambda x: by_ffmpeg(x, RATE, "ipod", "aac", bit_rate=288_000, options={"aac_coder": "fast"})),
}


def noise(seconds):
    return np.random.default_rng(0).random((seconds * RATE, 1), np.float32) - np.float32(0.5)


@pytest.mark.parametrize("name", heavy_after(2, list(WRITERS)))
def test_a_segment_is_fetched_by_ranges(tmp_path, name):
    seconds, write = WRITERS[name]
    (tmp_path / "long").write_bytes(data := write(noise(seconds)))
    segment, decode = {"start": 70, "end": 71}, fl.audio.Decode()
    with serve_http(tmp_path) as server:
        found = decode(segment | {"path": f"{server.url}/long"})
        print(server.bytes_sent, len(data), len(server.requests))
        assert server.bytes_sent < len(data) / 2
    assert np.array_equal(found, decode(segment | {"path": tmp_path / "long"}))


def test_an_mp3s_frames_are_counted_once(tmp_path):
    frames = by_ffmpeg(noise(2), RATE, "mp3", "libmp3lame", bit_rate=320_000, muxer={"write_xing": "0"})
    (tmp_path / "long").write_bytes(frames * 40)
    value = {"path": tmp_path / "long", "start": 50, "end": 51}
    expected = fl.audio.Decode()(tmp_path / "long")[:, 50 * RATE : 51 * RATE]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("feedline.audio._mp3.scan_frames", None)
        assert np.array_equal(fl.audio.Decode()(value), expected)


def test_a_server_that_fails_midway_is_not_taken_for_a_damaged_file(tmp_path):
    (tmp_path / "long").write_bytes(by_libsndfile(noise(100), RATE, "WAV", "PCM_24"))
    with serve_http(tmp_path) as server:
        value = {"path": f"{server.url}/long", "end": 1}
        fl.audio.Decode()(value)
        server.faults.extend([None] * 1)
        server.always = 403
        with pytest.raises(fl.SourceError):
            fl.audio.Decode()(value | {"start": 50, "end": 51})
