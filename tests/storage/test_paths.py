import os

import pytest

import feedline as fl
from tests.servers import serve_http
from tests.tars import write_tar

NAMES = ["s-08", "s-09", "s-10", "v [2]/a [1]", "v [2]/b", "v [2]/deep/c", "x{1,2}"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("shards")
    for name in [*NAMES, ".hidden", "__MACOSX/s-11"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_tar(root / f"{name}.tar", {"a.txt": name.encode()})
    (root / "README.md").write_text("not a shard")
    return root


@pytest.fixture(scope="module", params=["local", "http", "s3"])
def place(request, folder):
    if request.param == "local":
        yield str(folder), None
    elif request.param == "http":
        with serve_http(folder) as server:
            yield server.url, None
    else:
        server = request.getfixturevalue("s3")
        yield server.upload(folder), server.options


def shards(paths, options=None):
    return list(fl.read_tar(paths, storage_options=options).column("txt"))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", NAMES),
        ("s-{08..10}.tar", NAMES[:3]),
        ("s-{10,08}.tar", ["s-10", "s-08"]),
        ("s-*.tar", NAMES[:3]),
        ("s-0[89].tar", NAMES[:2]),
        ("**/*.tar", NAMES),
        ("v [2]", NAMES[3:6]),
        ("v*", NAMES[3:6]),
        ("v [2]/*.tar", NAMES[3:5]),
        ("v [2]/a [1].tar", ["v [2]/a [1]"]),
    ],
)
def test_patterns_mean_the_same_everywhere(place, pattern, expected):
    root, options = place
    assert shards(f"{root}/{pattern}", options) == expected


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("s-{08..11}.tar", r"s-11\.tar does not exist"), ("t-*.tar", r"no file matches .*t-\*"), ("no", "does not exist")],
)
def test_what_is_missing_is_named(place, pattern, message):
    root, options = place
    with pytest.raises(fl.SourceError, match=message):
        shards(f"{root}/{pattern}", options)


def test_a_state_saved_on_a_local_copy_fits_a_remote_one(place, folder):
    root, options = place
    first = fl.Loader(fl.read_tar(folder).shuffle(), 2, workers=0)
    batches = iter(first)
    next(batches)
    second = fl.Loader(fl.read_tar(root, storage_options=options).shuffle(), 2, workers=0)
    second.load_state_dict(first.state_dict())
    assert list(second) == list(batches)


def test_a_list_keeps_its_order_and_a_name_that_exists_is_no_pattern(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert shards([folder / "s-10.tar", "x{1,2}.tar", "s-0?.tar"]) == ["s-10", "x{1,2}", "s-08", "s-09"]


def test_a_relative_path_survives_a_change_of_directory(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    data = fl.read_tar("s-08.tar")
    monkeypatch.chdir(tmp_path)
    assert data[0]["txt"] == "s-08"


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([], "is empty"),
        ("", "not a path"),
        (None, "not NoneType"),
        ([1], "not int"),
        ("a-{0..99999999999}.tar", "more than 1,000,000 files"),
        ("nosuchscheme://a/b.tar", "nosuchscheme"),
    ],
)
def test_arguments_that_name_no_files_are_refused(paths, message):
    with pytest.raises(fl.ConfigError, match=message):
        fl.read_tar(paths)


@pytest.mark.parametrize("user", ["me:hunter2", "me:hun/ter2", "me:hun@ter2", "me:hun?ter2", "hunter2"])
def test_a_password_of_any_shape_stays_out_of_messages(user):
    with pytest.raises(fl.ConfigError, match="nosuchscheme://place/a@b") as caught:
        fl.read_tar(f"nosuchscheme://{user}@place/a@b.tar")
    assert "hun" not in str(caught.value)
    assert "ter2" not in str(caught.value)


def test_a_pipe_a_broken_link_and_a_folder_without_shards_are_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(fl.SourceError, match="pipe or device"):
        fl.read_tar(tmp_path / "pipe")
    with pytest.raises(fl.SourceError, match=r"holds no \.tar or \.tgz files"):
        fl.read_tar(tmp_path)
    write_tar(tmp_path / "a.tar", {"a.txt": b""})
    (tmp_path / "b.tar").symlink_to("gone")
    for paths in (tmp_path, tmp_path / "*.tar"):
        with pytest.raises(fl.SourceError, match=r"b\.tar"):
            fl.read_tar(paths)
