"""Folders of sound files."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from tests.audio.sounds import FORMATS
from tests.servers import serve_http
from tests.support import check

FILES = {"cat/a.WAV": "wav", "cat/b.mp3": "mp3 cbr", "dog/deep/c.wav": "flac"}


@pytest.fixture
def folder(tmp_path):
    for name, format in FILES.items():
        (path := tmp_path / "sounds" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(FORMATS[format].write())
        path.with_suffix(".txt").write_text(f"{format}\n")
    return tmp_path / "sounds"


def test_folders_are_classes_and_a_sample_names_its_file(folder):
    sounds = fl.read_audio(folder)
    assert sounds.classes == ["cat", "dog"] and len(sounds) == 3
    assert sounds[2] == {"audio": str(folder / "dog/deep/c.wav"), "label": 1, "path": "dog/deep/c.wav"}
    assert fl.read_audio(folder, class_map={"dog": 0, "cat": 5})[0]["label"] == 5
    check(sounds.repeat(2).shuffle().map(fl.audio.Decode(seconds=0.01), field="audio"))


@pytest.mark.parametrize("place", ["local", "zip", "http"])
def test_files_and_sidecars_are_read_wherever_they_lie(folder, place):
    decode = fl.audio.Decode(seconds=0.5, crop="center")
    with serve_http(folder.parent) as server:
        root = {"local": folder, "http": f"{server.url}/sounds"}.get(place) or shutil.make_archive(
            folder, "zip", folder
        )
        sounds = fl.read_audio(root, sidecars={"text": ".txt"}).map(decode, field="audio")
        with fl.Loader(sounds, 3, workers=1) as loader:
            [batch] = loader
    assert batch["text"] == list(FILES.values())
    assert np.array_equal(batch["audio"], [decode(folder / name) for name in FILES])


@pytest.mark.parametrize("field", ["audio", "label", "path"])
def test_a_sidecar_cannot_take_the_name_of_another_field(folder, field):
    with pytest.raises(fl.ConfigError, match=f"'{field}' already"):
        fl.read_audio(folder, sidecars={field: ".txt"})


def test_a_sample_that_is_mapped_whole_is_told_to_name_the_field(folder):
    with pytest.raises((fl.ConfigError, fl.SampleError), match="field="):
        fl.read_audio(folder).map(fl.audio.Decode())[0]


@pytest.mark.parametrize("options", [{}, {"raw": True}, {"stream": True}])
def test_an_audio_column_of_a_hugging_face_dataset_decodes(tmp_path, options):
    pytest.importorskip("datasets")
    data, decode = FORMATS["flac"].write(), fl.audio.Decode(8000)
    notes = json.dumps({"info": {"features": {"audio": {"_type": "Audio", "sampling_rate": 16_000}}}})
    table = pa.table({"audio": [{"bytes": data, "path": "elsewhere.flac"}] * 4}, metadata={"huggingface": notes})
    pq.write_table(table, tmp_path / "train.parquet")
    with fl.Loader(fl.read_hf(tmp_path, **options).map(decode, field="audio"), 2, workers=0) as loader:
        assert np.array_equal(next(iter(loader))["audio"], [decode(data)] * 2)


def test_a_hugging_face_audio_folder_is_labelled_by_its_folders(folder):
    pytest.importorskip("datasets")
    for text in folder.rglob("*.txt"):
        text.unlink()
    (folder / "dog/deep/c.wav").rename(folder / "dog/c.wav")
    sounds = fl.read_hf(folder)
    assert sounds.classes == ["cat", "dog"] and len(sounds) == 3
    assert sounds[2] == {"audio": {"bytes": None, "path": str(folder / "dog/c.wav")}, "label": 1}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("metadata.csv", "file_name,text\ncat/b.mp3,one\ncat/a.WAV,two\n"),
        ("metadata.jsonl", '{"file_name": "cat/b.mp3", "text": "one"}\n{"file_name": "cat/a.WAV", "text": "two"}\n'),
    ],
    ids=["csv", "jsonl"],
)
def test_a_metadata_table_describes_the_files_of_a_hugging_face_audio_folder(folder, name, table, zipped):
    pytest.importorskip("datasets")
    for text in folder.rglob("*.txt"):
        text.unlink()
    (folder / name).write_text(table)
    with pytest.warns(UserWarning, match="left out 1 of 3 sound files"):
        sounds = fl.read_hf(shutil.make_archive(folder, "zip", folder) if zipped else folder)
    decode = fl.audio.Decode(seconds=1, crop="center")
    [batch] = fl.Loader(sounds.map(decode, field="audio"), 2, workers=0)
    assert batch["text"] == ["one", "two"]
    assert np.array_equal(batch["audio"], [decode(folder / "cat/b.mp3"), decode(folder / "cat/a.WAV")])
