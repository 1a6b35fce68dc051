import io
import itertools
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import feedline as fl
from tests.video.clips import number_in, sequential, write_audio, write_video
from tests.video.test_reader import KINDS


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "plain.mp4")


def apply(clip, video, count=1):
    return clip.apply([video] * count, np.arange(count, dtype=np.uint64))


def numbers(clip):
    return [number_in(frame) for frame in clip]


@pytest.mark.parametrize(
    ("frames", "settings", "expected"),
    [
        (4, {"stride": 3, "sample": "center"}, [15, 18, 21, 24]),
        (4, {"sample": "uniform"}, [5, 15, 25, 35]),
        (5, {"stride": 15}, [0, 15, 30, 39, 39]),
        (2, {"stride": 39}, [0, 39]),
        (80, {"sample": "uniform"}, np.arange(40).repeat(2).tolist()),
    ],
)
def test_the_frames_of_a_clip(video, frames, settings, expected):
    assert numbers(apply(fl.video.Clip(frames, layout="THWC", **settings), video)[0]) == expected


@pytest.mark.parametrize(
    "name", ["open-gop.mp4", "variable-rate.ts", "hevc-layers.mkv", "hevc-open-gop.mp4", "gaps.avi"]
)
def test_random_clips_start_anywhere_and_equal_the_sequential_decode(tmp_path, name):
    path = write_video(tmp_path / name, **KINDS[name])
    frames, starts = np.stack(list(sequential(path))), set()
    for clip in apply(fl.video.Clip(8, stride=4, layout="THWC"), path, 80):
        start = number_in(clip[0])
        np.testing.assert_array_equal(clip, frames[start : start + 29 : 4])
        starts.add(start)
    assert starts == set(range(12))


def test_clips_of_real_files_equal_the_reader(media):
    for path in sorted((media / "videos").iterdir()):
        reader = fl.video.Reader(path)
        start = max(len(reader) - 7, 0) // 2
        expected = reader.get_batch(np.minimum([start, start + 3, start + 6], len(reader) - 1))
        assert np.array_equal(apply(fl.video.Clip(3, stride=3, sample="center", layout="THWC"), path)[0], expected)


def test_views_are_the_evaluation_grid(video):
    frames = fl.video.Reader(video)[:]
    clip = fl.video.Clip(4, stride=2, views=(3, 3), size=48, crop="center", layout="THWC")
    expected = [frames[start : start + 7 : 2, :, left : left + 48] for start in (0, 16, 33) for left in (0, 8, 16)]
    for row in apply(clip, video, 2):
        np.testing.assert_array_equal(row, expected)
    interleaved = apply(fl.video.Clip(2, sample="uniform", views=(2, 1), layout="THWC"), video)[0]
    assert [numbers(view) for view in interleaved] == [[5, 25], [15, 35]]


def test_crop_resize_and_normalisation_are_those_of_decode(tmp_path):
    path = write_video(tmp_path / "turned.mp4", matrix=[0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30])
    settings = {"size": (20, 28), "crop": "center", "normalize": "imagenet"}
    clip = apply(fl.video.Clip(2, sample="uniform", **settings), path)[0]
    for frame, pixels in zip(clip, fl.video.Reader(path).get_batch([10, 30]), strict=True):
        Image.fromarray(pixels).save(encoded := io.BytesIO(), "PNG")
        np.testing.assert_allclose(frame, apply(fl.image.Decode(**settings), encoded.getvalue())[0], atol=0.02)


def test_a_clip_has_one_crop_and_flip_and_each_sample_its_own(tmp_path):
    still = write_video(tmp_path / "still.mp4", 1)
    clips = apply(fl.video.Clip(3, size=16, crop="random_resized", flip=True), still, 10)
    assert np.all(clips == clips[:, :1])
    assert len({clip.tobytes() for clip in clips}) == 10


def test_layouts_hold_the_same_pixels(video):
    tchw, thwc, cthw = (
        apply(fl.video.Clip(5, size=(16, 24), views=(2, 1), layout=layout), video)
        for layout in ("TCHW", "THWC", "CTHW")
    )
    assert (tchw.shape, tchw.dtype) == ((1, 2, 5, 3, 16, 24), np.uint8)
    np.testing.assert_array_equal(np.moveaxis(thwc, -1, -3), tchw)
    np.testing.assert_array_equal(cthw.swapaxes(2, 3), tchw)


@pytest.mark.parametrize(
    ("frames", "settings", "message"),
    [
        (0, {}, "frames=0"),
        (4, {"stride": 1.5}, "stride=1.5"),
        (4, {"sample": "first"}, "'random', 'center', 'uniform'"),
        (4, {"sample": "uniform", "stride": 2}, "leave out stride=2"),
        (4, {"views": 3}, r"must be \(clips, crops\)"),
        (4, {"views": (2, 3)}, "needs a size"),
        (4, {"crop": "center"}, "needs a size"),
        (4, {"layout": "CHW"}, "'TCHW'"),
    ],
)
def test_arguments_that_cannot_work_are_explained(frames, settings, message):
    with pytest.raises(fl.ConfigError, match=message):
        fl.video.Clip(frames, **settings)


def test_a_forgotten_field_is_explained(video):
    with pytest.raises(fl.ConfigError, match="field="):
        fl.read_videos(video.parent).map(fl.video.Clip(2))[0]


def test_videos_come_from_tars_parquet_and_manifests(tmp_path, video):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(video, "a.mp4")
    pq.write_table(pa.table({"v": [{"bytes": video.read_bytes(), "path": "a.mp4"}]}), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text(f"v,name\n{video},{video.name}\n")
    clip, manifest = fl.video.Clip(2, sample="uniform", layout="THWC"), fl.read_csv(tmp_path / "a.csv")
    for data, field in [
        (fl.read_tar(tmp_path / "a.tar"), "mp4"),
        (fl.read_parquet(tmp_path / "a.parquet"), "v"),
        (manifest, "v"),
        (manifest.map(fl.ReadFile(root=video.parent), field="name"), "name"),
    ]:
        assert numbers(data.map(clip, field=field)[0][field]) == [10, 30]


def test_the_loader_keeps_its_guarantees_with_random_clips(video):
    clip = fl.video.Clip(2, stride=3, size=8, crop="random_resized", flip=True)
    data = fl.read_videos(video.parent).repeat(13).shuffle().map(clip, field="video")
    fl.testing.check_loader(lambda **settings: fl.Loader(data, global_batch_size=6, **settings))


def test_bad_videos_are_named_and_replacing_them_keeps_the_ranks_in_step(tmp_path, video):
    whole = video.read_bytes()
    paths = [tmp_path / f"{number}.mp4" for number in range(20)]
    for path in paths:
        path.write_bytes(whole)
    paths[2].write_bytes(whole[: len(whole) // 2])
    paths[7].write_bytes(b"")
    write_audio(paths[11])
    paths[16].unlink()
    data = fl.from_sequence([str(path) for path in paths]).map(fl.video.Clip(2, size=8))
    with pytest.raises(fl.SampleError, match=r"2\.mp4 is truncated"):
        list(fl.Loader(data, 4, workers=0))
    loaders = [
        fl.Loader(data, 2, rank=rank, world_size=2, workers=0, on_error="replace", with_info=True) for rank in (0, 1)
    ]
    infos = [[info for _, info in loader] for loader in loaders]
    assert [len(steps) for steps in infos] == [5, 5]
    assert sum(info.valid.sum() for info in itertools.chain(*infos)) == 16
    assert sorted(error.id for loader in loaders for error in loader.errors) == [2, 7, 11, 16]


# In a process of its own, where no other test's threads or garbage move the figures.
GROWTH = """
import ctypes, gc, itertools, sys, psutil, feedline as fl

class Heap(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]

heap = getattr(ctypes.CDLL(None), "mallinfo2", lambda: Heap())  # only glibc tells
heap.restype = Heap
data = fl.read_videos(sys.argv[1]).repeat().map(fl.video.Clip(1, size=8), field="video")
batches, process = iter(fl.Loader(data, 50, workers=0)), psutil.Process()

def usage_after(steps):
    for _ in itertools.islice(batches, steps):
        pass
    gc.collect()
    return process.memory_info().rss, heap().in_use, process.num_fds()

print(*(after - before for before, after in zip(usage_after(4), usage_after(100))))
"""


def test_memory_is_flat_over_five_thousand_clips(tmp_path):
    write_video(tmp_path / "a.mp4", 2)
    resident, heap, descriptors = map(int, subprocess.check_output([sys.executable, "-c", GROWTH, tmp_path]).split())
    assert resident < 5e6
    assert heap < 200_000
    assert descriptors <= 0


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_videos_are_read_inside_a_zip_archive(tmp_path, compression):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", compression) as archive:
        for name in ("run/a.mp4", "swim/b.mkv"):
            archive.write(write_video(tmp_path / name.replace("/", "-"), 9), name)
    clips = fl.read_videos(tmp_path / "a.zip").map(fl.video.Clip(1, sample="center", layout="THWC"), field="video")
    assert [(number_in(sample["video"][0]), sample["label"]) for sample in clips] == [(4, 0), (4, 1)]
    assert number_in(fl.video.Reader(tmp_path / "a.zip" / "swim" / "b.mkv")[7]) == 7


def test_buckets_give_each_clip_the_size_that_decode_would(video):
    buckets = fl.image.Buckets(32**2, step=8)
    clip = fl.video.Clip(2, sample="uniform", size=buckets)(video)
    assert list(clip.shape[2:]) == buckets.assign([(48, 64)])[0].tolist()
    np.testing.assert_array_equal(clip[1], fl.image.Decode(buckets)(fl.video.Reader(video)[30]), strict=True)
    with pytest.raises(fl.ConfigError, match="needs a size"):
        fl.video.Clip(2, size=buckets, views=(1, 3))


def test_a_whole_sample_is_not_taken_for_its_path(video):
    with pytest.raises(fl.ConfigError, match="map with field="):
        fl.video.Clip(2)({"video": video, "path": video.name})
