import os
import pickle
import shutil
import unicodedata

import pytest

import feedline as fl
from tests.servers import serve_http
from tests.tars import rows

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n"


def tree(root, *names):
    """Each file holds its own name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(name))
    return root


def test_folders_are_classes_in_sorted_order(tmp_path):
    names = ["a/10.jpg", "a/2.png", "a/deep/1.jpg", "a-b/1.webp", "b/1.jpeg"]
    data = fl.read_images(tree(tmp_path, *reversed(names)))
    assert data.classes == ["a", "a-b", "b"]
    labels = [0, 0, 0, 1, 2]
    assert rows(data) == [{"image": n.encode(), "label": y, "path": n} for n, y in zip(names, labels, strict=True)]


def test_a_flat_folder_has_no_labels(tmp_path):
    data = fl.read_images(tree(tmp_path, "b.jpg", "a.jpg", "notes/readme.txt"))
    assert data.classes is None
    assert rows(data) == [{"image": b"a.jpg", "path": "a.jpg"}, {"image": b"b.jpg", "path": "b.jpg"}]


def test_junk_is_no_sample_or_class_and_odd_names_load(tmp_path):
    good = ["café/A.JPG", "café/a b [1] #2 %20?.jpg", "café/été.jpg"]
    junk = [".DS_Store", "café/Thumbs.db", "café/._a.jpg", ".ipynb_checkpoints/a.jpg", "café/.ipynb_checkpoints/a.jpg"]
    tree(tmp_path, *good, *junk, "__MACOSX/café/a.jpg", "café/@eaDir/a.jpg", "labels.csv")
    os.mkfifo(tmp_path / "café" / "pipe.jpg")
    with serve_http(tmp_path) as server:
        for root in (tmp_path, f"{tmp_path}/", tmp_path.as_uri()):
            data = fl.read_images(root)
            assert data.classes == ["café"]
            assert rows(data) == [{"image": name.encode(), "label": 0, "path": name} for name in good]
        (tmp_path / "café" / "pipe.jpg").unlink()
        assert rows(fl.read_images(server.url)) == rows(data)


def test_a_name_that_is_not_utf8_loads(tmp_path):
    name = os.fsdecode(b"caf\xe9.jpg")
    try:
        tree(tmp_path, name)
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    assert fl.read_images(tmp_path)[0] == {"image": b"caf\xe9.jpg", "path": name}


def test_links_are_followed_but_not_in_circles(tmp_path):
    tree(tmp_path, "root/a/1.jpg", "elsewhere/2.jpg")
    (tmp_path / "root/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "root/a/up").symlink_to(tmp_path / "root")
    assert list(fl.read_images(tmp_path / "root").column("path")) == ["a/1.jpg", "b/2.jpg"]


@pytest.mark.parametrize(
    ("names", "root", "message"),
    [
        ([], "absent", "absent.* does not exist"),
        (["a/notes.txt"], "", "holds no images"),
        (["a.jpg"], "a.jpg", "is a file"),
        (["a/1.jpg", "stray.jpg"], "", "1 images outside its class folders"),
    ],
)
def test_a_folder_that_cannot_be_a_dataset_is_named(tmp_path, names, root, message):
    with pytest.raises(fl.SourceError, match=message):
        fl.read_images(tree(tmp_path, *names) / root)


def test_an_empty_class_folder_and_a_stray_image_are_left_out_with_warnings(tmp_path):
    tree(tmp_path, "a/1.jpg", "c/1.jpg", "cover.jpg")
    (tmp_path / "b").mkdir()
    with pytest.warns(UserWarning, match="'b'.*class_map"), pytest.warns(UserWarning, match="left out 'cover.jpg'"):
        data = fl.read_images(tmp_path)
    assert rows(data) == [{"image": n.encode(), "label": y, "path": n} for y, n in enumerate(["a/1.jpg", "c/1.jpg"])]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_class_map_is_a_dict_or_a_text_file(tmp_path, encoding):
    root = tree(tmp_path / "root", "ant/1.jpg", unicodedata.normalize("NFD", "émeu/1.jpg"))
    (tmp_path / "classes.txt").write_bytes("émeu\r\nbee \r\n\r\nant".encode(encoding))
    for class_map in (tmp_path / "classes.txt", {"ant": 2, "bee": 1, "émeu": 0}):
        data = fl.read_images(root, class_map=class_map)
        assert (data.classes, list(data.column("label"))) == (["émeu", "bee", "ant"], [2, 0])


@pytest.mark.parametrize(
    ("class_map", "message"),
    [({"a": 0}, "lacks the folders 'b'"), ({"a": 0, "b": -1}, "'b': -1"), ({0: "a"}, "0: 'a'"), (["a"], "not list")],
)
def test_a_wrong_class_map_is_refused(tmp_path, class_map, message):
    with pytest.raises(fl.ConfigError, match=message):
        fl.read_images(tree(tmp_path, "a/1.jpg", "b/1.jpg"), class_map=class_map)


def test_a_lost_file_is_one_bad_sample_and_a_mended_one_is_read_as_it_is_now(tmp_path):
    data = fl.read_images(tree(tmp_path, *(f"{i}.jpg" for i in range(8))))
    (tmp_path / "1.jpg").unlink()
    (tmp_path / "2.jpg").write_bytes(b"longer than it was")
    (tmp_path / "3.jpg").write_bytes(LFS_POINTER)
    with pytest.raises(fl.SampleError, match=r"1\.jpg"):
        list(fl.Loader(data, 8, workers=0))
    with pytest.raises(fl.SampleError, match=r"3\.jpg is a Git LFS pointer"):
        data[3]
    batch, info = next(iter(fl.Loader(data, 8, workers=0, on_error="replace", with_info=True)))
    assert info.valid.tolist() == [i not in (1, 3) for i in range(8)]
    assert batch["image"][2] == b"longer than it was"


def test_a_state_fits_a_copy_of_the_folder_but_not_other_files(tmp_path):
    root = tree(tmp_path / "here", "a/1.jpg", "a/2.jpg", "b/1.jpg")
    state = fl.Loader(fl.read_images(root), 1).state_dict()
    copy = shutil.copytree(root, tmp_path / "there", copy_function=shutil.copyfile)
    fl.Loader(fl.read_images(copy), 1).load_state_dict(state)
    (copy / "a/2.jpg").rename(copy / "a/3.jpg")
    with pytest.raises(fl.StateError):
        fl.Loader(fl.read_images(copy), 1).load_state_dict(state)


def test_a_pickle_is_small_and_works_on_a_machine_with_another_cache(tmp_path, monkeypatch):
    root = tree(tmp_path / "root", *(f"a/{i:04}.jpg" for i in range(1000)))
    pickled = pickle.dumps(fl.read_images(root))
    assert len(pickled) < 3000
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "second"))
    assert pickle.loads(pickled)[999]["image"] == b"a/0999.jpg"
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "third"))
    tree(root, "a/0000a.jpg")
    with pytest.raises(fl.SourceError, match="have changed"):
        pickle.loads(pickled)[999]


def test_image_folders_and_manifests_keep_the_guarantees(tmp_path):
    names = [f"{i % 3}/{i}.jpg" for i in range(13)]
    manifest = fl.from_sequence([{"file": name} for name in names])
    for data in (fl.read_images(tree(tmp_path, *names)), manifest.map(fl.ReadFile(tmp_path), field="file", out="data")):
        fl.testing.check_loader(lambda data=data, **options: fl.Loader(data.shuffle(), global_batch_size=6, **options))


def test_read_file_takes_relative_and_absolute_paths_and_urls_in_one_batch(tmp_path):
    tree(tmp_path, "a b.bin", "c.bin")
    with serve_http(tmp_path) as server:
        paths = ["./a b.bin", tmp_path / "c.bin", f"{server.url}/a%20b.bin", (tmp_path / "c.bin").as_uri()]
        for root in (tmp_path, server.url):
            data = fl.from_sequence(paths).map(fl.ReadFile(root))
            assert next(iter(fl.Loader(data, 4, workers=0))) == [b"a b.bin", b"c.bin"] * 2


def test_read_file_sends_a_roots_credentials_to_that_server_only(tmp_path):
    tree(tmp_path, "a.bin")
    with serve_http(tmp_path, authorization="key") as home, serve_http(tmp_path, authorization="key") as other:
        read = fl.ReadFile(home.url, storage_options={"headers": {"Authorization": "key"}})
        data = fl.from_sequence(["a.bin", f"{other.url}/a.bin"]).map(read)
        assert data[0] == b"a.bin"
        with pytest.raises(fl.SourceError, match="refused"):
            data[1]


def test_read_file_names_what_it_cannot_read(tmp_path):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(3 << 30)
    with serve_http(tmp_path) as server:
        cases = {
            "absent": "No such file.*absent",
            "folder": "directory.*folder",
            "pipe": "Not a regular file",
            "huge": "limit of 2 GiB",
            f"{server.url}/absent": "absent does not exist",
            None: "takes a path or URL",
        }
        for path, message in cases.items():
            with pytest.raises(fl.SampleError, match=message):
                fl.from_sequence([path]).map(fl.ReadFile(tmp_path))[0]
    with pytest.raises(fl.SourceError, match="is not a folder"):
        fl.ReadFile(tmp_path / "absent")
