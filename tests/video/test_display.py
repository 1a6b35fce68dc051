"""What a container or stream says about showing its frames is honoured, or warned of."""

import os
import struct
import warnings
from fractions import Fraction

import numpy as np
import pytest

import feedline as fl
from feedline.storage import _cache
from feedline.storage._media import contents_of
from tests.video.clips import X264, av, number_in, picture, remux, sequential, write_video

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

QUARTER_TURN = [0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30]
HLG = {"color_trc": 18, "color_primaries": 9, "colorspace": 9, "pix_fmt": "yuv420p10le"}
DECLARED = {
    r"HDR \(HLG\)": HLG,
    r"HDR \(PQ\)": HLG | {"color_trc": 16},
    "BT.2020": HLG | {"color_trc": 14},
    "Display P3": {"color_primaries": 12},
    r"not square \(aspect ratio 4:3\)": {"sample_aspect_ratio": Fraction(4, 3)},
    "interlaced": {"options": {"x264-params": f"{X264}:interlaced=1"}},
    "stereo 3D": {"options": {"x264-params": f"{X264}:frame-packing=3"}},
}


def grown(data, at, extra, sizes):
    """`data` with `extra` at `at`, and the big-endian sizes at the given slices grown by as much."""
    data = bytearray(data)
    for size in sizes:
        data[size] = (int.from_bytes(data[size]) + len(extra)).to_bytes(size.stop - size.start)
    return bytes(data[:at] + extra + data[at:])


def with_box(data, kind, body):
    """Adds a box to the sample entry of an MP4 whose index comes last."""
    movie = data.rindex(b"moov")
    parents = [data.index(box, movie) for box in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1")]
    box = (8 + len(body)).to_bytes(4) + kind + body
    return grown(data, data.index(b"avcC", movie) - 4, box, [slice(at - 4, at) for at in parents])


def with_clap(path, width, height, right, down, **settings):
    body = struct.pack(">8i", width, 1, height, 1, right, 1, down, 1)
    path.write_bytes(with_box(write_video(path, 4, **settings).read_bytes(), b"clap", body))
    return path


def with_pixel_crop(path, top, bottom, left, right):
    data = write_video(path, 4, muxer={"live": "1", "write_crc32": "0"}).read_bytes()
    video, tracks = data.index(b"\xb0\x81\x40\xba\x81\x30"), data.rindex(b"\x16\x54\xae\x6b")
    entry = data.index(b"\xae\x01", tracks)
    ids = (0xBB, 0xAA, 0xCC, 0xDD)
    crops = b"".join(bytes([0x54, id, 0x81, size]) for id, size in zip(ids, (top, bottom, left, right), strict=True))
    data = grown(data, video, crops, [slice(entry + 2, entry + 9), slice(video - 1, video)])
    size = 9 + int.from_bytes(data[entry + 2 : entry + 9])
    path.write_bytes(data[: tracks + 4] + b"\1" + size.to_bytes(7) + data[entry:])
    return path


def whole_clip(path, frames=4):
    return fl.from_sequence([path]).map(fl.video.Clip(frames, layout="THWC"))[0]


def forget_the_display(path):
    """Leaves the cache as the first release would have."""
    key = (contents_of(path, "video"),)
    entry = {name: value for name, value in _cache.lookup("video1", key).items() if name not in ("display", "end")}
    _cache.discard("video1", key)
    _cache.arrays("video1", key, lambda: entry)
    fl.video._recent._recent.clear()


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("finding", DECLARED)
def test_frames_that_a_player_would_change_come_as_stored_with_a_warning(tmp_path, finding, suffix):
    path = write_video(tmp_path / f"a.{suffix}", 4, **DECLARED[finding])
    for read in (lambda: fl.video.Reader(path)[:], lambda: whole_clip(path)):
        with pytest.warns(UserWarning, match=rf"a\.{suffix} .*{finding}"):
            np.testing.assert_array_equal(read(), list(sequential(path)))


@pytest.mark.parametrize(
    ("kind", "body", "finding"),
    [
        (b"colr", b"nclx" + struct.pack(">3HB", 9, 16, 9, 0), "PQ"),
        (b"pasp", struct.pack(">2I", 10, 11), "aspect ratio 10:11"),
        (b"st3d", bytes(4) + b"\1", "stereo"),
    ],
)
def test_what_only_the_container_says_counts_too(tmp_path, kind, body, finding):
    with pytest.warns(UserWarning, match=finding):
        fl.video.Reader(with_box(write_video(tmp_path / "a.mp4", 2).read_bytes(), kind, body))


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_a_loader_warns_once_of_all_its_hdr_videos(tmp_path, backend):
    for number in range(4):
        write_video(tmp_path / f"{number}.mp4", 2, **HLG)
    clips = fl.read_videos(tmp_path).map(fl.video.Clip(2), field="video")
    with pytest.warns(UserWarning, match="HLG") as caught, fl.Loader(clips, 1, workers=2, backend=backend) as loader:
        assert len(list(loader)) == 4
    assert len(caught) == 1


def test_a_rotation_between_quarter_turns_is_warned_of(tmp_path):
    cos, sin = 56756, 32768
    with pytest.warns(UserWarning, match="rotated by 30 degrees"):
        fl.video.Reader(write_video(tmp_path / "a.mp4", 2, matrix=[cos, sin, 0, -sin, cos, 0, 0, 0, 1 << 30]))


@pytest.mark.parametrize("opacity", [255, 0])
def test_alpha_is_warned_of_where_something_is_transparent(tmp_path, opacity):
    pixels = np.dstack([picture(1), np.full((48, 64), opacity, np.uint8)])
    with av.open(str(tmp_path / "a.mov"), "w") as container:
        stream = container.add_stream("png", 25, width=64, height=48, pix_fmt="rgba")
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgba")), *stream.encode()])
    with warnings.catch_warnings(record=True, action="always") as caught:
        np.testing.assert_array_equal(fl.video.Reader(tmp_path / "a.mov")[0], picture(1))
    assert ["alpha" in str(warning.message) for warning in caught] == [True] * (opacity == 0)


@pytest.mark.parametrize("cover", [False, True])
def test_a_second_video_stream_is_warned_of_and_cover_art_is_not(tmp_path, cover):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        streams = [container.add_stream(codec, 25, width=64, height=48) for codec in ("libx264", "mjpeg")]
        streams[1].pix_fmt = "yuvj420p"
        if cover:
            streams[1].disposition = av.stream.Disposition.attached_pic
        for stream, count in zip(streams, (6, 1), strict=True):
            for number in range(count):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number))))
            container.mux(stream.encode())
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert len(fl.video.Reader(tmp_path / "a.mp4")) == 6
    assert ["2 video streams" in str(warning.message) for warning in caught] == [True] * (not cover)


@pytest.mark.parametrize(
    ("second", "finding"),
    [({"draw": lambda number: picture(number, 96, 64)}, "from 64x48 to 64x96"), ({"color_trc": 18}, "HLG")],
)
def test_a_change_in_mid_stream_is_warned_of_when_it_is_met(tmp_path, second, finding):
    parts = write_video(tmp_path / "a.ts", 4, color_trc=1), write_video(tmp_path / "b.ts", 4, **second)
    reader = fl.video.Reader(b"".join(part.read_bytes() for part in parts))
    assert number_in(reader[3]) == 3
    with pytest.warns(UserWarning, match=finding):
        assert reader[6].shape == (48, 64, 3)


def test_a_colour_matrix_that_ffmpeg_cannot_convert_is_a_sample_error(tmp_path):
    path = write_video(tmp_path / "a.mp4", 2, options={"x264-params": "colormatrix=YCgCo"})
    with pytest.raises(fl.SampleError, match=r"a\.mp4 .*colour matrix 8"):
        fl.video.Reader(path)[0]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.mp4", lambda path: with_clap(path, 48, 40, -4, 2)),
        ("a.mkv", lambda path: with_pixel_crop(path, 6, 2, 4, 12)),
    ],
)
def test_the_containers_crop_is_cut_off(tmp_path, name, write):
    path = write(tmp_path / name)
    expected = np.stack(list(sequential(path)))[:, 6:46, 4:52]
    np.testing.assert_array_equal(fl.video.Reader(path)[:], expected)
    np.testing.assert_array_equal(whole_clip(path), expected)


def test_the_crop_comes_before_the_turn_and_one_that_does_not_fit_is_ignored(tmp_path):
    plain = fl.video.Reader(with_clap(tmp_path / "a.mp4", 80, 40, 0, 0))[1]
    assert plain.shape == (48, 64, 3)
    turned = with_clap(tmp_path / "b.mp4", 48, 40, -4, 2, matrix=QUARTER_TURN)
    np.testing.assert_array_equal(fl.video.Reader(turned)[1], np.rot90(plain[6:46, 4:52], -1))
    np.testing.assert_array_equal(whole_clip(turned)[1], np.rot90(plain[6:46, 4:52], -1))


def test_an_edit_list_of_several_parts_is_followed(tmp_path):
    data = write_video(tmp_path / "a.mp4").read_bytes()
    at = data.index(b"elst")
    (delay,) = struct.unpack_from(">i", data, at + 16)
    first, second = (struct.pack(">3I", 40 * count, delay + 512 * start, 1 << 16) for start, count in ((3, 5), (26, 4)))
    data = data[: at + 8] + (2).to_bytes(4) + first + data[at + 24 :]
    parents = [data.rindex(box, 0, at + 4) for box in (b"moov", b"trak", b"edts", b"elst")]
    reader = fl.video.Reader(grown(data, at + 24, second, [slice(at - 4, at) for at in parents]))
    assert [number_in(frame) for frame in reader[:]] == [3, 4, 5, 6, 7, 26, 27, 28, 29]


def test_an_index_without_the_display_is_completed_once_and_not_built_again(tmp_path, monkeypatch):
    path = with_clap(tmp_path / "a.mp4", 48, 40, -4, 2, **HLG)
    with pytest.warns(UserWarning):
        expected = fl.video.Reader(path)[:]
    forget_the_display(path)
    monkeypatch.delattr("feedline.video._scan._scan")
    for _ in range(2):
        with pytest.warns(UserWarning, match="HLG"):
            np.testing.assert_array_equal(fl.video.Reader(path)[:], expected)
        monkeypatch.delattr(av, "open", raising=False)
        fl.video._recent._recent.clear()


def noisy(number):
    return picture(number) // 2 + np.random.default_rng(number).integers(120, size=(48, 64, 3), dtype=np.uint8)


FINE = {"options": {"x264-params": f"{X264}:qp=8"}}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.gif", {"codec": "gif", "pix_fmt": "rgb8"}),
        ("a.y4m", {"codec": "rawvideo"}),
        ("a.nut", FINE),
        ("a.ts", FINE),
        ("a.h264", FINE),
        ("hevc.ts", {"codec": "libx265", "options": {"x265-params": "log-level=none:pools=none:qp=8"}}),
        ("piped.mkv", {"muxer": {"live": "1"}}),
    ],
)
def test_a_cut_file_that_does_not_state_its_length_is_warned_of(tmp_path, name, settings):
    path = write_video(tmp_path / name, 10, draw=noisy, **settings)
    assert len(fl.video.Reader(path)[:]) == 10
    with av.open(str(path)) as container:
        packet = [packet for packet in container.demux() if packet.size][5]
    os.truncate(path, (packet.pos + packet.size // 2) // 188 * 188)
    with pytest.warns(UserWarning, match=rf"{name} (is|may be) truncated"):
        assert len(fl.video.Reader(path)) < 10
    forget_the_display(path)
    with pytest.warns(UserWarning, match="truncated"):
        whole_clip(path, 1)


def test_a_transport_stream_that_is_cut_between_packets_shows_by_its_missing_frames(tmp_path):
    path = remux(write_video(tmp_path / "whole.ts"), tmp_path / "a.ts", lambda packets: packets[:18])
    with pytest.warns(UserWarning, match="frames are missing"):
        fl.video.Reader(path)


def test_damage_that_ffmpeg_conceals_is_warned_of(tmp_path):
    path = write_video(tmp_path / "a.mp4", 4, draw=noisy, **FINE)
    with av.open(str(path)) as container:
        packet = next(container.demux())
    data = bytearray(path.read_bytes())
    data[packet.pos + packet.size - 1500 : packet.pos + packet.size] = bytes(1500)
    with pytest.warns(UserWarning, match="is damaged"):
        fl.video.Reader(bytes(data))[0]
