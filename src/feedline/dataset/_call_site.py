"""Names a pipeline in the same way on all ranks, by where their common program made it."""

import collections
import sysconfig
import traceback

from feedline.dataset._content import digest

_counts: collections.Counter[str] = collections.Counter()


def name_call() -> str:
    """From the lines that led here, and how often they have. What one rank alone makes elsewhere does not shift it."""
    standard = sysconfig.get_path("stdlib")
    lines = [
        (frame.f_code.co_name, line)
        for frame, line in traceback.walk_stack(None)
        # Launchers differ between ranks in such frames.
        if "site-packages" in (file := frame.f_code.co_filename) or not file.startswith((standard, "<frozen"))
    ]
    _counts[site := digest(lines)] += 1
    return f"{site}-{_counts[site]}"
