import shutil

import numpy as np
import pytest

import feedline as fl
from tests.servers import serve_http
from tests.video.clips import number_in, write_video


@pytest.fixture
def folder(tmp_path):
    first = write_video(tmp_path / "first.mp4", 14)
    for name in ("run/a.mp4", "run/b [1].MP4", "swim/é.mov", "swim/deep/c.mp4", "swim/._c.mp4", ".trash/d.mp4"):
        (tmp_path / "videos" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(first, tmp_path / "videos" / name)
    (tmp_path / "videos" / "run" / "notes.txt").write_text("not a video")
    return tmp_path / "videos"


def test_folders_are_classes_and_junk_is_left_out(folder):
    videos = fl.read_videos(folder)
    assert videos.classes == ["run", "swim"]
    assert videos.column("path") == ["run/a.mp4", "run/b [1].MP4", "swim/é.mov", "swim/deep/c.mp4"]
    assert videos[2] == {"video": str(folder / "swim/é.mov"), "label": 1, "path": "swim/é.mov"}
    assert fl.read_videos(folder, class_map={"run": 3, "swim": 0}).column("label").tolist() == [3, 3, 0, 0]


def test_a_flat_folder_has_no_labels_and_an_empty_one_is_an_error(folder, tmp_path_factory):
    assert fl.read_videos(folder / "run")[0].keys() == {"video", "path"}
    with pytest.raises(fl.SourceError, match="holds no videos"):
        fl.read_videos(tmp_path_factory.mktemp("empty"))


def test_the_loader_keeps_its_guarantees(folder):
    data = fl.read_videos(folder).shuffle().repeat(4)
    fl.testing.check_loader(lambda **settings: fl.Loader(data, global_batch_size=6, **settings))


def test_remote_videos_give_the_local_clips_through_faults_and_with_the_datasets_credentials(folder):
    def batches(videos):
        clips = videos.shuffle().map(fl.video.Clip(3, stride=2, size=8, crop="random_resized"), field="video")
        return np.concatenate([batch["video"] for batch in fl.Loader(clips, 2, workers=1)])

    with serve_http(folder, authorization="Bearer made-up") as server:
        remote = fl.read_videos(server.url, storage_options={"headers": {"Authorization": "Bearer made-up"}})
        assert remote[0]["video"] == f"{server.url}/run/a.mp4"
        server.faults.extend(["cut", 503])
        np.testing.assert_array_equal(batches(remote), batches(fl.read_videos(folder)))


def test_an_indexed_remote_video_is_fetched_only_where_it_is_read(tmp_path, cache_dir):
    def noise(number):
        return np.random.default_rng(number).integers(256, size=(256, 256, 3), dtype=np.uint8)

    path = write_video(tmp_path / "a.mp4", 60, draw=noise, options={"qp": "0", "g": "2", "preset": "ultrafast"})
    with serve_http(tmp_path) as server:
        reader = fl.video.Reader(f"{server.url}/a.mp4")
        shutil.rmtree(cache_dir)
        before = server.bytes_sent
        np.testing.assert_array_equal(reader[31], fl.video.Reader(path)[31])
        assert 0 < server.bytes_sent - before < path.stat().st_size / 2


def test_a_bad_remote_video_is_named_without_its_signature(folder):
    (folder / "run" / "a.mp4").write_bytes(b"<html>")
    with serve_http(folder) as server:
        assert number_in(fl.video.Reader(f"{server.url}/swim/deep/c.mp4?signature=made-up")[9]) == 9
        with pytest.raises(fl.SampleError, match=r"run/a\.mp4") as caught:
            fl.video.Reader(f"{server.url}/run/a.mp4?signature=made-up")
    assert "made-up" not in str(caught.value)
