"""Tells formats apart by their first bytes, so that a file given to the wrong reader is named for what it is."""

from feedline.errors import SourceError
from feedline.storage._file import LFS_MAGIC, File, lfs_message
from feedline.storage._read import read_once

_SIGNATURES = {
    b"PAR1": ("parquet", "is a Parquet file; use fl.read_parquet"),
    b"ARROW1": ("arrow", "is an Arrow file; use fl.read_arrow"),
    b"\xff\xff\xff\xff": ("arrow", "is an Arrow stream; use fl.read_arrow"),
    b"PARE": ("other", "is an encrypted Parquet file; save a decrypted copy"),
    b"FEA1": ("other", "is a Feather version 1 file; save it as version 2"),
    b"PK\x03\x04": ("other", "is a zip archive or an Excel workbook; name it .zip, or save the sheet as CSV"),
    b"\xd0\xcf\x11\xe0": ("other", "is an Excel workbook; save the sheet as CSV"),
    b"<!DOCTYPE html": ("other", "is a web page; download the raw file instead"),
    b"<!doctype html": ("other", "is a web page; download the raw file instead"),
}


def read_head(file: File, expected: str) -> bytes:
    """The file's first bytes, unless they show it to be of another format."""
    return check_head(file, read_once(file, [0], [min(file.size, 512)])[0] if file.size else b"", expected)


def check_head(file: File, head: bytes, expected: str) -> bytes:
    if head.startswith(LFS_MAGIC):
        raise SourceError(lfs_message(file))
    if head[257:263] in (b"ustar\x00", b"ustar "):
        raise SourceError(
            f"{file} is a tar archive; unpack it, or if each member is part of one sample, use fl.read_tar"
        )
    for signature, (name, advice) in _SIGNATURES.items():
        if name != expected and head.startswith(signature):
            raise SourceError(f"{file} {advice}")
    return head
