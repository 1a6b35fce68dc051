"""Whole files equal the reference decoder's samples, and segments equal those slices."""

import functools
import io

import numpy as np
import pytest

import feedline as fl
from tests.audio.sounds import FORMATS, by_ffmpeg, by_libsndfile, id3, libsndfile_reads, soundfile, voice
from tests.support import heavy_after

decode = fl.audio.Decode(channels=None)
RATE = 16_000


def segment_errors(value, whole, rate, *, first=0, count=8):
    """The largest difference in segments at random places, at the very start, and near the end."""
    rng, length = np.random.default_rng(0), whole.shape[1]
    starts = [first + 1, *rng.integers(first, length, count), *(length - 1 - rng.integers(rate // 2, size=2))]
    largest = 0
    for start in map(int, starts):
        stop = min(start + 1 + int(rng.integers(rate // 4)), length)
        found = decode(value | {"start": start / rate, "end": stop / rate})
        assert found.shape == whole[:, start:stop].shape
        largest = max(largest, np.abs(found - whole[:, start:stop]).max())
    return largest


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_equals_the_reference_and_a_segment_equals_its_slice(tmp_path, name, capfd):
    rate, write, reference = FORMATS[name]
    (path := tmp_path / "sound").write_bytes(data := write())
    whole, expected = decode(path), reference(data)
    # MP3 decoders round differently, and so does one decoder after a seek.
    assert whole.shape == expected.shape and np.abs(whole - expected).max() <= 1e-5 * ("mp3" in name)
    assert segment_errors({"path": path}, whole, rate, count=4) == 0
    assert segment_errors({"bytes": data}, whole, rate, count=0) == 0
    assert capfd.readouterr().err == ""


NO_NOISE = {"options": {"aac_pns": "0", "aac_coder": "fast"}}
LONG = {
    "m4a": (8000, lambda x: by_ffmpeg(x, 8000, "ipod", "aac", **NO_NOISE), 0),
    "matroska video": (11_025, lambda x: by_ffmpeg(x, 11_025, "matroska", "aac", video=True, **NO_NOISE), 0),
    "opus": (24_000, lambda x: by_ffmpeg(x, 24_000, "ogg", "libopus", options={"application": "lowdelay"}), 0),
    "vorbis": (8000, lambda x: by_libsndfile(x, 8000, "OGG"), 0),
    "adts": (8000, lambda x: by_ffmpeg(x, 8000, "adts", "aac", **NO_NOISE), 0),
    "mpeg-ts": (8000, lambda x: by_ffmpeg(x, 8000, "mpegts", "aac", video=True, **NO_NOISE), 0),
    "webm": (48_000, lambda x: by_ffmpeg(x, 48_000, "webm", "libopus", bit_rate=96_000, piped=True), 0),
    "adpcm": (8000, lambda x: by_ffmpeg(x, 8000, "wav", "adpcm_yamaha"), 0),
    "opus speech": (RATE, lambda x: by_ffmpeg(x, RATE, "ogg", "libopus", bit_rate=14_000), 0.02),
}


@pytest.mark.parametrize("name", heavy_after(2, list(LONG)))
def test_a_segment_far_into_a_file_equals_its_slice(tmp_path, name):
    rate, write, tolerance = LONG[name]
    (path := tmp_path / "sound").write_bytes(write(voice(36, rate)))
    whole = decode(path)
    assert segment_errors({"path": path}, whole, rate, first=30 * rate) <= tolerance
    assert np.array_equal(decode({"path": path, "start": 5, "end": 6}), whole[:, 5 * rate : 6 * rate])


@pytest.mark.heavy
def test_the_noise_that_aac_substitutes_is_another_draw_of_the_same_strength_far_into_a_file():
    data = by_ffmpeg(voice(36, RATE), RATE, "ipod", "aac", bit_rate=24_000)
    whole, late = decode(data), decode({"bytes": data, "start": 32, "end": 34})
    assert np.array_equal(decode({"bytes": data, "start": 20, "end": 21}), whole[:, 20 * RATE : 21 * RATE])
    expected = whole[:, 32 * RATE : 34 * RATE]
    assert late.std() == pytest.approx(expected.std(), rel=0.02) and np.corrcoef(late, expected)[0, 1] > 0.9


def test_a_wav_from_a_pipe_loads_whatever_size_its_header_has():
    data = by_libsndfile(voice(1, RATE), RATE, "WAV")
    for size in (0, 2000, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF):
        outer = min(size + 36, 0xFFFFFFFF).to_bytes(4, "little")
        piped = b"RIFF" + outer + data[8:40] + size.to_bytes(4, "little") + data[44:]
        assert np.array_equal(decode(piped), libsndfile_reads(data))
        assert np.array_equal(decode({"bytes": piped, "start": 0.5}), libsndfile_reads(data)[:, RATE // 2 :])


@pytest.mark.parametrize("format", ["WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST"])
def test_a_recording_whose_header_was_never_completed_keeps_all_its_sound(format):
    samples = voice(1, RATE)
    with soundfile.SoundFile(file := io.BytesIO(), "w", RATE, 1, format=format) as recorder:
        recorder.write(samples)
        unclosed = file.getvalue()
    whole = libsndfile_reads(closed := file.getvalue())
    # A recorder may also have brought its header up to date at some earlier time.
    earlier = by_libsndfile(samples[:1000], RATE, format)[:-2000]
    for data in (unclosed, earlier + closed[len(earlier) :]):
        assert np.array_equal(decode(data), whole)
        assert np.array_equal(decode({"bytes": data, "start": 0.5}), whole[:, RATE // 2 :])


def test_an_rf64_file_from_a_pipe_keeps_its_sound():
    write = functools.partial(by_ffmpeg, voice(1, RATE), RATE, "wav", "pcm_s16le", muxer={"rf64": "always"})
    assert np.array_equal(decode(write(piped=True)), libsndfile_reads(write()))


@pytest.mark.parametrize(("format", "outer"), [("WAV", "little"), ("AIFF", "big"), ("CAF", None)])
def test_a_large_chunk_after_the_samples_is_not_sound(format, outer):
    data = by_libsndfile(voice(1, RATE), RATE, format)
    longer = data + b"uuid" + (9000).to_bytes(4 if outer else 8, outer or "big") + b"x" * 9000
    longer = longer[:4] + (len(longer) - 8).to_bytes(4, outer) + longer[8:] if outer else longer
    assert np.array_equal(decode(longer), libsndfile_reads(data))


def test_tags_and_cover_art_are_not_sound():
    art = id3(np.random.default_rng(0).bytes(300_000))
    for name in ("wav", "flac", "flac of unknown length", "mp3 vbr", "mp3 vbr without a header", "adts"):
        data = FORMATS[name].write()
        assert np.array_equal(decode(art + data + b"TAG" + bytes(125)), decode(data)), name
    assert np.array_equal(decode((data := FORMATS["mp2"].write()) + bytes(300)), decode(data))
    for name in ("wav", "mp3 vbr", "rf64", "aiff", "au", "caf"):
        data = FORMATS[name].write()
        assert np.array_equal(decode(data + art), decode(data)), name


def test_an_mp3_is_found_behind_padding_or_part_of_a_frame():
    data = FORMATS["mp3 vbr without a header"].write()
    whole = decode(data)
    assert np.array_equal(decode(id3(bytes(20)) + bytes(700) + data), whole)
    rest = decode(data[len(data) // 3 :])
    assert np.allclose(rest[:, -RATE:], whole[:, -RATE:], rtol=0, atol=1e-6) and np.abs(rest).max() < 1


@pytest.mark.parametrize("name", ["mp3 vbr", "vorbis", "opus"])
def test_files_that_were_joined_end_to_end_keep_all_their_sound(name):
    rate, write, _ = FORMATS[name]
    once = id3(bytes(100)) + write() if "mp3" in name else write()
    twice = fl.audio.Decode(rate, channels=None)(once + once)
    assert twice.shape[1] / decode(once).shape[1] == pytest.approx(2, abs=0.05)
    if "mp3" in name:
        assert segment_errors({"bytes": once + once}, twice, rate, count=30) == 0
