"""Which sample and field a tar member's path names."""

import functools

from feedline.sources._tar_scan import HARD_LINK, REGULAR, SPARSE, SYMBOLIC_LINK
from feedline.storage._urls import is_junk

_FILES = (*REGULAR, HARD_LINK, SYMBOLIC_LINK, SPARSE)
_JUNK_FOLDERS = (".ipynb_checkpoints", ".git", ".AppleDouble", ".Trashes")
_NO_DATA = ("", "COPYING", "LICENSE", "NOTICE", "README")  # the first is a folder, in the oldest format


def split_member(path: str, kind: int) -> tuple[str, str | None] | None:
    """The key and the field. The field is `None` if a file names none, and all is `None` for what is no data."""
    folder, slash, base = path.rpartition("/")
    stem, dot, field = base.partition(".")
    if (folder and _has_junk_folder(folder)) or is_junk(base) or kind not in _FILES:
        return None
    if dot and (field := field.lower()) != "__key__":
        return folder + slash + stem, field
    return (path, None) if base not in _NO_DATA and kind != SYMBOLIC_LINK else None


@functools.lru_cache(maxsize=4096)
def _has_junk_folder(folder: str) -> bool:
    """Not every hidden folder: an archive may carry the path that its files came from, such as `.cache/`."""
    return any(name in _JUNK_FOLDERS if name.startswith(".") else is_junk(name) for name in folder.split("/"))
