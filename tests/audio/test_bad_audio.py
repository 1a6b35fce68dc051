"""A file that is not whole gets an error that names it, and never fewer or shifted samples."""

import os

import numpy as np
import pytest

import feedline as fl
from tests.audio.sounds import FORMATS, by_libsndfile, voice
from tests.video.clips import write_video

decode = fl.audio.Decode()


@pytest.mark.parametrize("name", FORMATS)
def test_a_truncated_file_is_named_even_where_the_window_is_whole(tmp_path, name):
    data = FORMATS[name].write()
    for size in (3, 30, len(data) // 2 + 1, len(data) * 9 // 10 + 1):
        (path := tmp_path / f"cut-{size}").write_bytes(data[:size])
        for value in (path, {"path": path, "end": 0.1}):
            with pytest.raises(fl.SampleError, match=f"cut-{size} is (truncated|damaged)"):
                decode(value)


@pytest.mark.parametrize(("name", "mark"), [("vorbis", b"OggS"), ("opus", b"OggS"), ("mp3 cbr", b"\xff\xf3\x88")])
def test_a_file_cut_between_two_pages_or_frames_is_truncated(name, mark):
    data = FORMATS[name].write()
    with pytest.raises(fl.SampleError, match="is truncated"):
        decode(data[: data.rindex(mark)])


@pytest.mark.parametrize("name", ["flac", "vorbis", "opus", "mp3 cbr", "mp3 vbr without a header", "m4a"])
def test_a_hole_in_the_middle_is_damage(name):
    data = bytearray(FORMATS[name].write())
    data[len(data) // 2 : len(data) // 2 + 1000] = bytes(1000)
    for value in (data, {"bytes": data, "start": 0.1}):
        with pytest.raises(fl.SampleError, match="damaged"):
            decode(value)


def test_a_lost_ogg_page_does_not_shift_a_segment():
    data = by_libsndfile(voice(20, 8000), 8000, "OGG")
    whole, pages = decode(data), data.split(b"OggS")
    gapped = b"OggS".join(pages[: len(pages) // 2] + pages[len(pages) // 2 + 1 :])
    refused = 0
    for start in range(19):
        try:
            found = decode({"bytes": gapped, "start": start, "end": start + 1})
        except fl.SampleError:
            refused += 1
        else:
            assert np.array_equal(found, whole[:, start * 8000 :][:, :8000])
    assert refused


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>" * 20, "is not audio"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.wav\n", "is not audio"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
    ],
)
def test_what_is_not_audio_is_named(tmp_path, data, problem):
    (tmp_path / "a.wav").write_bytes(data)
    with pytest.raises(fl.SampleError, match=f"a.wav .*{problem}"):
        decode(tmp_path / "a.wav")


def test_a_silent_film_is_named(tmp_path):
    write_video(tmp_path / "a.mp4", 2)
    with pytest.raises(fl.SampleError, match=r"a\.mp4 has no audio stream"):
        decode(tmp_path / "a.mp4")


def test_a_header_that_promises_too_much_takes_no_memory():
    flac, wav = FORMATS["flac"].write(), FORMATS["wav"].write()
    with pytest.raises(fl.SampleError, match="samples is missing"):
        decode(flac[:21] + bytes([flac[21] | 15]) + flac[22:])
    with pytest.raises(fl.SampleError, match="sample rate of 1 Hz"):
        fl.audio.Decode(48_000)(wav[:24] + (1).to_bytes(4, "little") + wav[28:])


@pytest.mark.parametrize("name", ["wav", "wav IMA_ADPCM", "aiff", "caf", "flac", "mp3 vbr", "opus", "m4a", "adts"])
def test_flipped_bytes_give_samples_or_a_sample_error_and_leak_no_descriptor(name):
    data, rng, before = FORMATS[name].write(), np.random.default_rng(0), len(os.listdir("/dev/fd"))
    window = fl.audio.Decode(8000, seconds=0.2)
    for key in range(12):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(100 if key % 2 else len(data), size=3)] = rng.integers(256, size=3)
        try:
            assert window(damaged, key).shape == (1, 1600)
        except fl.SampleError as error:
            assert str(error).startswith("the audio of")
    assert len(os.listdir("/dev/fd")) <= before


def test_bad_samples_are_named_and_replaced_without_a_change_of_shape(tmp_path):
    data = FORMATS["flac"].write()
    (good := tmp_path / "good.flac").write_bytes(data)
    (cut := tmp_path / "cut.flac").write_bytes(data[:-500])
    values = [{"path": str(good), "start": 1, "end": 2}] * 12
    values[2], values[5] = {"path": str(cut)}, {"path": str(good), "start": 9}
    values[9], values[10] = {"path": str(tmp_path / "gone.flac")}, {"bytes": b"text"}
    windows = fl.from_sequence(values).map(fl.audio.Decode(8000, seconds=0.5))
    with pytest.raises(fl.SampleError, match=r"(?s)sample 2 .*cut\.flac is truncated"):
        list(fl.Loader(windows, 4, workers=0))
    with fl.Loader(windows, 4, workers=2, on_error="replace") as loader:
        assert [batch.shape for batch in loader] == [(4, 1, 4000)] * 3
