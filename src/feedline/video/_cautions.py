"""Warns where the frames are not what a player would show."""

import collections

from feedline.storage._media import Media
from feedline.video._index import VideoIndex
from feedline.workers._context import current

_REPLACE = "replace the file, or leave it out"
_MESSAGES = {
    "colours": (
        "has its colours in {}, and its levels come as stored, with no tone mapping, so they are wrong as sRGB; "
        "convert it with FFmpeg 8 or later: "
        "`ffmpeg -i IN -vf scale=out_transfer=bt709:out_primaries=bt709:out_color_matrix=bt709 OUT`"
    ),
    "stretch": (
        "has pixels that are not square (aspect ratio {}), and its frames come as stored, so they look stretched; "
        "convert it with `ffmpeg -i IN -vf 'scale=2*round(iw*sar/2):ih,setsar=1' OUT`"
    ),
    "tilt": (
        "is to be shown rotated by {} degrees, and is turned only to the nearest quarter; "
        "`ffmpeg -i IN OUT` rotates it for good"
    ),
    "interlaced": (
        "is interlaced, and each frame comes with both of its fields, so motion looks combed; "
        "convert it with `ffmpeg -i IN -vf bwdif=mode=send_frame OUT`"
    ),
    "stereo": (
        "is stereo 3D, and its frames come with both views; "
        "`ffmpeg -i IN -vf stereo3d=sbsl:ml,sidedata=delete,setsar=1 OUT.mp4` keeps the left of two side by side"
    ),
    "spherical": (
        "is spherical, and its frames come in their stored projection; "
        "`ffmpeg -i IN -vf v360=e:flat,sidedata=delete OUT.mp4` makes a flat view of an equirectangular one"
    ),
    "alpha": (
        "has an alpha channel, which is dropped, so transparent parts show whatever colour is stored there; "
        "if that matters, export it on a background"
    ),
    "streams": "has {}; `ffmpeg -i IN -map 0:N -c copy OUT` puts stream N in a file of its own",
    "size": (
        "changes size in mid-stream ({}), and all frames are scaled to the first one's size; "
        "if that distorts them, split the file there"
    ),
    "cut": "is truncated: {}, so it reads as a shorter video; " + _REPLACE,
    "unfinished": "may be truncated: {}; if it is whole, `ffmpeg -i IN OUT.mp4` writes it anew",
    "damaged": "is damaged: FFmpeg had to make up part of a frame; " + _REPLACE,
}
# The findings that make a file a bad one, and the one that leaves it in doubt.
FAULTS = ("video cut", "video damaged")
DOUBT = "video unfinished"

# Outside a loader Python shows each different message, so naming every file of a dataset would flood the log.
_MOST_NAMED = 32
_named: collections.defaultdict[str, set[str]] = collections.defaultdict(set)


def warn_of_findings(media: Media, index: VideoIndex) -> None:
    for topic, detail in index.display.findings.items():
        caution(media, topic, detail)


def caution(media: Media, topic: str, detail: str = "") -> None:
    context, name = current(), media.name
    if context.notes is None:
        if len(_named[topic]) < _MOST_NAMED:
            _named[topic].add(name)
        if name not in _named[topic]:
            name = "yet another video"
    context.warn(f"video {topic}", f"{name} {_MESSAGES[topic].format(detail)}")
