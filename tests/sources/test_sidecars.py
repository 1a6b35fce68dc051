import io
import os
import pickle
import shutil
import unicodedata

import numpy as np
import pytest

import feedline as fl
from tests.servers import serve_http
from tests.support import check
from tests.tars import rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CAPTION = {"caption": ".txt"}


def folder(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def captioned(root, count=6):
    stems = [f"{'ab'[number % 2]}/{number}" for number in range(count)]
    return folder(root, {stem + suffix: (stem + suffix).encode() for stem in stems for suffix in (".jpg", ".txt")})


def npy(array):
    np.save(data := io.BytesIO(), array)
    return data.getvalue()


def test_the_suffix_gives_the_type(tmp_path):
    files = {"a.jpg": b"image", "a.caption": b"cat", "a.json": b'{"n": [1]}', "a.cls": b"3\n", "a.pkl": b"\x80\x04N."}
    folder(tmp_path, files | {"a_depth.npy": npy(np.arange(3))})
    fields = {"text": ".caption", "meta": ".json", "label": ".cls", "raw": ".pkl", "depth": "_depth.npy"}
    [sample] = fl.read_images(tmp_path, sidecars=fields)
    assert sample.pop("depth").tolist() == [0, 1, 2]
    decoded = {"text": "cat", "meta": {"n": [1]}, "label": 3, "raw": files["a.pkl"]}
    assert sample == {"image": b"image", "path": "a.jpg", **decoded}


def test_captions_read_alike_however_they_were_saved(tmp_path):
    text = "un café\nà Paris"
    saved = {
        "bom.txt": text.encode("utf-8-sig"),
        "crlf.txt": f"{text}\n".replace("\n", "\r\n").encode(),
        "newline.txt": f"{text}\n\n".encode(),
        "spaces.txt": f" {text}\n".replace("\n", " \n").encode(),
        "upper.TXT": text.encode(),
        "v1.2.final.txt": text.encode(),
        unicodedata.normalize("NFD", "été.txt"): text.encode(),
    }
    images = {unicodedata.normalize("NFC", name[:-4]) + ".JPG": b"" for name in saved}
    folder(tmp_path, saved | images | {"v1.txt": b"another", "README.txt": b"no caption"})
    assert fl.read_images(tmp_path, sidecars=CAPTION).column("caption") == [text] * len(saved)


@pytest.mark.parametrize(("image", "suffix"), [(".jpg", ".png"), (".png", "_mask.png"), (".jpg", ".exr")])
def test_a_mask_is_neither_a_sample_nor_left_out(tmp_path, image, suffix):
    folder(tmp_path, {f"a/{n}{end}": f"{n}{end}".encode() for n in (1, 10, 2) for end in (image, suffix)})
    data = fl.read_images(tmp_path, sidecars={"mask": suffix})
    assert data.column("path") == [f"a/{n}{image}" for n in (1, 10, 2)]
    assert data.column("mask") == [f"{n}{suffix}".encode() for n in (1, 10, 2)]


def test_an_image_that_is_taken_for_a_sidecar_of_nothing_is_reported(tmp_path):
    with pytest.raises(fl.SourceError, match=r"holds no images.*'b\.png', end like a sidecar"):
        fl.read_images(folder(tmp_path, {"b.png": b""}), sidecars={"mask": ".png"})
    with pytest.warns(UserWarning, match=r"1 of its image files, such as 'b\.png'"):
        assert len(fl.read_images(folder(tmp_path, {"a.jpg": b"", "a.png": b""}), sidecars={"mask": ".png"})) == 1


def test_images_outside_the_class_folders_do_not_shift_the_captions(tmp_path):
    folder(captioned(tmp_path), {"cover.jpg": b"", "cover.txt": b"cover"})
    with pytest.warns(UserWarning, match="no class folder"):
        data = fl.read_images(tmp_path, sidecars=CAPTION)
    assert data.column("caption") == [path.replace(".jpg", ".txt") for path in data.column("path")]


def test_a_missing_sidecar_is_one_bad_sample(tmp_path):
    (captioned(tmp_path) / "a/2.txt").unlink()
    with pytest.warns(UserWarning, match=r"1 of 6 images lack their sidecar, as 'a/2\.jpg' lacks 'a/2\.txt'"):
        data = fl.read_images(tmp_path, sidecars=CAPTION)
    with pytest.raises(fl.SampleError, match=r"a/2\.jpg has no sidecar a/2\.txt; add that file"):
        data[1]
    assert len(data.column("image")) == 6
    with fl.Loader(data, 6, workers=0, on_error="replace") as loader:
        [batch] = loader
        assert [error.id for error in loader.errors] == [1]
    assert batch["caption"] == [path.replace(".jpg", ".txt") for path in batch["path"]]
    assert "a/2.jpg" not in batch["path"]


@pytest.mark.parametrize(
    ("suffix", "data", "words"),
    [
        (".txt", "café".encode("cp1252"), "save it as UTF-8"),
        (".json", b'{"a": ', "Expecting value"),
        (".npy", npy(np.array([{}])), "allow_pickle"),
    ],
)
def test_a_sidecar_that_cannot_be_decoded_is_named(tmp_path, suffix, data, words):
    folder(tmp_path, {"a.jpg": b"", f"a{suffix}": data})
    with pytest.raises(fl.SampleError, match=rf"a\.jpg.*sidecar .*a\{suffix} cannot be decoded.*{words}"):
        fl.read_images(tmp_path, sidecars={"extra": suffix})[0]


def test_zips_and_urls_give_the_same_samples_and_only_wanted_files_are_fetched(tmp_path):
    root = captioned(tmp_path / "photos")
    shutil.make_archive(root, "zip", tmp_path, "photos")
    expected = rows(fl.read_images(root, sidecars=CAPTION))
    assert expected[3] == {"image": b"b/1.jpg", "label": 1, "path": "b/1.jpg", "caption": "b/1.txt"}
    with serve_http(tmp_path) as server:
        remote = fl.read_images(f"{server.url}/photos", sidecars=CAPTION)
        (root / "a/0.jpg").rename(tmp_path / "away")
        assert remote.column("caption") == [row["caption"] for row in expected]
        (tmp_path / "away").rename(root / "a/0.jpg")
        for place in (f"{root}.zip", f"{server.url}/photos", f"{server.url}/photos.zip"):
            with fl.Loader(fl.read_images(place, sidecars=CAPTION), 6, workers=1, collate=list) as loader:
                assert list(loader) == [expected]


def test_an_edited_caption_renews_a_cached_filter_and_still_fits_a_state(tmp_path):
    def kept():
        data = fl.read_images(tmp_path, sidecars=CAPTION)
        return len(data.filter(lambda row: row["caption"].endswith("txt"), cache_key="kept", backend="thread"))

    with fl.Loader(fl.read_images(captioned(tmp_path)).shuffle(), 2, workers=0) as loader:
        next(batches := iter(loader))
        state, following = loader.state_dict(), next(batches)["path"]
    assert kept() == 6
    (tmp_path / "a/0.txt").write_bytes(b"a/0.TXT")
    os.utime(tmp_path / "a/0.txt", (1, 1))
    assert kept() == 5
    (tmp_path / "a/2.txt").write_bytes(b"a longer caption")
    with fl.Loader(fl.read_images(tmp_path, sidecars=CAPTION).shuffle(), 2, workers=0) as loader:
        loader.load_state_dict(state)
        assert next(iter(loader))["path"] == following


def test_a_process_with_another_cache_finds_the_same_sidecars(tmp_path, monkeypatch):
    data = fl.read_images(captioned(tmp_path / "photos"), sidecars=CAPTION)
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "other"))
    assert rows(pickle.loads(pickle.dumps(data))) == rows(data)


def test_sidecars_keep_the_guarantees(tmp_path):
    check(fl.read_images(captioned(tmp_path, 12), sidecars=CAPTION).shuffle())


@pytest.mark.parametrize(
    ("sidecars", "words"),
    [
        (".txt", "a suffix for each new field"),
        ({"caption": "txt"}, "with its dot"),
        ({"caption": "*.txt"}, "follows an image's stem"),
        ({"mask": "../masks/.png"}, "fl.zip"),
        ({"path": ".txt"}, "another name"),
        ({"label": ".txt"}, "class folders give"),
    ],
)
def test_bad_sidecars_are_refused(tmp_path, sidecars, words):
    with pytest.raises(fl.ConfigError, match=words):
        fl.read_images(captioned(tmp_path), sidecars=sidecars)
