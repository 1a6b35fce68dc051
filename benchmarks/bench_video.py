"""Training clips: 16 frames at stride 4 from 10-second 256p H.264, with a random resized crop to 224 and a flip.

The peers run under torch's DataLoader with one worker a core, each decoding on one thread, and torchcodec in its
faster, approximate seek mode. Every side gives uint8 TCHW tensors, antialiased. The footage is real if
FEEDLINE_TEST_MEDIA has it, and otherwise made from photos.
"""

import dataclasses
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import CORES, Options, compare, throughput
from benchmarks.photos import photo_folder

FRAMES, STRIDE, SIZE, BATCH = 16, 4, 224, 2
SPAN = (FRAMES - 1) * STRIDE + 1
HEIGHT, WIDTH, LENGTH = 256, 340, 300
COPIES, INDEXED = 3000, 32  # links to a few files; each is a video of its own to every side


def _film(photo: Path, target: Path) -> None:
    """A hand-held camera over a photo, with sensor noise, encoded with x264's defaults as Kinetics copies are."""
    import av
    from PIL import Image

    rng = np.random.default_rng(0)
    scene = Image.open(photo).convert("RGB").resize((2 * WIDTH, 2 * HEIGHT))
    with av.open(str(target), "w") as container:
        stream = container.add_stream("libx264", 30, width=WIDTH, height=HEIGHT, pix_fmt="yuv420p")
        stream.codec_context.thread_type = "FRAME"  # PyAV's default would cut each frame into slices
        for time in range(LENGTH):
            zoom = 1.3 + 0.2 * np.sin(time / 40)
            left, top = 80 + 70 * np.sin(time / 23) + rng.normal(), 60 + 50 * np.cos(time / 31) + rng.normal()
            view = scene.resize((WIDTH, HEIGHT), box=(left, top, left + zoom * WIDTH, top + zoom * HEIGHT))
            pixels = np.asarray(view) + rng.integers(-4, 5, (HEIGHT, WIDTH, 1))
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

    short = _folder(options, f"videos-{footage}-short", lambda: [Path(folder, "0.mp4")], _first_frames)
    once = dataclasses.replace(options, rounds=1)
    compare("video memory over 5,000 short clips", once, {"feedline": (memory_growth, {"folder": short})})
