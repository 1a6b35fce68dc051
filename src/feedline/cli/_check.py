"""`feedline check`: reads every sample, decodes its images and videos, and lists what fails."""

import argparse
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.cli._media_fields import MediaFields
from feedline.cli._sweep import add_worker_arguments, sweep, use_indexing_backend
from feedline.cli._target import Target, add_dataset_arguments
from feedline.cli._text import format_count, say
from feedline.dataset._dataset import Dataset
from feedline.errors import SampleError, SourceError
from feedline.image import Decode
from feedline.video._decoder import FrameCursor
from feedline.video._media import Media, as_video
from feedline.video._scan import index_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser)
    add_worker_arguments(parser)


def run(args: argparse.Namespace) -> int:
    target = Target(args)
    with use_indexing_backend(args):
        datasets, faults = _open_what_opens(target)
    for fault in faults:
        say(fault)
    total = bad = 0
    unchecked = target.left_out()
    for dataset in datasets:
        media = MediaFields(dataset, target)
        work = functools.partial(_decode, media)
        # In processes, a sample that crashes a decoder is one more line of the list.
        backend = args.backend or "process"
        for problem in sweep(dataset, media, work, label="checking", backend=backend, workers=args.workers):
            say(problem.message)
            bad += problem.samples
        total += len(dataset)
        unchecked += [
            f"the files in the field {name}; give --path-field {name} and --root" for name in media.unfollowed
        ]
    for line in dict.fromkeys(unchecked):
        say(f"not checked: {line}")
    unopened = f"; {format_count(len(faults), 'fault')} in the files as a whole" if faults else ""
    say(f"checked {format_count(total, 'sample')}: {f'{bad:,}' if bad else 'none'} unreadable{unopened}")
    return 1 if bad or faults else 0


def _open_what_opens(target: Target) -> tuple[list[Dataset], list[str]]:
    """One broken shard must not hide the faults of the others."""
    try:
        return [target.open()], []
    except (SampleError, SourceError) as error:
        if target.is_media or target.format == "hf":
            raise
        whole = str(error)
    sound, faults = [], []
    for file in target.files():
        try:
            target.open([file])
            sound.append(file)
        except (SampleError, SourceError) as error:
            faults.append(str(error))
    try:
        return [target.open(sound)] if sound else [], faults or [whole]
    except SourceError as error:  # each is sound, but they disagree
        return [target.open([file]) for file in sound], [*faults, str(error)]


def _decode(media: MediaFields, samples: Sequence[Any]) -> list[Any]:
    images = []
    for sample in samples:
        for _, kind, value in media.of(sample):
            if kind == "images":
                images.append(value)
            else:
                _decode_video(value)
    if images:
        Decode(8, seek_index=False).apply(images, np.zeros(len(images), np.uint64))
    return []


def _decode_video(value: Any) -> None:
    video = as_video(value)
    index = index_of(video)
    with contextlib.closing(FrameCursor(Media(video), index)) as cursor:
        for _ in cursor.read(range(len(index.frames)), once=True):
            pass
