"""Frames by time: `Reader.at`, segments, and `Clip(fps=)`."""

from fractions import Fraction

import numpy as np
import pytest

import feedline as fl
from feedline.storage import _cache
from feedline.storage._media import contents_of
from feedline.video import Clip, Reader
from tests.video.clips import av, number_in, picture, remux, write_video
from tests.video.test_reader import KINDS, UNEVEN, _trimmed_by_an_edit_list


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Each one's path, with the time of each frame from the first, and the first frame's number."""
    folder, steady = tmp_path_factory.mktemp("videos"), np.arange(40) / 25
    names = ("b-frames.mp4", "late-start.ts", "robot-av1.mp4", "variable-rate.mp4", "mpeg4.avi")
    found = {name: (write_video(folder / name, **KINDS[name]), steady, 0) for name in names}
    found["variable-rate.mp4"] = (folder / "variable-rate.mp4", (UNEVEN - UNEVEN[0]) / 25, 0)
    found["edit-list"] = (remux(folder / "b-frames.mp4", folder / "cut.mp4", _trimmed_by_an_edit_list), steady[:35], 5)
    return found


@pytest.fixture(
    params=["b-frames.mp4", "late-start.ts", "robot-av1.mp4", "variable-rate.mp4", "mpeg4.avi", "edit-list"]
)
def case(videos, request):
    return videos[request.param]


@pytest.fixture
def video(videos):
    return videos["b-frames.mp4"][0]


def at_30_fps(path, numbers):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, width=64, height=48, options={"g": "2"})
        for place, number in enumerate(numbers):
            frame = av.VideoFrame.from_ndarray(picture(place), format="rgb24")
            frame.pts, frame.time_base = int(number), Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def numbers(frames):
    return [number_in(frame) for frame in frames]


def taken(value, frames, key=0, **settings):
    return numbers(Clip(frames, layout="THWC", **settings)(value, key))


def test_a_time_gives_the_frame_that_is_shown_then_in_any_order(case):
    path, times, first = case
    reader = Reader(path)
    picks = np.random.default_rng(0).integers(len(times), size=30)
    for shift in (0, -9e-5, 0.02, 0.039):
        assert numbers(reader.at(reader.timestamps[0] + times[picks] + shift)) == (first + picks).tolist()
    assert number_in(reader.at(reader.timestamps[9] - 0.001)) == first + 8


def test_frames_take_the_shape_of_the_times(video):
    reader = Reader(video)
    assert [reader.at(times).shape[:-3] for times in (1, [], (0.5,), [[0, 1]] * 3)] == [(), (0,), (1,), (3, 2)]
    np.testing.assert_array_equal(reader.at([1, 0, 1]), reader.get_batch([25, 0, 25]))


def test_float32_times_name_their_frames_hours_into_a_file(tmp_path):
    ticks = np.r_[0:4, 108_000:108_020, 900_000:900_020]
    reader, times = Reader(at_30_fps(tmp_path / "a.mp4", ticks)), (ticks / 30).astype(np.float32)
    assert (times - ticks / 30).min() < -5e-4
    for given in (times, times.tolist()):
        assert numbers(reader.at(given)) == numbers(reader.at(given, tolerance=1e-4)) == list(range(44))
    assert taken({"path": tmp_path / "a.mp4", "start": times[26], "end": times[29]}, 4) == [26, 27, 28, 28]
    assert taken({"path": tmp_path / "a.mp4", "start": times[25], "end": times[28]}, 4) == [25, 26, 27, 27]


def test_times_that_a_container_rounds_to_milliseconds_name_their_frames(tmp_path):
    path = at_30_fps(tmp_path / "a.mkv", range(40))
    assert numbers(Reader(path).at(np.arange(40) / 30)) == list(range(40))
    for key in range(10):
        assert taken(path, 6, key, fps=15) == taken(path, 6, key, stride=2)


def test_a_tolerance_takes_the_nearest_frame_or_fails(video):
    reader = Reader(video)
    assert numbers(reader.at([0.075, 0.045, -0.005, 1.565], tolerance=0.01)) == [2, 1, 0, 39]
    assert numbers(reader.at([9], tolerance=10)) == [39]
    with pytest.raises(fl.SampleError, match=r"frames\.mp4 has no frame within 0.01 s of 0.055 s: .* at 0.04 s"):
        reader.at([0, 0.055], tolerance=0.01)


@pytest.mark.parametrize("time", [0, 7.9, 9.7, np.nan, np.inf])
def test_a_time_outside_the_video_is_an_error(tmp_path, time):
    with pytest.raises(fl.SampleError, match=rf"late\.mkv (shows|has) no frame at {time}"):
        Reader(write_video(tmp_path / "late.mkv", times=range(200, 204))).at([8, time])


def test_bad_arguments_are_refused(video):
    with pytest.raises(TypeError, match="seconds must be a number"):
        Reader(video).at(["1.0"])
    with pytest.raises(fl.ConfigError, match="tolerance is -1"):
        Reader(video).at(0, tolerance=-1)
    for settings in ({"fps": 0}, {"fps": np.nan}, {"fps": 8, "stride": 2}, {"fps": 8, "sample": "uniform"}):
        with pytest.raises(fl.ConfigError, match="fps="):
            Clip(4, **settings)


@pytest.mark.parametrize("settings", [{"stride": 2}, {"fps": 8}, {"fps": 60}, {"sample": "uniform"}], ids=str)
def test_no_frame_of_a_clip_lies_outside_its_segment(case, settings):
    path, times, first = case
    rng = np.random.default_rng(0)
    for key in range(6):
        start = rng.integers(1100) / 1000 + 0.0005
        end = min(start + rng.choice([0.17, 0.3, 1.2]), times[-1])
        stays = np.r_[times[1:], 0] > start + 0.1
        inside = first + np.flatnonzero(((start <= times) | stays) & (times < end))
        found = taken({"path": path, "start": start, "end": end}, 4, key, **settings)
        assert set(found) <= set(inside) and found == sorted(found)


def test_fps_takes_the_frames_that_are_shown_at_even_times(case):
    path, times, first = case
    shown = first + np.searchsorted(times, times[3] + np.arange(8) / 8 + 1e-9) - 1
    grid = Clip(8, fps=8, views=(2, 1), layout="THWC")({"path": path, "start": times[3]})
    assert numbers(grid[0]) == shown.tolist()
    assert number_in(grid[1][-1]) == first + len(times) - 1


@pytest.mark.parametrize("settings", [{}, {"sample": "center"}], ids=str)
def test_at_a_steady_rate_fps_draws_as_the_equal_stride_does(video, settings):
    segment, starts = {"path": video, "start": 0.2, "end": 1.0}, set()
    for key in range(40):
        found = taken(segment, 4, key, fps=5, **settings)
        assert found == taken(segment, 4, key, stride=5, **settings)
        starts.add(found[0])
    assert starts == ({7} if settings else {5, 6, 7, 8, 9})


@pytest.mark.parametrize(
    ("segment", "settings", "expected"),
    [
        ({"start": 0.4, "end": 0.6}, {"fps": 12.5}, [10, 12, 14, 14]),
        ({"start": 0.4, "end": 0.6}, {"stride": 3}, [10, 13, 14, 14]),
        ({"start": 0.41, "end": 0.42}, {"fps": 8}, [10, 10, 10, 10]),
        ({"start": 1.59}, {}, [39, 39, 39, 39]),
        ({"start": 1.48, "end": 1.65}, {}, [37, 38, 39, 39]),
        ({"start": None, "end": np.float32(0.32)}, {"sample": "uniform"}, [1, 3, 5, 7]),
        ({"start": np.int64(1), "end": None}, {"sample": "center"}, [30, 31, 32, 33]),
        ({}, {"fps": 1}, [0, 25, 39, 39]),
    ],
)
def test_the_frames_of_a_segment(video, segment, settings, expected):
    assert taken({"path": video, **segment}, 4, **settings) == expected
    assert taken({"bytes": video.read_bytes(), "path": "gone.mp4", **segment}, 4, **settings) == expected


@pytest.mark.parametrize(
    ("segment", "problem"),
    [
        ({"start": 1.6}, "lasts 1.6 s, so the segment from 1.6 s to the end goes past its end"),
        ({"start": 1, "end": 2}, "lasts 1.6 s, so the segment from 1 s to 2 s goes past its end"),
        ({"start": 1, "end": 0.5}, "has nothing in the segment from 1 s to 0.5 s"),
        ({"end": 0}, "has nothing in the segment from the start to 0 s"),
        ({"start": -1}, 'has "start": -1'),
        ({"end": float("inf")}, 'has "end": inf'),
        ({"start": "0:01"}, "has \"start\": '0:01'"),
    ],
)
def test_a_bad_segment_names_its_sample_and_can_be_replaced(video, segment, problem):
    clips = fl.from_sequence([{"path": video}, {"path": video, **segment}]).map(Clip(2, fps=8))
    with pytest.raises(fl.SampleError, match=rf"sample 1 .*b-frames\.mp4 {problem}"):
        list(fl.Loader(clips, 2, workers=0))
    assert next(iter(fl.Loader(clips, 2, workers=0, on_error="replace"))).shape == (2, 2, 3, 48, 64)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "path,start,end\n{0},1.5,\n{0},,\n"),
        ("a.jsonl", '{{"path": "{0}", "start": 1.5, "end": 1.6}}\n{{"path": "{0}"}}\n'),
    ],
)
def test_an_empty_cell_of_a_manifest_is_the_videos_own_start_or_end(video, tmp_path, name, text):
    (tmp_path / name).write_text(text.format(video))
    rows = (fl.read_csv if name == "a.csv" else fl.read_jsonl)(tmp_path / name)
    assert [numbers(clip) for clip in rows.map(Clip(2, sample="uniform", layout="THWC"))] == [[38, 39], [10, 30]]


def test_a_still_that_began_before_a_segment_is_shown_in_it(tmp_path):
    path = write_video(tmp_path / "slides.mkv", times=[0, 25, 200, 225, 226])
    segment = {"path": path, "start": 5, "end": 9}
    assert taken(segment, 8, fps=2, sample="center") == [1, 1, 1, 1, 1, 1, 2, 2]
    assert {tuple(taken(segment, 2, key, fps=2)) for key in range(40)} == {(1, 1), (1, 2), (2, 2)}
    assert taken(segment, 2) == [1, 2]
    assert taken({"path": path, "start": 7.95, "end": 9}, 2) == [2, 2]


def ending_with_a_still(path, **settings):
    """Ten frames, of which the last is shown from 0.36 s to 8.36 s."""

    def hold(packets):
        last = max(packets, key=lambda packet: packet.pts)
        last.duration = round(8 / last.time_base)
        return packets

    return remux(write_video(path.with_stem("plain"), 10, **settings), path, hold)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_the_last_frame_lasts_as_long_as_the_file_states(tmp_path, suffix):
    path = ending_with_a_still(tmp_path / f"still.{suffix}", **KINDS["no-b-frames.mp4"])
    assert taken({"path": path, "start": 5, "end": 8.4}, 2, fps=8) == numbers(Reader(path).at([1, 8.3])) == [9, 9]
    with pytest.raises(fl.SampleError, match=r"lasts 8\.36 s"):
        taken({"path": path, "start": 5, "end": 9}, 2)
    with pytest.raises(fl.SampleError, match=r"runs from 0 s to 8\.36 s"):
        Reader(path).at(8.4)


def test_an_index_without_the_stated_end_is_completed_without_a_scan(tmp_path, monkeypatch):
    path = ending_with_a_still(tmp_path / "still.mp4", **KINDS["no-b-frames.mp4"])
    Reader(path)
    key = (contents_of(path, "video"),)
    entry = {name: value for name, value in _cache.lookup("video1", key).items() if name != "end"}
    _cache.discard("video1", key)
    _cache.arrays("video1", key, lambda: entry)
    fl.video._recent._recent.clear()
    monkeypatch.delattr(fl.video._scan, "_scan")
    assert number_in(Reader(path).at(8.3)) == 9


def test_times_on_the_other_clock_get_an_error_that_says_so(tmp_path):
    path = write_video(tmp_path / "late.mkv", times=range(200, 204))
    for tolerance in (None, 0.01):
        with pytest.raises(fl.SampleError, match=r"add timestamps\[0\]"):
            Reader(path).at(0.04, tolerance)
    with pytest.raises(fl.SampleError, match="count from its first frame and not from 8 s before it"):
        taken({"path": path, "start": 8.04}, 2)


def test_a_reader_refuses_a_segment(video):
    with pytest.raises(fl.ConfigError, match=r"takes all of .*frames\.mp4, not the segment from 1 s"):
        Reader({"path": video, "start": 1})
    assert len(Reader({"path": video, "start": None})) == 40


def test_a_segment_of_a_truncated_or_undecodable_file_names_its_sample(tmp_path):
    whole = write_video(tmp_path / "a.mp4", muxer={"movflags": "faststart"}).read_bytes()
    for data, problem in ((whole[:-200], "is truncated"), (bytes(range(256)) * 9, "is damaged")):
        (tmp_path / "bad.mp4").write_bytes(data)
        clips = fl.from_sequence([{"path": tmp_path / "bad.mp4", "end": 0.2}]).map(Clip(2, fps=8))
        with pytest.raises(fl.SampleError, match=rf"sample 0 .*bad\.mp4 {problem}"):
            list(fl.Loader(clips, 1, workers=0))
