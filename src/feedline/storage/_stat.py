"""What lies at a path or URL: its file, or `True` for a folder, or `False` for nothing."""

import os
import stat
from collections.abc import Mapping, Sequence
from typing import Any

from feedline.errors import SourceError
from feedline.storage._file import File, Missing, local_stamp
from feedline.storage._read import local_error
from feedline.storage._urls import WILDCARD, is_http, path_parts, split_query


def stat_local(path: str) -> File | bool:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise local_error(path, error.errno or 0) from None
    if stat.S_ISDIR(status.st_mode):
        return True
    if not stat.S_ISREG(status.st_mode):
        raise SourceError(f"{path} is a pipe or device, which cannot be read in place; save its data to a file")
    return File(path, os.path.basename(path), status.st_size, local_stamp(status.st_mtime_ns, status.st_ctime_ns))


def stat_remote(urls: Sequence[str], options: Mapping[str, Any]) -> list[File | bool]:
    from feedline.storage import _remote

    async def look_up(url: str) -> File | bool:
        try:
            found = await _remote.stat(url, options)
        except Missing:
            if not WILDCARD.search(split_query(url)[0]) and not is_http(url):
                raise
            return False
        if found is None:
            return True
        return File(url, path_parts(url)[-1], found.size, found.stamp, options, found.seekable)

    for url in urls:
        _remote.connect(url, options)
    return _remote.run(_remote.each(look_up, urls, at_once=_remote.stats_at_once(urls)))
