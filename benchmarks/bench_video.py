"""Training clips, clips by time, and the frames of robot datasets.

Clips are 16 frames from 256p H.264, with a random resized crop to 224 and a flip: at stride 4 from a 10-second video,
and at 8 fps from a 10-second segment of a 5-minute one. The footage is real if FEEDLINE_TEST_MEDIA has it, and
otherwise made from photos.

A robot's sample is two frames, 0.1 s apart, from one of two 200 MB files of 640x480 with a key frame every 2, encoded
as LeRobot does. feedline opens a `Reader` for each sample, and torchcodec keeps its decoders.

The peers run under torch's DataLoader with one worker a core, each decoding on one thread, and torchcodec in its
faster, approximate seek mode. Every side gives uint8 tensors. torchcodec needs FFmpeg's shared libraries.
"""

import dataclasses
import functools
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import CORES, Options, Side, compare, isolated, throughput
from benchmarks.photos import photo_folder
from benchmarks.turns import compare_in_turns, count_in_turns

FRAMES, STRIDE, SIZE, BATCH = 16, 4, 224, 2
SPAN = (FRAMES - 1) * STRIDE + 1
HEIGHT, WIDTH, LENGTH = 256, 340, 300
COPIES, INDEXED = 3000, 32  # links to a few files; each is a video of its own to every side
FPS, SEGMENT_SECONDS, SEGMENTS = 8, 10, 29
ROBOT_CODECS = {
    "H.264": ("libx264", {"g": "2", "crf": "30"}),
    "AV1": ("libsvtav1", {"g": "2", "crf": "30", "preset": "12"}),
}
ROBOT_BYTES, ROBOT_BATCH, ROBOT_TOLERANCE = 200e6, 8, 1e-4


def _film(photo: Path, target: Path, codec="libx264", options=None, height=HEIGHT, width=WIDTH, length=LENGTH) -> None:
    """A hand-held camera over a photo, with sensor noise. x264's defaults are those of Kinetics copies."""
    import av
    from PIL import Image

    rng = np.random.default_rng(0)
    scene = Image.open(photo).convert("RGB").resize((2 * width, 2 * height))
    with av.open(str(target), "w") as container:
        stream = container.add_stream(codec, 30, options=options, width=width, height=height, pix_fmt="yuv420p")
        stream.codec_context.thread_type = "FRAME"  # PyAV's default would cut each frame into slices
        for time in range(length):
            zoom = 1.3 + 0.2 * np.sin(time / 40)
            left, top = 80 + 70 * np.sin(time / 23) + rng.normal(), 60 + 50 * np.cos(time / 31) + rng.normal()
            view = scene.resize((width, height), box=(left, top, left + zoom * width, top + zoom * height))
            pixels = np.asarray(view) + rng.integers(-4, 5, (height, width, 1))
            frame = av.VideoFrame.from_ndarray(pixels.clip(0, 255).astype(np.uint8), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _folder(options: Options, name: str, originals, write) -> str:
    folder = Path(options.scratch, name)
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        originals = originals()
        for number in range(COPIES):
            if number < len(originals):
                write(originals[number], partial / f"{number}.mp4")
            else:
                os.link(partial / f"{number % len(originals)}.mp4", partial / f"{number}.mp4")
        partial.rename(folder)
    return str(folder)


def _loader(folder: str, count: int, size: int = SIZE, frames: int = FRAMES, **settings):
    import feedline as fl

    clip = fl.video.Clip(frames, stride=STRIDE, size=size, crop="random_resized", flip=True)
    videos = fl.read_videos(folder).select(slice(count)).shuffle().repeat().map(clip, field="video")
    return fl.Loader(videos, BATCH, **settings)


def with_feedline(options: Options, folder: str, indexed: bool) -> dict[str, float]:
    import feedline as fl

    with tempfile.TemporaryDirectory() as cache:
        os.environ["FEEDLINE_CACHE"] = cache
        for path in fl.read_videos(folder).column("video")[: INDEXED * indexed]:
            fl.video.Reader(path)  # as `feedline index` or an earlier epoch would
        with _loader(folder, INDEXED if indexed else COPIES, output="torch") as loader:
            return throughput((len(batch["video"]) for batch in loader), options.seconds)


class PeerClips:
    def __init__(self, folder: str, peer: str) -> None:
        from torchvision.transforms import v2

        self.paths, self.decode = sorted(map(str, Path(folder).iterdir())), getattr(self, peer)
        self.augment = v2.Compose([v2.RandomResizedCrop(SIZE, antialias=True), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int):
        return self.augment(self.decode(self.paths[index % len(self.paths)]))

    @staticmethod
    def _indices(count: int) -> list[int]:
        import torch

        start = int(torch.randint(count - SPAN + 1, ()))
        return list(range(start, start + SPAN, STRIDE))

    def torchcodec(self, path: str):
        from torchcodec.decoders import VideoDecoder

        decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
        return decoder.get_frames_at(self._indices(len(decoder))).data

    def decord(self, path: str):
        import decord

        decord.bridge.set_bridge("torch")
        reader = decord.VideoReader(path, num_threads=1)
        return reader.get_batch(self._indices(len(reader))).permute(0, 3, 1, 2)


def with_peer(options: Options, folder: str, peer: str) -> dict[str, float]:
    import torch

    __import__(peer)
    loader = torch.utils.data.DataLoader(PeerClips(folder, peer), BATCH, shuffle=True, num_workers=CORES)
    return throughput(map(len, loader), options.seconds)


def memory_growth(options: Options, folder: str) -> dict[str, float]:
    with _loader(folder, INDEXED, size=32, frames=2) as loader:
        batches, figures = iter(loader), {}
        for name, clips in (("mb_after_500", 500), ("mb_after_5000", 4500)):
            for _ in itertools.islice(batches, clips // BATCH):
                pass
            # Resident size, since proportional size moves with whatever else on the machine maps the same libraries.
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            figures[name] = sum(process.memory_info().rss for process in family) / 1e6
        return figures


def _first_frames(source: Path, target: Path) -> None:
    import av

    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in itertools.islice(old.demux(video=0), 5):
            packet.stream = stream
            new.mux(packet)


def _looped(source: Path, target: Path, times: int) -> None:
    import av

    with av.open(str(target.with_suffix(".partial")), "w", format="mp4") as new:
        stream = None
        for loop in range(times):
            with av.open(str(source)) as old:
                stream = stream or new.add_stream_from_template(old.streams.video[0], opaque=True)
                shift = loop * old.streams.video[0].duration
                for packet in old.demux(video=0):
                    if packet.size:
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        new.mux(packet)
    target.with_suffix(".partial").rename(target)


def segments_with_feedline(options: Options, path: str, counter: str) -> dict[str, float]:
    import feedline as fl

    starts = range(0, SEGMENTS * SEGMENT_SECONDS, SEGMENT_SECONDS)
    segments = fl.from_sequence([{"path": path, "start": start, "end": start + SEGMENT_SECONDS} for start in starts])
    clip = fl.video.Clip(FRAMES, fps=FPS, size=SIZE, crop="random_resized", flip=True)
    with fl.Loader(segments.shuffle().repeat().map(clip), BATCH, output="torch") as loader:
        return count_in_turns(map(len, loader), counter, warm_up=1)


@functools.cache
def _kept_decoder(path: str, layout: str):
    from torchcodec.decoders import VideoDecoder

    return VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1, dimension_order=layout)


class PeerSegments(PeerClips):
    def torchcodec(self, path: str):
        import torch

        start = int(torch.randint(SEGMENTS, ())) * SEGMENT_SECONDS
        start += float(torch.rand(())) * (SEGMENT_SECONDS - (FRAMES - 1) / FPS)
        return _kept_decoder(path, "NCHW").get_frames_played_at([start + step / FPS for step in range(FRAMES)]).data


def segments_with_peer(options: Options, path: str, counter: str) -> dict[str, float]:
    import torch

    clips = PeerSegments(os.path.dirname(path), "torchcodec")
    return count_in_turns(map(len, torch.utils.data.DataLoader(clips, BATCH, num_workers=CORES)), counter, warm_up=1)


class RobotFrames:
    def __init__(self, paths: list[str], frames: int, side: str) -> None:
        self.paths, self.frames, self.read = paths, frames, getattr(self, side)

    def __len__(self) -> int:
        return len(self.paths) * self.frames

    def __getitem__(self, index: int):
        camera, row = divmod(index, self.frames)
        return self.read(self.paths[camera], (np.array([max(row - 3, 0), row]) / 30).astype(np.float32).tolist())

    @staticmethod
    def feedline(path: str, times: list[float]):
        import feedline as fl

        return fl.video.Reader(path).at(times, tolerance=ROBOT_TOLERANCE)

    @staticmethod
    def torchcodec(path: str, times: list[float]):
        return _kept_decoder(path, "NHWC").get_frames_at([round(time * 30) for time in times]).data


def robot(options: Options, paths: list[str], frames: int, side: str, loaded: bool, counter: str) -> dict[str, float]:
    import torch

    import feedline as fl

    samples = RobotFrames(paths, frames, side)
    if not loaded:
        counts = (len(samples[index]) // 2 for index in np.random.default_rng(0).integers(len(samples), size=10**6))
        return count_in_turns(counts, counter, warm_up=0.5)
    if side == "feedline":
        with fl.Loader(fl.from_sequence(samples).shuffle().repeat(), ROBOT_BATCH, output="torch") as loader:
            return count_in_turns(map(len, loader), counter, warm_up=2)
    order = torch.utils.data.RandomSampler(samples, replacement=True, num_samples=10**8)
    loader = torch.utils.data.DataLoader(samples, ROBOT_BATCH, sampler=order, num_workers=CORES)
    return count_in_turns(map(len, loader), counter, warm_up=2)


def check_robot_frames(options: Options, paths: list[str]) -> dict[str, float]:
    import feedline as fl

    frames = min(len(fl.video.Reader(path)) for path in paths)
    ours, theirs = (RobotFrames(paths, frames, side) for side in ("feedline", "torchcodec"))
    for index in np.random.default_rng(0).integers(len(ours), size=20):
        np.testing.assert_array_equal(ours[index], theirs[index])
    return {"frames": frames}


def _compare_robots(options: Options, name: str, photos: list[Path]) -> None:
    titles = {True: f"robot frames, {name}, in a loader", False: f"robot frames, {name}, on one thread"}
    if not any(map(options.wants, titles.values())):
        return
    paths = [Path(options.scratch, f"robot-{name}-{camera}.mp4") for camera in range(2)]
    for photo, path in zip(photos, paths, strict=False):
        if not path.exists():
            _film(photo, short := path.with_suffix(".short.mp4"), *ROBOT_CODECS[name], 480, 640, 120)
            _looped(short, path, round(ROBOT_BYTES / short.stat().st_size))
    files = {"paths": list(map(str, paths))}
    files |= isolated(Side(check_robot_frames, files), options)
    for loaded, title in titles.items():
        sides = {side: (robot, files | {"side": side, "loaded": loaded}) for side in ("feedline", "torchcodec")}
        compare_in_turns(title, options, sides, "samples/s")


def run(options: Options) -> None:
    def photos() -> list[Path]:
        return sorted(path for path in Path(photo_folder(options)).rglob("*") if path.is_file())[:4]

    real = Path(os.environ.get("FEEDLINE_TEST_MEDIA", ""), "videos", "mmaction2_test.mp4")
    footage, originals, write = ("real", lambda: [real], shutil.copyfile) if real.exists() else ("made", photos, _film)
    folder = _folder(options, f"videos-{footage}", originals, write)
    sides = {"feedline": (with_feedline, {"folder": folder, "indexed": True})}
    for peer in ("torchcodec", "decord"):
        sides[f"DataLoader + {peer}"] = (with_peer, {"folder": folder, "peer": peer})
    sides["feedline, indexing as it goes"] = (with_feedline, {"folder": folder, "indexed": False})
    compare(f"video clips, {footage} footage", options, sides, unit="clips/s")

    long = Path(options.scratch, f"videos-{footage}-long", "0.mp4")
    if not long.exists():
        long.parent.mkdir(exist_ok=True)
        _looped(Path(folder, "0.mp4"), long, SEGMENTS + 1)
    sides = {
        "feedline": (segments_with_feedline, {"path": str(long)}),
        "DataLoader + torchcodec": (segments_with_peer, {"path": str(long)}),
    }
    compare_in_turns(f"clips by time from segments, {footage} footage", options, sides, "clips/s")
    for name in ROBOT_CODECS:
        _compare_robots(options, name, photos())

    short = _folder(options, f"videos-{footage}-short", lambda: [Path(folder, "0.mp4")], _first_frames)
    once = dataclasses.replace(options, rounds=1)
    compare("video memory over 5,000 short clips", once, {"feedline": (memory_growth, {"folder": short})})
