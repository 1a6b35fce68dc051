"""Reads what a container and its stream say about how the frames are to be shown."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.image._colour import unusual_profile, unusual_space
from feedline.storage._media import Media
from feedline.video._crop import declared_crop
from feedline.video._index import Display

_INTERLACED_ORDERS = range(2, 6)
_PACKED_VIEWS = range(1, 8)  # of FFmpeg's AVStereo3DType; the others have one view in a frame
_MOST_STRETCH = 0.01  # scaling to an even size leaves about this much
_MOST_DEGREES = 1


def demuxer_of(container: Any) -> str:
    return str(container.format.name.partition(",")[0])


def video_streams(container: Any) -> list[Any]:
    """Less cover art and chapter thumbnails."""
    return [stream for stream in container.streams.video if not stream.disposition & stream.disposition.attached_pic]


def read_display(media: Media, container: Any, stream: Any, first_frame: Any) -> Display:
    frame, streams = first_frame, video_streams(container)
    side = frame.side_data
    stretch = stream.sample_aspect_ratio or 1
    findings = {
        "colours": _colours(frame, side),
        "stretch": abs(stretch - 1) > _MOST_STRETCH and f"{stretch.numerator}:{stretch.denominator}",
        "tilt": "DISPLAYMATRIX" in side and _tilt(side["DISPLAYMATRIX"]),
        "interlaced": frame.interlaced_frame or stream.codec_context.field_order in _INTERLACED_ORDERS,
        "stereo": "STEREO3D" in side and np.frombuffer(side["STEREO3D"], np.int32, 1)[0] in _PACKED_VIEWS,
        "spherical": "SPHERICAL" in side,
        "alpha": _is_transparent(stream, frame),
        "streams": len(streams) > 1 and f"{len(streams)} video streams, of which only stream {stream.index} is read",
    }
    crop = declared_crop(media, demuxer_of(container), streams.index(stream), frame.height, frame.width)
    return Display(crop, {topic: found if isinstance(found, str) else "" for topic, found in findings.items() if found})


def _colours(frame: Any, side: Mapping[str, Any]) -> str | None:
    if space := unusual_space(frame.color_primaries, frame.color_trc):
        return space
    if "DOVI_METADATA" in side and frame.color_trc == 2:  # with no transfer named, there is no plain base layer
        return "HDR (Dolby Vision)"
    return unusual_profile(bytes(side["ICC_PROFILE"])) if "ICC_PROFILE" in side else None


def _tilt(matrix: Any) -> str | None:
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    degrees = math.degrees(math.atan2(b / (math.hypot(b, d) or 1), a / (math.hypot(a, c) or 1)))
    return f"{degrees:.0f}" if abs((degrees + 45) % 90 - 45) > _MOST_DEGREES else None


def _is_transparent(stream: Any, frame: Any) -> bool:
    # WebM keeps alpha beside the frames, where FFmpeg's own decoders do not look.
    if any(name.lower() == "alpha_mode" and value == "1" for name, value in stream.metadata.items()):
        return True
    if not frame.format.has_palette and not any(component.is_alpha for component in frame.format.components):
        return False
    return bool(frame.reformat(format="rgba", threads=1).to_ndarray()[..., 3].min() < 250)
