"""`feedline index`: builds ahead what a first epoch would otherwise build."""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.cli._media_fields import MediaFields, bytes_of
from feedline.cli._sweep import Problem, add_worker_arguments, sweep, use_indexing_backend
from feedline.cli._target import Target, add_dataset_arguments
from feedline.cli._text import format_count, format_size, say
from feedline.dataset._dataset import Dataset
from feedline.errors import ConfigError
from feedline.image import _seek
from feedline.storage._media import contents_of
from feedline.video._scan import adopt, cache_key, index_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser)
    add_worker_arguments(parser)
    parser.add_argument("--jpeg", action="store_true", help="also build the JPEG seek index, in this machine's cache")


def run(args: argparse.Namespace) -> int:
    target = Target(args)
    with use_indexing_backend(args):
        dataset = target.open()
    say(f"indexed {format_count(len(dataset), 'sample')} ({target.format})")
    media = MediaFields(dataset, target)
    if args.jpeg and "images" not in media.kinds:
        raise ConfigError("--jpeg found no images in the first samples; for a manifest, give --path-field and --root")
    for name in media.unfollowed:
        say(f"not indexed: the files in the field {name}; give --path-field {name} and --root")
    failed = _index_videos(dataset, media, args) if "videos" in media.kinds else 0
    failed += _index_jpegs(dataset, media, args) if args.jpeg else 0
    return 1 if failed else 0


def _index_videos(dataset: Dataset, media: MediaFields, args: argparse.Namespace) -> int:
    work = functools.partial(_video_indexes, media)
    videos = frames = failed = 0
    backend = args.backend or "process"
    for result in sweep(dataset, media, work, label="indexing videos", backend=backend, workers=args.workers):
        if isinstance(result, Problem):
            say(result.message)
            failed += result.samples
        else:
            key, index = result
            adopt(key, index)  # the worker's cache may be on another machine
            videos, frames = videos + 1, frames + len(index.frames)
    say(
        f"indexed {format_count(videos, 'video')} of {format_count(frames, 'frame')}"
        + f"; {failed:,} failed" * bool(failed)
    )
    return failed


def _video_indexes(media: MediaFields, samples: Sequence[Any]) -> list[Any]:
    videos = [
        contents_of(value, "video") for sample in samples for _, kind, value in media.of(sample) if kind == "videos"
    ]
    return [(cache_key(video), index_of(video)) for video in videos]


def _index_jpegs(dataset: Dataset, media: MediaFields, args: argparse.Namespace) -> int:
    work = functools.partial(_seek_entries, media)
    sums, failed = np.zeros(len(_seek.BuildCounts._fields), np.int64), 0
    # Entries serve only the machine that holds them, so they are built here whatever the backend.
    for result in sweep(dataset, media, work, label="indexing JPEGs", backend="thread", workers=args.workers):
        if isinstance(result, Problem):
            say(result.message)
            failed += result.samples
        else:
            sums += result
    built = _seek.BuildCounts(*sums.tolist())
    say(
        f"JPEG seek index: {built.added:,} added ({format_size(built.bytes)}), {built.present:,} there already, "
        f"{built.skipped:,} skipped"
    )
    if built.skipped and not _seek.has_room():
        say("the cache is full; raise FEEDLINE_CACHE_SIZE and run this again to index the rest")
    return failed


def _seek_entries(media: MediaFields, samples: Sequence[Any]) -> list[Any]:
    images = [bytes_of(value) or b"" for sample in samples for _, kind, value in media.of(sample) if kind == "images"]
    return [_seek.build_entries(images)]
