import http.server
import re
import subprocess
import sys
import threading

import numpy as np
import pytest

import feedline as fl
from feedline.storage._read import read_range
from tests.video.clips import av, number_in, write_audio, write_video


def refusal(path, cause):
    return pytest.raises(fl.SampleError, match=f"{re.escape(path.name)} .*({cause})")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("index-last.mp4", {}),
        ("index-first.mp4", {"muxer": {"movflags": "faststart"}}),
        ("fragments.mp4", {"muxer": {"movflags": "frag_keyframe+empty_moov"}}),
        ("a.mkv", {}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.ts", {}),
        ("a.flv", {}),
        ("a.wmv", {"codec": "wmv2"}),
        ("a.ogv", {"codec": "libvpx", "options": {"cpu-used": "8"}}),
        ("mpeg1.mpg", {"codec": "mpeg2video"}),
        ("mpeg2.vob", {"codec": "mpeg2video"}),
    ],
)
def test_a_truncated_file_is_named(tmp_path, name, settings):
    path = write_video(tmp_path / name, **settings)
    assert len(fl.video.Reader(path)) == 40
    data = path.read_bytes()
    path.write_bytes(data[: len(data) * 2 // 3 | 1])
    with refusal(path, "is truncated"):
        fl.video.Reader(path)


def test_a_flash_video_that_is_cut_between_packets_is_truncated(tmp_path):
    path = write_video(tmp_path / "a.flv")
    with av.open(str(path)) as container:
        cut = [packet.pos for packet in container.demux()][20]
    path.write_bytes(path.read_bytes()[:cut])
    with refusal(path, "is truncated"):
        fl.video.Reader(path)


def test_blank_and_missing_paths_and_folders_spoil_only_their_own_rows(tmp_path):
    good = write_video(tmp_path / "a.mp4", 3)
    paths = [good, "", good, tmp_path, good, tmp_path / "absent.mp4", good, good]
    clips = fl.from_sequence(paths).map(fl.video.Clip(2))
    with fl.Loader(clips, 8, workers=0, on_error="replace", with_info=True) as loader:
        ((_, info),) = loader
    assert info.valid.tolist() == [path == good for path in paths]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (b"<html>404</html>", "not a video"),
        (bytes(100_000), "not a video"),
        (np.random.default_rng(0).bytes(100_000), "not a video"),
    ],
    ids=["empty", "html", "zeros", "noise"],
)
def test_what_is_not_a_video_is_named(tmp_path, contents, cause):
    path = tmp_path / "a.mp4"
    path.write_bytes(contents)
    with refusal(path, cause):
        fl.video.Reader(path)


def test_an_audio_file_is_named(tmp_path):
    path = write_audio(tmp_path / "a.mp4")
    with refusal(path, "no video stream, only audio"):
        fl.video.Reader(path)


def test_frames_past_the_size_limit_are_refused(tmp_path):
    path = tmp_path / "a.y4m"
    path.write_bytes(b"YUV4MPEG2 W9000 H9000 F25:1 C420\nFRAME\n" + bytes(100))
    with refusal(path, "9000x9000, past the limit"):
        fl.video.Reader(path)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_bytes_after_the_end_do_no_harm(tmp_path, name):
    data = write_video(tmp_path / name).read_bytes()
    assert number_in(fl.video.Reader(data + b"a camera's own trailer")[39]) == 39


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_damage_anywhere_gives_frames_or_a_sample_error(tmp_path, name):
    whole = np.frombuffer(write_video(tmp_path / name, 16).read_bytes(), np.uint8)
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(40):
        data = whole.copy()
        data[rng.integers(len(data), size=20)] = rng.integers(256, size=20)
        try:
            reader = fl.video.Reader(data.tobytes())
            outcomes.add(len(reader.get_batch([0, len(reader) // 2, -1])))
        except fl.SampleError:
            outcomes.add("refused")
    assert 3 in outcomes


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_storage_that_fails_during_a_scan_is_not_taken_for_a_short_or_bad_video(tmp_path, monkeypatch, name):
    def noise(number):
        return np.random.default_rng(number).integers(256, size=(128, 128, 3), dtype=np.uint8)

    def failing(file, start, stop):
        if start <= file.size // 2 < stop:
            raise fl.SourceError("the server is down")
        return read_range(file, start, stop)

    path = write_video(tmp_path / name, 30, draw=noise, options={"qp": "0", "preset": "ultrafast"})
    with monkeypatch.context() as patch, pytest.raises(fl.SourceError, match="the server is down"):
        patch.setattr("feedline.storage._media._fetch", failing)
        patch.setattr("feedline.storage._media._LARGEST_READ", 1000)  # as if the file were too long for one request
        fl.video.Reader(path)
    assert len(fl.video.Reader(path)) == 30


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """A good video, in the current folder and on a loopback server that lists the requests that it gets."""
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.ts")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/other.ts", requests
        server.shutdown()


POINTERS = {
    "a.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n",
    "a.mp4": "ffconcat version 1.0\nfile '{}'\n",
    "a.mpd": '<?xml version="1.0"?><MPD profiles="urn:mpeg:dash:profile:isoff-live:2011"><BaseURL>{}</BaseURL></MPD>',
}


@pytest.mark.parametrize("name", POINTERS)
def test_playlists_are_refused_and_not_followed(tmp_path, elsewhere, monkeypatch, name):
    url, requests = elsewhere
    path = tmp_path / name
    for target in (url, "other.ts"):
        path.write_text(POINTERS[name].format(target))
        with refusal(path, "points elsewhere"):
            fl.video.Reader(path)
        # That message comes from a look at the first bytes, but the refusal must not rest on it.
        with monkeypatch.context() as patch, refusal(path, "not a video in a format"):
            patch.setattr("feedline.video._scan.check_whole", lambda media: None)
            fl.video.Reader(path)
    assert requests == []


def test_a_quicktime_reference_movie_is_refused_and_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = bytearray(write_video(tmp_path / "other.mov").read_bytes())
    # An alias record that names other.mov, in the same folder, replaces the entry that says "this file".
    alias = bytearray(150)
    alias[130:134] = b"\0\1\0\1"
    alias += b"\0\2\0\x0a/other.mov\xff\xff\0\0"
    entry = (12 + len(alias)).to_bytes(4) + b"alis" + bytes(4) + alias
    at = data.rindex(b"dref") + 12
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        size = data.rindex(box) - 4
        data[size : size + 4] = (int.from_bytes(data[size : size + 4]) + len(alias)).to_bytes(4)
    path = tmp_path / "reference.mov"
    path.write_bytes(data[:at] + entry + data[at + 12 :])
    with refusal(path, "points to other files"):
        fl.video.Reader(path)


def test_without_pyav_the_first_use_says_how_to_install_it():
    script = """
import sys
sys.modules["av"] = None
import feedline as fl, feedline.video
for use in (lambda: fl.video.Reader(b"x"), lambda: fl.video.Clip(4)):
    try:
        use()
    except fl.ConfigError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.count("pip install av") == 2
