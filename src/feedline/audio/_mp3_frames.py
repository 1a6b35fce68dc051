"""Finds an MP3's frames, which alone tell how long it is and where a time lies."""

import array
import functools
import re
from typing import NamedTuple

from feedline.audio._recording import truncated
from feedline.storage._media import Media, bad_media

LONGEST_FRAME = 1441

_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}  # MPEG 1, 2 and 2.5
_KILOBITS_1 = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_KILOBITS_2 = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_SYNC = re.compile(rb"\xff(?=[\xe2\xe3\xf2\xf3\xfa\xfb])")  # of Layer III
_TRAILER = re.compile(rb"TAG|APETAGEX|LYRICSBEGIN")
_DECODER_DELAY = 529
_BLOCK = 2**22
_CHAIN = 4  # this many frames in a row are no accident


class FrameFormat(NamedTuple):
    """What all frames of a file have in common."""

    version: int
    rate_index: int
    channels: int

    @classmethod
    def of(cls, header: bytes | memoryview) -> "FrameFormat | None":
        if len(header) < 4 or not _SYNC.match(header) or header[2] >> 4 in (0, 15) or header[2] >> 2 & 3 == 3:
            return None
        return cls(header[1] >> 3 & 3, header[2] >> 2 & 3, 1 if header[3] >> 6 == 3 else 2)

    @property
    def rate(self) -> int:
        return _RATES[self.version][self.rate_index]

    @property
    def samples(self) -> int:
        return 1152 if self.version == 3 else 576

    @property
    def side_bytes(self) -> int:
        """The size of the side information, which follows the header and its optional checksum."""
        return ((9, 17), (17, 32))[self.version == 3][self.channels - 1]

    def size(self, header: bytes | bytearray | memoryview) -> int:
        return _frame_sizes(self)[bytes(header[:3])]

    def silent_frame(self, bit_rate_index: int) -> bytes:
        mode = 0xC0 if self.channels == 1 else 0
        header = bytes([0xFF, 0xE3 | self.version << 3, bit_rate_index << 4 | self.rate_index << 2, mode])
        return header.ljust(self.size(header), b"\0")


@functools.cache
def _frame_sizes(form: FrameFormat) -> dict[bytes, int]:
    """By the first three bytes of the header."""
    return {
        bytes([0xFF, 0xE2 | form.version << 3 | unprotected, index << 4 | form.rate_index << 2 | padding << 1 | own]): (
            form.samples * 125 * kilobits // form.rate + padding
        )
        for index, kilobits in enumerate(_KILOBITS_1 if form.version == 3 else _KILOBITS_2, 1)
        for unprotected in (0, 1)
        for padding in (0, 1)
        for own in (0, 1)
    }


def skip_tags(media: Media, at: int) -> int:
    """Where the ID3v2 tags that start at `at` end."""
    while len(head := bytes(media.read(at, 10))) == 10 and head.startswith(b"ID3"):
        at += 10 + 10 * bool(head[5] & 16) + functools.reduce(lambda size, byte: size << 7 | byte & 127, head[6:], 0)
    return at


def starts_frames(media: Media, at: int, *, may_end: bool = True) -> bool:
    """Whether several frames follow each other from there, or with `may_end`, as many as the file has room for."""
    if (form := FrameFormat.of(media.read(at, 4))) is None:
        return False
    for _ in range(_CHAIN - 1):
        at += form.size(media.read(at, 3))
        if at + 4 > media.size:
            return may_end or at == media.size
        if FrameFormat.of(media.read(at, 4)) != form:
            return False
    return True


def find_frames(media: Media, start: int) -> int | None:
    """Where the next run of frames starts, past whatever else lies there."""
    for base in range(start, media.size, _BLOCK):
        for match in _SYNC.finditer(bytes(media.read(base, _BLOCK + 1))):
            if starts_frames(media, base + match.start(), may_end=False):
                return base + match.start()
    return None


class FrameTable(NamedTuple):
    starts: "array.array[int]"  # of the frames that hold sound
    resumptions: list[int]  # the frames that have a tag before them
    skipped: int  # samples at the start that only the encoder and the decoder put there
    length: int


def scan_frames(media: Media, first: int, form: FrameFormat) -> FrameTable:
    starts, resumptions = array.array("q"), []
    tag = _read_tag(bytes(media.read(first, 200))[4 + form.side_bytes :])
    at, is_cut = _walk(media, first, form, starts), False
    while at < media.size:
        after = skip_tags(media, at)
        head = bytes(media.read(after, 16))
        is_cut = after == at and head.startswith(b"\xff") and (len(head) < 4 or FrameFormat.of(head) == form)
        if is_cut or (found := find_frames(media, after)) is None:
            break
        if FrameFormat.of(media.read(found, 4)) != form:
            raise bad_media(media, f"changes its sample rate or channels at byte {found:,}", "convert it to one format")
        if after == at and not _TRAILER.match(head):  # files that were joined have their tags between them
            raise bad_media(media, f"is damaged: bytes {at:,} to {found:,} are no MP3 frames")
        resumptions.append(len(starts) - (tag is not None))
        at = _walk(media, found, form, starts)
    if tag is not None:
        del starts[:1]
    count = len(starts)
    if tag is not None and count < tag.frames and (count < tag.frames - 1 or at - first < tag.size):
        raise truncated(media, count, tag.frames, "MP3 frames")
    if (is_cut or not count) and not (tag is not None and 0 < tag.frames == count):
        raise bad_media(media, f"is truncated: it ends inside an MP3 frame, after {count:,} whole ones")
    if tag is None or not tag.frames:
        return FrameTable(starts, resumptions, 0, count * form.samples)
    # Frames beyond the count belong to a file that was joined on, so the tag's padding is not at the end.
    end = min(tag.frames * form.samples + _DECODER_DELAY - tag.padding, count * form.samples)
    end, skipped = count * form.samples if count > tag.frames else end, tag.delay + _DECODER_DELAY
    return FrameTable(starts, resumptions, skipped, max(end - skipped, 0))


def _walk(media: Media, at: int, form: FrameFormat, starts: "array.array[int]") -> int:
    """Adds the whole frames that follow each other from `at`, and returns where they end."""
    size_of, is_mono = _frame_sizes(form).get, form.channels == 1
    while True:
        data, inside = bytes(media.read(at, _BLOCK)), 0
        stop = len(data)
        while (size := size_of(data[inside : inside + 3])) and inside + size <= stop:
            if (data[inside + 3] >= 0xC0) != is_mono:
                break
            starts.append(at + inside)
            inside += size
        if at + stop == media.size or inside < stop - LONGEST_FRAME or not inside:
            return at + inside
        at += inside


class XingTag(NamedTuple):
    """What an encoder notes in a first frame that holds no sound."""

    frames: int  # 0 if it does not say
    size: float
    delay: int
    padding: int


def _read_tag(data: bytes) -> XingTag | None:
    if not data.startswith((b"Xing", b"Info")):
        return None
    flags, at, fields = int.from_bytes(data[4:8]), 8, []
    for bit, width in enumerate((4, 4, 100, 4)):  # frames, bytes, a rough table of contents, quality
        width *= flags >> bit & 1
        fields.append(int.from_bytes(data[at : at + width]))
        at += width
    gaps = int.from_bytes(data[at + 21 : at + 24]) if any(data[at : at + 1]) else 0  # after the encoder's name
    return XingTag(fields[0], fields[1] or float("inf"), gaps >> 12, gaps & 0xFFF)
