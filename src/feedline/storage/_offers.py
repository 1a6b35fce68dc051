"""Lets the ranks of a job list a folder once between them.

No folder's times show a file that is rewritten in place, so a listing never serves a later job. It is offered only to
processes of the same script that were running when it began, and to each of them once.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from feedline.storage import _cache
from feedline.storage._versions import this_host

_KIND = "listed1"
_OFFERED_SECONDS = 60
_IMPORTED = time.time()
_last_asked: dict[str, float] = {}


def take_or_offer(
    key: _cache.Key,
    make: Callable[[], dict[str, Any]],
    *,
    after: float | None = None,
    are_current: Callable[[Mapping[str, int]], bool] = lambda marks: False,
) -> dict[str, Any]:
    """What `make` has returned here or in another rank, with the time at which it `began`.

    Its values are such as JSON holds. If they have the `marks` of the folders, `are_current` tells whether those still
    hold. `after` is a time before which it must not have begun.
    """
    key = (*key, sys.argv[:1])
    name = _cache.entry_name(_KIND, key)
    earliest = max(_process_start(), _last_asked.get(name, 0)) if after is None else after
    maker = [this_host(), os.getpid()]  # another of our threads may have begun before this one changed the folder
    asked, before = time.time(), _cache.lookup(_KIND, key) or {}

    def make_offer() -> dict[str, Any]:
        return {"began": time.time(), "marks": None} | make() | {"ended": time.time(), "maker": maker}

    def accepts(offer: Mapping[str, Any]) -> bool:
        if offer["began"] <= earliest or offer["maker"] == maker:
            return False
        # Where a change to the folder would not show, only a listing that ended during this call will do.
        if offer["marks"] is None:
            return bool(offer["ended"] > asked and offer["began"] != before.get("began"))  # clocks may differ
        return time.time() - offer["ended"] < _OFFERED_SECONDS and are_current(offer["marks"])

    try:
        return _cache.arrays(_KIND, key, make_offer, accepts=accepts)
    finally:
        _last_asked[name] = time.time()


def _process_start() -> float:
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19]) + 1  # since boot, rounded up
            return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    return _IMPORTED
