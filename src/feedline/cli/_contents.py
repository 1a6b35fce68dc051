"""Decodes the files in samples, and says which of them it could not judge."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.cli._audio import decode_audio
from feedline.cli._media_fields import MediaFields, bytes_of
from feedline.cli._media_kinds import needs_a_plugin
from feedline.errors import ConfigError, SampleError
from feedline.image import Decode
from feedline.image._cautions import LATER_FRAMES
from feedline.storage._file import File
from feedline.storage._media import Media, contents_of
from feedline.storage._read import read_all
from feedline.video._cautions import DOUBT, FAULTS, warn_of_findings
from feedline.video._decoder import FrameCursor
from feedline.video._pixels import to_rgb
from feedline.video._scan import index_of
from feedline.workers._context import collect_notes, current


def decode_contents(media: MediaFields, samples: Sequence[Any]) -> list[str]:
    """Raises for a bad file. Returns descriptions of those that were not checked."""
    images, unchecked = [], []
    for item in (item for sample in samples for item in media.files(sample)):
        field = media.stored_name(item.field)
        if item.kind == "images":
            images.append(_image_at(item.value) if isinstance(item.value, str) else item.value)
        elif item.kind == "videos":
            _decode_video(item.value)
        elif item.kind == "audio" and item.value is not None:
            try:
                decode_audio(item.value)
            except ConfigError as error:
                unchecked.append(f"audio in the field {field}. {error}")
        elif item.value is not None:
            unchecked.append(_describe(item.value, field))
    return list(dict.fromkeys(unchecked + (_decode_images(images) if images else [])))


def _decode_images(images: list[Any]) -> list[str]:
    try:
        with collect_notes() as notes:
            Decode(8, seek_index=False).apply(images, np.zeros(len(images), np.uint64))
    except SampleError as error:
        if "max_pixels=" not in str(error):  # a program can raise that limit
            raise
        if len(images) > 1:
            return [line for image in images for line in _decode_images([image])]
        return ["images with more pixels than Decode's default max_pixels"]
    for topic, message in notes.items():
        current().warn(topic, message)
    return ["the later frames or pages of images that have several"] * (LATER_FRAMES in notes)


def _describe(value: Any, field: str) -> str:
    if needs_a_plugin(bytes_of(value) or b""):
        return f"HEIC images in the field {field}, which need a Pillow plugin"
    return f"the contents of files in the field {field}, which are no images, videos or audio that feedline knows"


def _image_at(path: str) -> bytes:
    file = contents_of(path, "video")
    assert isinstance(file, File)
    return read_all(file)


def _decode_video(value: Any) -> None:
    video = contents_of(value, "video")
    index, media = index_of(video), Media(video)
    with collect_notes() as notes, contextlib.closing(FrameCursor(media, index)) as cursor:
        warn_of_findings(media, index)
        for number, frame in enumerate(cursor.read(range(len(index.frames)), once=True)):
            if number == 0:
                to_rgb(frame, media, index)
    for topic, message in notes.items():
        if topic in FAULTS:
            raise SampleError(message)
        current().warn(message if topic == DOUBT else topic, message)  # each doubtful file is named
