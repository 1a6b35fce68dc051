"""Makes small videos with each frame's number drawn in, and decodes them the plain way for comparison."""

import io
from fractions import Fraction

import numpy as np
import pytest

av = pytest.importorskip("av")

HEIGHT, WIDTH, BITS = 48, 64, 8
# Without `cpu-independent`, x264 on AVX-512 encodes the same frames differently each time.
X264 = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0:cpu-independent=1"
X265 = "log-level=none:pools=none:frame-threads=1:keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"


def picture(number, height=HEIGHT, width=WIDTH):
    """The top quarter spells `number` in binary; below it, coloured waves move."""
    y, x = np.mgrid[:height, :width]
    waves = [np.sin((x + 2 * number) / 7), np.sin((y - number) / 5), np.sin((x + y + 3 * number) / 9)]
    pixels = (128 + 90 * np.stack(waves, -1)).astype(np.uint8)
    pixels[: height // 4] = 255 * (number >> (np.arange(width) * BITS // width) & 1)[:, None]
    return pixels


def number_in(pixels):
    height, width, _ = pixels.shape
    cells = pixels[height // 8, (2 * np.arange(BITS) + 1) * width // (2 * BITS), 1]
    return int((cells > 127) @ (1 << np.arange(BITS)))


def write_video(path, count=40, *, codec="libx264", options=None, times=None, muxer=None, draw=picture, **settings):
    """`times` are in 25ths of a second. `settings` are attributes of the encoder; `matrix` is the display matrix."""
    defaults = {"libx264": {"x264-params": X264}, "libx265": {"x265-params": X265, "preset": "ultrafast"}}
    with av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, 25, options=options or defaults.get(codec, {}))
        stream.height, stream.width = draw(0).shape[:2]
        if "matrix" in settings:
            stream.set_display_matrix(settings.pop("matrix"))
        for name, value in {"pix_fmt": "yuv420p", "thread_count": 1, **settings}.items():
            setattr(stream.codec_context, name, value)
        for number, time in enumerate(range(count) if times is None else times):
            frame = av.VideoFrame.from_ndarray(draw(number), format="rgb24").reformat(
                format=stream.pix_fmt,
                dst_colorspace={1: "itu709", 9: "bt2020"}.get(settings.get("colorspace")),
                dst_color_range=settings.get("color_range"),
                threads=1,
            )
            frame.pts, frame.time_base = int(time), Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def remux(source, target, change=list, **settings):
    """Copies the packets that `change(list of packets)` returns. `settings` go into the new container."""
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for packet in change([packet for packet in old.demux(video=0) if packet.size]):
            packet.stream = stream
            new.mux(packet)
    return target


def write_audio(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), format="fltp", layout="mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def sequential(path):
    """Every frame in order, upright, by PyAV alone."""
    scaler = av.video.reformatter.VideoReformatter()
    with av.open(io.BytesIO(path.read_bytes())) as container:
        stream = container.streams.best("video")
        stream.codec_context.thread_count = 1
        for frame in container.decode(stream):
            yield np.rot90(scaler.reformat(frame, format="rgb24", threads=1).to_ndarray(), frame.rotation // 90)
