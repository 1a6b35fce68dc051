"""The arguments of `Decode`, its inputs, and its place in a loader."""

import io
import os
import pickle
import subprocess
import sys
import tarfile

import numpy as np
import pytest

import feedline as fl
from tests.audio.sounds import by_ffmpeg, by_libsndfile, libsndfile_reads, soxr, voice
from tests.servers import serve_http
from tests.support import check

Decode = fl.audio.Decode
RATE = 8000
RAMP = np.arange(3 * RATE, dtype=np.float32)[:, None] / 2**15  # a sample's value tells its place
WAV = by_libsndfile(RAMP, RATE, "WAV", "FLOAT")


def place(samples):
    return round(float(samples[0, 0]) * 2**15)


def test_every_form_of_a_value_gives_the_same_samples(tmp_path):
    (path := tmp_path / "a.MP3").write_bytes(data := by_libsndfile(voice(1, RATE), RATE, "FLAC"))
    with serve_http(tmp_path) as server:
        values = [path, str(path), f"{server.url}/a.MP3", data, bytearray(data), np.frombuffer(data, np.uint8)]
        values += [{"bytes": data, "path": "gone.wav"}, {"bytes": None, "path": str(path)}, {"path": path, "end": None}]
        for samples in Decode().apply(values, np.zeros(len(values), np.uint64)):
            assert samples.dtype == np.float32 and samples.flags.c_contiguous and samples.flags.writeable
            assert np.array_equal(samples, libsndfile_reads(data))


def test_a_system_without_memory_files_gives_the_same_samples(monkeypatch):
    files = [by_libsndfile(voice(1, RATE), RATE, format) for format in ("MP3", "OGG", "FLAC", "WAV")]
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert all(np.allclose(Decode()(data), libsndfile_reads(data), rtol=0, atol=1e-6) for data in files)


def test_channels_are_averaged_repeated_or_kept():
    stereo = voice(0.1, RATE, 2)
    data = by_libsndfile(stereo, RATE, "WAV", "FLOAT")
    assert np.array_equal(Decode()(data), stereo.mean(axis=1)[None])
    assert np.array_equal(Decode(channels=2)(data), stereo.T)
    assert np.array_equal(Decode(channels=None)(data), stereo.T)
    assert np.array_equal(Decode(channels=3)(WAV), np.repeat(RAMP.T, 3, axis=0))
    with pytest.raises(fl.SampleError, match="has 2 channels, which have no standard mix to channels=3"):
        Decode(channels=3)(data)


@pytest.mark.parametrize(("format", "codec"), [("wav", "pcm_s16le"), ("ogg", "libopus"), ("ipod", "aac")])
def test_surround_sound_is_mixed_to_stereo_by_speaker_in_every_channel_order(format, codec):
    tones = np.sin(2 * np.pi * np.arange(24_000)[:, None] / 48_000 * [300, 500, 700, 60, 900, 1100]) / 4
    data = by_ffmpeg(tones.astype(np.float32), 48_000, format, codec)
    stereo = Decode(channels=2)({"bytes": data, "start": 0.2, "end": 0.4})
    levels = np.abs(np.fft.rfft(stereo))[:, [60, 100, 140, 12, 180, 220]] / 4800 * 4 * (1 + 2**0.5)
    assert np.allclose(levels, [[1, 0, 0.707, 0, 0.707, 0], [0, 1, 0.707, 0, 0, 0.707]], atol=0.08)


@pytest.mark.parametrize(("stored", "rate"), [(44_100, 16_000), (48_000, 16_000), (8000, 44_100), (16_001, 16_000)])
def test_a_resampled_segment_is_that_slice_of_the_resampled_file(stored, rate):
    noise = np.random.default_rng(0).uniform(-1, 1, (3 * stored + 7, 1)).astype(np.float32)
    data = by_libsndfile(noise, stored, "WAV", "FLOAT")
    whole = Decode(rate)(data)
    assert np.array_equal(whole, soxr.resample(noise, stored, rate).T)
    for start, end in [(0, 0.5), (0.001, 0.002), (1.2345, 2.3456), (2.9, None), (2.5, 3.05)]:
        expected = whole[:, round(start * rate) : end and round(end * rate)]
        found = Decode(rate)({"bytes": data, "start": start, "end": end})
        assert found.shape == expected.shape and np.abs(found - expected).max() < 1e-5


def test_a_random_window_comes_from_the_key_and_may_lie_anywhere_in_the_segment():
    decode, value = Decode(seconds=0.5), {"bytes": WAV, "start": 1, "end": 1.5005}
    windows = [decode(value, key) for key in range(60)]
    assert {place(window) for window in windows} == set(range(RATE, RATE + 5))
    assert all(np.array_equal(window, RAMP[place(window) :][:4000].T) for window in windows)
    assert np.array_equal(pickle.loads(pickle.dumps(decode))(value, 7), windows[7])
    assert decode.random and not Decode().random and not Decode(seconds=1, crop="center").random


def test_a_centre_window_is_the_middle_and_a_short_file_ends_in_silence():
    assert np.array_equal(Decode(seconds=1, crop="center")(WAV), RAMP[RATE : 2 * RATE].T)
    assert np.array_equal(Decode(seconds=4)(WAV), np.pad(RAMP.T, ((0, 0), (0, RATE))))
    empty = by_libsndfile(RAMP[:0], RATE, "WAV")
    assert Decode(16_000)(empty).shape == (1, 0)
    assert np.array_equal(Decode(16_000, seconds=0.01)(empty), np.zeros((1, 160)))


def test_an_end_slightly_past_the_file_is_its_end():
    assert np.array_equal(Decode()({"bytes": WAV, "start": 2, "end": 3.09}), RAMP[2 * RATE :].T)


@pytest.mark.parametrize(
    ("start", "end", "problem"),
    [
        (2, 3.11, "lasts 3 s, so the segment from 2 s to 3.11 s lies past its end"),
        (3, None, "lasts 3 s, so the segment from 3 s to the end lies past its end"),
        (3.01, 3.02, "past its end"),
        (1, 1.00001, "has no sample in the segment"),
        (2, 1, "not a duration"),
    ],
)
def test_a_segment_that_is_not_in_the_file_is_named(tmp_path, start, end, problem):
    (path := tmp_path / "a.wav").write_bytes(WAV)
    with pytest.raises(fl.SampleError, match=f"a.wav .*{problem}"):
        Decode(seconds=5)({"path": path, "start": start, "end": end})


@pytest.mark.parametrize(
    "arguments", [{"rate": 0}, {"rate": 1.5}, {"channels": 0}, {"seconds": 0}, {"seconds": -1}, {"crop": "start"}]
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(fl.ConfigError, match=next(iter(arguments))):
        Decode(**arguments)


def test_windows_are_stacked_on_threads_and_are_the_same_on_any_topology():
    files = [by_libsndfile(voice(0.4, rate), rate, "FLAC") for rate in (8000, 11_025, 16_000)] * 3
    data = fl.from_sequence(files).shuffle().map(Decode(8000, channels=2, seconds=0.1))
    with fl.Loader(data, 3, workers=2) as loader:
        assert [batch.shape for batch in loader] == [(3, 2, 800)] * 3
        assert loader.report().backend == "thread"
    check(data)


def test_the_members_of_a_tar_decode(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for format in ("wav", "flac", "mp3", "ogg"):
            member = tarfile.TarInfo(f"0.{format}")
            member.size = len(data := by_libsndfile(voice(0.5, RATE), RATE, format))
            tar.addfile(member, io.BytesIO(data))
    stored = fl.read_tar(tmp_path / "a.tar")
    for format in ("wav", "flac", "mp3", "ogg"):
        decoded = next(iter(fl.Loader(stored.map(Decode(), field=format), 1, workers=0)))[format][0]
        assert np.allclose(decoded, libsndfile_reads(stored[0][format]), rtol=0, atol=1e-6)


def test_the_libraries_are_imported_at_first_use_and_a_missing_one_gets_its_install_line():
    code = (
        "import sys, feedline as fl\nfl.audio, fl.read_audio\nprint({'soundfile', 'soxr', 'av'} & set(sys.modules))\n"
        "sys.modules['soundfile'] = None\ntry: fl.audio.Decode()\nexcept fl.ConfigError as error: print(error)"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.startswith("set()\n") and 'pip install ".[audio]"' in printed


def test_a_loader_warns_of_files_that_keep_different_rates():
    files = fl.from_sequence([WAV, by_libsndfile(RAMP, 2 * RATE, "WAV")])
    with pytest.warns(UserWarning, match="give fl.audio.Decode a rate"), fl.Loader(files.map(Decode()), 2) as loader:
        list(loader)


def test_a_segment_in_other_words_is_not_taken_for_the_whole_file():
    for times in ({"offset": 1, "duration": 1}, {"offset": 1}, {"start": 1, "duration": 1}):
        with pytest.raises(fl.ConfigError, match='given by "start" and "end"'):
            Decode()({"bytes": WAV} | times)
    for times in ({"duration": 3}, {"offset": 0}, {"start": 0, "end": None, "offset": 5, "duration": 3}):
        assert np.array_equal(Decode()({"bytes": WAV} | times), RAMP.T)
