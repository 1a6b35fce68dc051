"""A segment of a remote file takes only a part of it."""

import io

import numpy as np
import pytest

import feedline as fl
from tests.audio.sounds import av, by_ffmpeg, by_libsndfile
from tests.servers import serve_http

RATE = 48_000
decode = fl.audio.Decode()


def noise(seconds):
    return np.random.default_rng(0).random((seconds * RATE, 1), np.float32) - np.float32(0.5)


def long_m4a():
    """A second's packets, again and again."""
    short = by_ffmpeg(noise(1), RATE, "ipod", "aac", bit_rate=288_000, options={"aac_coder": "fast"})
    with av.open(io.BytesIO(short)) as source, av.open(file := io.BytesIO(), "w", "ipod") as target:
        stream = target.add_stream_from_template(source.streams[0])
        for number, data in enumerate([bytes(packet) for packet in source.demux() if packet.size] * 200):
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.duration = stream, source.streams[0].time_base, 1024
            packet.pts = packet.dts = 1024 * number
            target.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize("format", ["WAV", "FLAC", "M4A"])
def test_a_segment_is_fetched_by_ranges(tmp_path, format):
    data = long_m4a() if format == "M4A" else by_libsndfile(noise(50), RATE, format, "PCM_24")
    (tmp_path / "long").write_bytes(data)
    with serve_http(tmp_path) as server:
        found = decode({"path": f"{server.url}/long", "start": 35, "end": 36})
        assert server.bytes_sent < len(data) / 2
    assert np.array_equal(found, decode({"bytes": data, "start": 35, "end": 36}))


def test_a_large_mp3s_frames_are_counted_once(tmp_path, monkeypatch):
    frames = by_ffmpeg(noise(1), RATE, "mp3", "libmp3lame", bit_rate=320_000, muxer={"write_xing": "0"})
    (tmp_path / "long").write_bytes(frames * 30)
    expected = decode(tmp_path / "long")[:, 20 * RATE : 22 * RATE]
    monkeypatch.delattr("feedline.audio._mp3.scan_frames")
    assert np.array_equal(decode({"path": tmp_path / "long", "start": 20, "end": 22}), expected)


def test_a_server_that_fails_midway_is_not_taken_for_a_damaged_file(tmp_path):
    (tmp_path / "long.wav").write_bytes(by_libsndfile(noise(50), RATE, "WAV", "PCM_24"))
    with serve_http(tmp_path) as server:
        path = fl.read_audio(server.url)[0]["audio"]
        decode({"path": path, "end": 1})
        server.always = 403
        with pytest.raises(fl.SourceError, match=r"long\.wav"):
            decode({"path": path, "start": 25, "end": 26})
