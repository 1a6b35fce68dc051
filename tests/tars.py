"""Small tar shards for tests."""

import io
import random
import tarfile

import feedline as fl
from feedline.storage._store import local_store


def write_tar(path, members, **options):
    """`members` maps names to bytes, or to a link's type and target."""
    with tarfile.open(path, "w", **options) as archive:
        for name, value in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            if isinstance(value, bytes):
                info.size = len(value)
                archive.addfile(info, io.BytesIO(value))
            else:
                info.type, info.linkname = value
                archive.addfile(info)
    return path


def numbered(count, *, first=0, size=100):
    members = {}
    for number in range(first, first + count):
        members[f"{number:05}.bin"] = random.Random(number).randbytes(size)
        members[f"{number:05}.cls"] = b"%d" % number
    return members


def indexed_elsewhere(paths, **options):
    """A dataset that has its index, and none of the blocks that were fetched to build it."""
    data = fl.read_tar(paths, **options)
    for name in local_store().entries()[0]:
        if not name.endswith((".tar1", ".tars1", ".codec1")):
            local_store().remove(name)
    return data


def rows(data):
    return [data[index] for index in range(len(data))]
