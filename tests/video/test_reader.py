import gc
import pickle
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import feedline as fl
from tests.video.clips import X264, X265, av, number_in, picture, remux, sequential, write_video

UNEVEN = np.cumsum(np.random.default_rng(0).integers(1, 5, 40))
GAPS = np.r_[0:15, 60:70, 200:215]
VP9 = {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8", "auto-alt-ref": "1", "lag-in-frames": "8"}}
MPEG4 = {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}}

AV1 = {"codec": "libsvtav1", "options": {"g": "2", "preset": "12", "svtav1-params": "lp=1"}}


def x264(extra):
    return {"options": {"x264-params": f"{X264}:{extra}"}}


def x265(extra):
    return {"codec": "libx265", "options": {"x265-params": f"{X265}:{extra}", "preset": "ultrafast"}}


KINDS = {
    "b-frames.mp4": {},
    "b-frames.mkv": {},
    "b-frames.ts": {},
    "b-frames.avi": {},
    "b-frames.flv": {},
    "raw.h264": {},
    "fragments.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "variable-rate.mp4": {"times": UNEVEN},
    "variable-rate.mkv": {"times": UNEVEN},
    "variable-rate.ts": {"times": UNEVEN},
    "variable-rate.webm": {"times": UNEVEN, **VP9},
    "gaps.mp4": {"times": GAPS},
    "gaps.avi": {"times": GAPS, **MPEG4},
    "late-start.mp4": {"times": range(200, 240)},
    "late-start.ts": {"times": range(200, 240)},
    "open-gop.mp4": x264("open-gop=1"),
    "open-gop.mkv": x264("open-gop=1"),
    "open-gop.ts": x264("open-gop=1"),
    "no-b-frames.mp4": x264("bframes=0"),
    "robot.mp4": {"options": {"g": "2"}},
    "robot.ts": {"options": {"g": "2"}},
    "robot-av1.mp4": AV1,
    "robot-hevc.mp4": x265("keyint=2:min-keyint=2:open-gop=0"),
    "robot-hevc-open-gop.mp4": x265("keyint=2:min-keyint=2:open-gop=1"),
    "slices.mp4": x264("slices=3"),
    "intra-refresh.mp4": x264("intra-refresh=1:bframes=0"),
    "interlaced.ts": x264("interlaced=1"),
    "hevc-open-gop.mp4": x265("open-gop=1"),
    "hevc-open-gop.ts": x265("open-gop=1"),
    "hevc-layers.mkv": x265("temporal-layers=3:open-gop=0"),
    "hevc-10-bit.mp4": {"pix_fmt": "yuv420p10le", **x265("open-gop=0")},
    "vp8.webm": {"codec": "libvpx", "options": VP9["options"]},
    "mpeg4.avi": MPEG4,
    "mpeg4.mp4": MPEG4,
    "mpeg2.ts": {**MPEG4, "codec": "mpeg2video"},
    "mpeg2.mpg": {**MPEG4, "codec": "mpeg2video"},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
}


def assert_random_reads_are_exact(path, rounds=12):
    expected = [zlib.crc32(frame.tobytes()) for frame in sequential(path)]
    reader = fl.video.Reader(path)
    assert len(reader) == len(expected)
    rng = np.random.default_rng(0)
    for _ in range(rounds):
        picks = rng.integers(len(reader), size=rng.integers(1, 6)).repeat(2)
        rng.shuffle(picks)
        assert [zlib.crc32(frame) for frame in reader.get_batch(picks)] == [expected[pick] for pick in picks]
    return reader, expected


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "plain.mp4")


@pytest.mark.parametrize("name", KINDS)
def test_any_read_equals_the_sequential_decode(tmp_path, name):
    path = write_video(tmp_path / name, **KINDS[name])
    reader, expected = assert_random_reads_are_exact(path)
    assert [zlib.crc32(reader[index]) for index in reversed(range(40))] == expected[::-1]
    assert [number_in(frame) for frame in reader] == list(range(40))
    assert np.all(np.diff(reader.timestamps) > 0)


def test_any_read_of_real_files_equals_the_sequential_decode(media):
    paths = sorted((media / "videos").iterdir())
    assert paths
    for path in paths:
        assert_random_reads_are_exact(path, rounds=2)


def test_a_palette_that_is_stored_once_colours_every_frame(tmp_path):
    palette = np.random.default_rng(0).integers(256, size=(256, 4), dtype=np.uint8)
    with av.open(str(tmp_path / "a.avi"), "w") as container:
        stream = container.add_stream("rawvideo", 25, width=64, height=48, pix_fmt="pal8")
        for number in range(10):
            frame = av.VideoFrame.from_ndarray((picture(number)[..., 0].copy(), palette), format="pal8")
            container.mux(stream.encode(frame))
    assert_random_reads_are_exact(tmp_path / "a.avi")


def _without_presentation_times(packets):
    for number, packet in enumerate(packets):
        packet.pts = packet.dts = number * packet.duration
    return packets


def _trimmed_by_an_edit_list(packets):
    for packet in packets:
        packet.pts, packet.dts = packet.pts - 5 * packet.duration, packet.dts - 5 * packet.duration
    return packets


def _from_the_second_key_frame(packets):
    return packets[[number for number, packet in enumerate(packets) if packet.is_keyframe][1] :]


@pytest.mark.parametrize(
    ("name", "change", "first"),
    [
        ("a.mp4", _without_presentation_times, 0),
        ("a.mp4", _trimmed_by_an_edit_list, 5),
        ("a.mkv", _from_the_second_key_frame, 12),
        ("a.ts", lambda packets: packets[4:], 12),
    ],
)
def test_files_that_were_cut_or_remuxed_read_exactly(tmp_path, name, change, first):
    whole = write_video(tmp_path / f"whole-{name}", **x264("open-gop=1"))
    reader, _ = assert_random_reads_are_exact(remux(whole, tmp_path / name, change))
    assert [number_in(frame) for frame in reader] == list(range(first, 40))


def test_joined_recordings_whose_clocks_and_sizes_differ_read_in_order(tmp_path):
    first = write_video(tmp_path / "a.ts", 20)
    second = write_video(tmp_path / "b.ts", 20, draw=lambda number: picture(20 + number, 96, 128))
    frames = fl.video.Reader(first.read_bytes() + second.read_bytes()).get_batch([39, 3, 21, 19, 20])
    assert frames.shape == (5, 48, 64, 3)
    assert [number_in(frame) for frame in frames] == [39, 3, 21, 19, 20]


def test_a_header_that_overstates_the_frame_count_is_not_believed(tmp_path):
    path = write_video(tmp_path / "a.avi", **MPEG4)
    data = bytearray(path.read_bytes())
    for field in (data.index(b"avih") + 24, data.index(b"strh") + 40):
        data[field : field + 4] = (10**6).to_bytes(4, "little")
    path.write_bytes(data)
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 10**6
    reader = fl.video.Reader(path)
    assert len(reader) == 40
    assert number_in(reader[-1]) == 39
    with pytest.raises(IndexError, match=r"frame 40 is out of range: .*a\.avi has 40 frames"):
        reader[40]


def test_times_rate_and_key_frames(tmp_path):
    steady = fl.video.Reader(write_video(tmp_path / "a.mkv", times=range(200, 240)))
    assert steady.fps == 25
    assert steady.key_frames.tolist() == [0, 12, 24, 36]
    np.testing.assert_allclose(steady.timestamps, np.arange(200, 240) / 25)
    uneven = fl.video.Reader(write_video(tmp_path / "b.mkv", times=UNEVEN))
    np.testing.assert_allclose(uneven.timestamps, UNEVEN / 25)
    assert uneven.fps == pytest.approx(39 * 25 / (UNEVEN[-1] - UNEVEN[0]))


def test_slices_negative_indices_and_an_empty_batch(video):
    reader = fl.video.Reader(video.read_bytes())
    assert [number_in(frame) for frame in reader[30:10:-7]] == [30, 23, 16]
    assert number_in(reader[np.int64(-2)]) == 38
    assert reader.get_batch([]).shape == (0, 48, 64, 3)
    with pytest.raises(TypeError):
        reader[1.5]


@pytest.mark.parametrize(
    ("a", "b", "c", "d", "turn"),
    [
        (0, 1, -1, 0, lambda frame: np.rot90(frame, -1)),
        (0, -1, 1, 0, np.rot90),
        (-1, 0, 0, -1, lambda frame: np.rot90(frame, 2)),
        (-1, 0, 0, 1, np.fliplr),
        (1, 0, 0, -1, np.flipud),
        (0, 1, 1, 0, lambda frame: frame.swapaxes(0, 1)),
    ],
)
def test_frames_are_upright(tmp_path, video, a, b, c, d, turn):
    path = write_video(tmp_path / "a.mp4", matrix=[a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30])
    np.testing.assert_array_equal(fl.video.Reader(path)[17], turn(fl.video.Reader(video)[17]))


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le", "yuv444p"])
@pytest.mark.parametrize("color_range", [1, 2], ids=["limited", "full"])
@pytest.mark.parametrize("colorspace", [1, 6, 9], ids=["bt709", "bt601", "bt2020"])
def test_colours_follow_the_matrix_range_and_depth(tmp_path, pix_fmt, color_range, colorspace):
    flat = np.full((32, 32, 3), (40, 200, 90), np.uint8)
    settings = {"pix_fmt": pix_fmt, "color_range": color_range, "colorspace": colorspace}
    path = write_video(tmp_path / "a.mp4", 2, draw=lambda _: flat, options={"qp": "1"}, **settings)
    assert np.abs(fl.video.Reader(path)[1].astype(int) - flat).max() <= 3


@pytest.fixture
def decoded_packets(monkeypatch):
    """The numbers of the packets that reach a decoder."""
    seen, real = [], fl.video._decoder.decode_in_order

    def counting(context, packet, *, started):
        seen.extend([] if packet is None else [packet.pts])
        return real(context, packet, started=started)

    monkeypatch.setattr("feedline.video._decoder.decode_in_order", counting)
    return seen


@pytest.mark.parametrize("name", ["b-frames.mp4", "b-frames.mkv", "b-frames.ts", "mpeg4.avi", "mpeg2.ts"])
def test_a_read_starts_at_its_key_frame_and_a_loop_decodes_each_packet_once(tmp_path, decoded_packets, name):
    reader = fl.video.Reader(write_video(tmp_path / name, **KINDS[name]))
    reader[29]
    assert 22 <= min(decoded_packets) <= 24
    decoded_packets.clear()
    list(reader)
    assert decoded_packets == list(range(40))


@pytest.mark.parametrize("name", ["b-frames.mp4", "b-frames.ts", "hevc-10-bit.mp4"])
def test_frames_that_nothing_refers_to_are_left_out(tmp_path, decoded_packets, name):
    fl.video.Reader(write_video(tmp_path / name, **KINDS[name])).get_batch(range(0, 40, 4))
    assert len(set(decoded_packets)) == len(decoded_packets) < 28


@pytest.mark.parametrize("name", ["robot.mp4", "robot-av1.mp4", "robot-hevc.mp4"])
def test_with_a_key_frame_every_two_a_read_decodes_no_further_key_frame(tmp_path, decoded_packets, name):
    reader = fl.video.Reader(write_video(tmp_path / name, **KINDS[name]))
    assert [number_in(frame) for frame in reader.get_batch([31, 8, 13])] == [31, 8, 13]
    assert decoded_packets == [8, 12, 13, 30, 31]


def test_reordered_hevc_with_made_up_times_reads_exactly(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", **x265("keyint=4:min-keyint=4:open-gop=0"))
    reader, _ = assert_random_reads_are_exact(remux(whole, tmp_path / "a.mp4", _without_presentation_times))
    assert [number_in(frame) for frame in reader] == list(range(40))


def test_av1_videos_that_take_turns_with_a_decoder_keep_their_own_pixels(tmp_path):
    kinds = [{}, {"draw": lambda number: picture(number + 50)}, {"pix_fmt": "yuv420p10le"}, {"colorspace": 1}]
    paths = [write_video(tmp_path / f"{number}.mp4", 6, **AV1, **kind) for number, kind in enumerate(kinds)]
    expected = [list(sequential(path)) for path in paths]
    for video, frame in np.random.default_rng(0).integers((4, 6), size=(60, 2)):
        np.testing.assert_array_equal(fl.video.Reader(paths[video])[frame], expected[video][frame])


def test_a_process_opens_an_index_once_and_keeps_only_the_latest(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.video._recent._MOST_INDEXES", 2)
    paths = [write_video(tmp_path / f"{count}.mp4", count) for count in (3, 4, 5)]
    readers, opened, real = list(map(fl.video.Reader, paths)), [], fl.video._recent.index_of
    monkeypatch.setattr(fl.video._recent, "index_of", lambda file, key: opened.append(file.name) or real(file, key))
    assert [number_in(fl.video.Reader(path)[-1]) for path in paths[1:] * 2] == [3, 4, 3, 4]
    assert not opened
    assert [number_in(reader[-1]) for reader in readers[::-1]] == [4, 3, 2]
    assert opened == ["3.mp4"]


def test_a_file_is_scanned_once_and_again_when_it_changes(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4")
    fl.video.Reader(path), fl.video.Reader(path.read_bytes())
    with monkeypatch.context() as patch:
        patch.delattr(av, "open")
        assert number_in(fl.video.Reader(path)[30]) == number_in(fl.video.Reader(path.read_bytes())[30]) == 30
    assert len(fl.video.Reader(write_video(path, 7))) == 7


def test_a_damaged_index_is_rebuilt(video, cache_dir):
    fl.video.Reader(video)
    (entry,) = [path for path in cache_dir.rglob("*") if path.is_file() and path.stat().st_size > 1000]
    data = entry.read_bytes()
    entry.write_bytes(data[:-600] + bytes(300) + data[-300:])
    fl.video._recent._recent.clear()  # as in a new process
    assert_random_reads_are_exact(video)


def test_threads_and_pickled_copies_read_exactly(video):
    reader = fl.video.Reader(video)
    picks = np.random.default_rng(0).integers(40, size=100).tolist()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda pick: number_in(reader[pick]), picks)) == picks
    assert number_in(pickle.loads(pickle.dumps(reader))[21]) == 21


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
def test_a_thousand_readers_leave_memory_and_descriptors_flat(tmp_path, name):
    path, process = write_video(tmp_path / name, 3), psutil.Process()

    def usage_after(count):
        for _ in range(count):
            fl.video.Reader(path)[0]
        return process.memory_info().rss, process.num_fds()

    gc.collect()
    before, after = usage_after(50), usage_after(1000 if name == "a.mp4" else 300)
    assert after[0] - before[0] < 8e6
    assert after[1] <= before[1]


def test_idle_readers_hold_few_decoders_and_do_no_work(video, decoded_packets):
    process = psutil.Process()
    readers = [fl.video.Reader(video) for _ in range(200)]
    before = process.memory_info().rss, process.num_fds(), process.num_threads()
    for reader in readers:
        reader[0]
    decoded = len(decoded_packets)
    time.sleep(0.05)
    assert len(decoded_packets) == decoded
    assert process.memory_info().rss - before[0] < 30e6
    assert process.num_fds() <= before[1]
    assert process.num_threads() <= before[2]


@pytest.mark.filterwarnings("ignore:.*BT.2020")
def test_videos_that_are_encoded_alike_keep_the_colours_of_their_own_containers(tmp_path):
    plain = write_video(tmp_path / "plain.mp4", 4, **AV1)
    tagged = [
        remux(plain, tmp_path / f"{matrix}.mp4", colorspace=matrix, color_primaries=1, color_trc=1) for matrix in (1, 9)
    ]
    expected = {path: np.stack(list(sequential(path))) for path in (plain, *tagged)}
    assert len({frames.tobytes() for frames in expected.values()}) == 3
    for path in [*expected] * 2:
        np.testing.assert_array_equal(fl.video.Reader(path)[:], expected[path])
