"""`check` and `inspect` call no sound file bad, and say what they did not look at."""

import io
import os
import re
import shutil
import sys
import wave

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.audio.sounds import FORMATS
from tests.cli.test_dataset_commands import feedline, jpeg, write, write_tar  # noqa: F401
from tests.sources.test_table_logs import overwritten
from tests.video.clips import av, write_video

# ruff: noqa: F811

HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"
NOISE = np.random.default_rng(0).integers(-9000, 9000, (1, 24_000), dtype=np.int16)
SOUNDS = {"flac": "flac", "mp3": "libmp3lame", "m4a": "aac", "opus": "libopus", "webm": "libopus", "aiff": "pcm_s16be"}


def wav():
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(NOISE.tobytes())
    return data.getvalue()


def sound(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(SOUNDS[path.suffix[1:]], 48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(NOISE, format="s16", layout="mono")
        frame.sample_rate = 48_000
        container.mux([*stream.encode(frame), *stream.encode()])
    return path.read_bytes()


@pytest.fixture
def check(feedline, tmp_path):
    def run(name, *options, status=0):
        return feedline("check", tmp_path / name, "--workers=0", *options, status=status).splitlines()

    return run


@pytest.fixture
def check_listed(check, tmp_path):
    def run(names, field="file", status=0):
        write(tmp_path / "list.csv", f"{field},label\n".encode() + "".join(f"{name},0\n" for name in names).encode())
        return check("list.csv", f"--path-field={field}", f"--root={tmp_path}", status=status)

    return run


@pytest.mark.parametrize("suffix", SOUNDS)
def test_sound_audio_is_checked_as_audio(check_listed, tmp_path, suffix):
    write(tmp_path / "a.wav", wav())
    sound(tmp_path / f"b.{suffix}")
    assert check_listed(["a.wav", f"b.{suffix}"]) == ["checked 2 samples: none unreadable"]


def test_bad_audio_is_listed(check, tmp_path):
    flac = sound(tmp_path / "a.flac")
    files = [flac, b"junk" * 100, flac[:-5000], flac[:20_000] + b"\x55" + flac[20_001:], b"", wav()[:-1000], wav()]
    write_tar(tmp_path / "a.tar", {f"{number}.flac": data for number, data in enumerate(files)})
    *lines, summary = check("a.tar", status=1)
    assert [line.split()[1] for line in lines] == ["1", "2", "3", "4", "5"]
    assert summary == "checked 7 samples: 5 unreadable"


def test_an_audio_folder_is_inspected_and_checked(check, feedline, tmp_path):
    write(tmp_path / "sounds/cat/a.WAV", wav())
    write(tmp_path / "sounds/dog/b.wav", wav()[:-1000])
    shown = feedline("inspect", tmp_path / "sounds")
    assert re.search(r"format +audio\n.*classes +2: cat, dog\n.*audio +str \(audio\)", shown, re.S)
    assert re.search(r"audio +pcm_16, 16,000 Hz, 1 channel, 1.50 s\n.*audio +unreadable: .*b.wav is trunc", shown, re.S)
    for name in ("sounds", "sounds/*/*"):
        problem, summary = check(name, status=1)
        assert "b.wav is truncated" in problem and summary == "checked 2 samples: 1 unreadable"


def test_a_long_recording_is_checked_piece_by_piece(check, tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.cli._audio._PIECE", 5000)
    flac = sound(tmp_path / "a.flac")
    write_tar(tmp_path / "a.tar", {"0.flac": flac, "1.flac": flac[:30_000] + bytes(9) + flac[30_009:]})
    problem, summary = check("a.tar", status=1)
    assert problem.startswith("sample 1 ") and summary == "checked 2 samples: 1 unreadable"


def test_a_wav_that_was_written_to_a_pipe_is_sound(check, tmp_path):
    data = wav()
    write_tar(tmp_path / "a.tar", {"a.wav": data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:]})
    assert check("a.tar") == ["checked 1 sample: none unreadable"]


def test_without_its_library_audio_is_not_checked(check, tmp_path, monkeypatch):
    write_tar(tmp_path / "a.tar", {"a.flac": wav()})
    monkeypatch.setitem(sys.modules, "soundfile", None)
    monkeypatch.setitem(sys.modules, "av", None)
    assert re.match(r"not checked: audio in the field flac.*pip install soundfile", check("a.tar")[0])


def test_pyav_alone_is_enough_to_check_audio(check, tmp_path, monkeypatch):
    sounds = [FORMATS[name].write() for name in ("wav", "aiff", "flac", "mp3 at 8 kHz", "vorbis", "m4a")]
    good = [*sounds, sounds[3] + bytes(300), sounds[0][:4] + b"\x24\0\0\0" + sounds[0][8:40] + bytes(4)]
    files = [data[:-1001] for data in sounds] + good
    write_tar(tmp_path / "a.tar", {f"{number:02}.flac": data for number, data in enumerate(files)})
    monkeypatch.setitem(sys.modules, "soundfile", None)
    *lines, summary = check("a.tar", status=1)
    assert [line.split()[1] for line in lines] == list("012345") and summary == "checked 14 samples: 6 unreadable"


def test_a_manifest_is_the_dataset_though_its_sound_files_are_larger(check, tmp_path):
    write(tmp_path / "speech/a.wav", wav())
    write(tmp_path / "speech/list.csv", b"file\na.wav\na.wav\n")
    lines = check("speech", "--path-field=file", f"--root={tmp_path / 'speech'}")
    assert lines[-1] == "checked 2 samples: none unreadable"


@pytest.mark.parametrize("field", ["file", "image"])
def test_files_of_other_kinds_are_read_but_not_judged(check_listed, tmp_path, field):
    np.save(tmp_path / "a.npy", NOISE)
    write(tmp_path / "b.txt", b"words")
    note, summary = check_listed(["a.npy", "b.txt", "b.txt"], field)
    assert note.startswith(f"not checked: the contents of files in the field {field},")
    assert summary == "checked 3 samples: none unreadable"
    assert "absent.txt" in check_listed(["b.txt", "absent.txt"], field, status=1)[0]


def test_a_manifest_may_mix_kinds(check_listed, tmp_path):
    write_video(tmp_path / "a.mp4", 3)
    write(tmp_path / "b.jpg", jpeg())
    write(tmp_path / "c.wav", wav())
    assert check_listed(["a.mp4", "b.jpg", "c.wav"]) == ["checked 3 samples: none unreadable"]
    assert check_listed(["b.jpg"] * 16 + ["a.mp4", "c.wav"]) == ["checked 18 samples: none unreadable"]


def test_unknown_members_and_heic_are_not_checked(check, tmp_path):
    write_tar(tmp_path / "a.tar", {"a.jpg": HEIC, "a.pth": b"anything", "a.txt": b"words"})
    heic, unknown, summary = check("a.tar")
    assert heic.startswith("not checked: HEIC images in the field jpg")
    assert unknown.startswith("not checked: the contents of files in the field pth")
    assert summary == "checked 1 sample: none unreadable"


def test_nested_cells_are_checked(check, feedline, tmp_path):
    def row(image, audio):
        parts = [{"text": "look", "image": None}, {"text": None, "image": {"bytes": image, "path": None}}]
        return {"turns": [{"parts": parts}], "audio": {"bytes": audio, "path": "a.wav"}, "files": {"mask": "m/a.png"}}

    rows = [row(jpeg(), wav()), row(b"junk", wav()), row(jpeg(), b"junk"), row(jpeg(), wav())]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    image, audio, note, summary = check("a.parquet", status=1)
    assert re.match(r"sample 1 .*not an image", image)
    assert re.match(r"sample 2 .*not audio", audio)
    assert note == "not checked: the files in the field files.mask"
    assert summary == "checked 4 samples: 2 unreadable"
    assert re.search(
        r"(?s)audio +dict \(audio\).*audio +pcm_16, 16,000 Hz", feedline("inspect", tmp_path / "a.parquet")
    )


def test_a_column_of_all_sorts_of_files_is_judged_file_by_file(check, tmp_path):
    files = [jpeg(), b"words", b"%PDF-1.4", b"more words", b"\1\2", wav(), *[b""] * 16, jpeg()[:9000]]
    pq.write_table(pa.table({"blob": files}), tmp_path / "a.parquet")
    line, note, _ = check("a.parquet", status=1)
    assert re.match(r"sample 22 .*truncated", line)
    assert note.startswith("not checked: the contents of files in the field blob")


def test_every_field_of_paths_that_was_not_followed_is_named(check, tmp_path):
    write(tmp_path / "a.jpg", jpeg())
    write(tmp_path / "a.csv", b"photo,speech,depth,title\na.jpg,a.wav,maps/a.exr,A title.\n")
    *notes, _ = check("a.csv", "--path-field=photo", f"--root={tmp_path}")
    assert [re.findall(r"^not checked: .* give --path-field (\w+)", note) for note in notes] == [["speech"], ["depth"]]


def test_later_pages_are_not_checked(check, tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / "a.tif", save_all=True, append_images=[Image.new("L", (8, 8))])
    assert check("a.tif")[0].startswith("not checked: the later frames or pages")


def test_a_cut_video_is_bad_and_an_hdr_one_is_only_warned_of(check, tmp_path):
    (tmp_path / "videos").mkdir()
    os.truncate(write_video(tmp_path / "videos" / "a.y4m", 4, codec="rawvideo"), 12_000)
    write_video(tmp_path / "videos" / "b.mp4", 4, color_trc=18)
    line, summary, warning = check("videos", status=1)
    assert "a.y4m is truncated" in line
    assert summary == "checked 2 samples: 1 unreadable"
    assert re.match(r"feedline: warning: .*b\.mp4 .*HLG", warning)


def test_tar_samples_that_lack_a_field_are_listed(check, tmp_path):
    members = {f"{number}.{field}": b"1" for number in range(8) for field in ("cls", "txt")}
    del members["0.txt"], members["5.cls"]
    write_tar(tmp_path / "a.tar", members | {"7.json": b"1"})
    first, second, other, summary = check("a.tar", status=1)
    assert re.match(r"sample 0 .*a\.tar.* lacks txt", first)
    assert re.match(r"sample 5 .* lacks cls", second)
    assert other.startswith("other fields: 1 sample with json")
    assert summary == "checked 8 samples: 2 unreadable"


def test_inspect_calls_no_image_unreadable_that_decode_reads(feedline, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert "JPEG 320x240" in feedline("inspect", write(tmp_path / "a.jpg", jpeg()))


def test_an_image_past_the_default_limit_is_not_checked(check, tmp_path):
    write(tmp_path / "a.pgm", b"P5 20000 20000 255 ")
    assert check("a.pgm")[0].startswith("not checked: images with more pixels")


def test_inspect_counts_only_the_live_files_of_a_delta_table(feedline, tmp_path):
    overwritten(tmp_path)
    assert re.search(r"^files +1$", feedline("inspect", tmp_path), re.M)


def test_a_zipped_save_to_disk_folder_is_recognised(feedline, tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"a": [1, 2]}).save_to_disk(tmp_path / "saved")
    archive = shutil.make_archive(tmp_path / "saved", "zip", tmp_path, "saved")
    assert re.match(r"format +hf\nsamples +2\n", feedline("inspect", archive))
