"""Bytes as text, in the encoding that the standard library detects."""

import json

_MARKED = {"utf-8-sig": ["utf-8"], "utf-16": ["utf-16-le", "utf-16-be"], "utf-32": ["utf-32-le", "utf-32-be"]}


def decode_text(data: bytes) -> str:
    """Free-form text, which may hold zero bytes of its own: UTF-8, unless a byte-order mark says otherwise."""
    encoding = json.detect_encoding(data)
    return data.decode(encoding if encoding in _MARKED else "utf-8")


def table_encoding(head: bytes) -> tuple[str, int]:
    """An encoding in which any row of a text table decodes by itself, and the size of the file's byte-order mark."""
    for encoding in _MARKED.get(json.detect_encoding(head), ()):
        if head.startswith(mark := "\ufeff".encode(encoding)):
            return encoding, len(mark)
    # Without a mark, detection relies on an ASCII character at the start, which a CSV header need not have. So it is
    # shown the first character with a zero byte, and is believed if that was no stray zero in UTF-8 text.
    encoding = json.detect_encoding(head[max(head.find(0, 0, 16), 0) // 2 * 2 :])
    start = head[:16].decode(encoding, "replace")
    is_wide = encoding not in _MARKED and "\0" not in start and len(start.encode("latin-1", "ignore")) > 1
    return encoding if is_wide else "utf-8", 0
