import os

import pytest

import feedline as fl
from feedline.storage._media import Media, contents_of


@pytest.mark.parametrize(("kind", "words"), [("video", "a video"), ("audio", "audio")])
def test_errors_speak_of_the_kind_that_was_asked_for(tmp_path, kind, words):
    with pytest.raises(TypeError, match=f"^{words} is a path, a URL or bytes, not int"):
        contents_of(3, kind)
    with pytest.raises(fl.SampleError, match=f"names a folder; give an? {kind} file"):
        contents_of({"path": tmp_path}, kind)


def test_a_path_names_the_file_that_is_there_now(tmp_path, monkeypatch):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        for data in (folder.encode(), b"other" + folder.encode()):
            (tmp_path / folder / "x").write_bytes(data)
            file = contents_of("x", "audio")
            assert Media(file).read(0, 9) == data
    os.remove("x")
    for attempt in (lambda: contents_of("x", "audio"), lambda: Media(file).read(0, 1)):
        with pytest.raises(fl.SampleError, match="x does not exist"):
            attempt()
