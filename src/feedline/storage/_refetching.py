"""Notices that a process fetches the same data again and again, because the cache cannot hold what is read together."""

import os

from feedline.storage._store import Store, local_store, size_text

_MAX_RATIO = 2
_MIN_REPEATS = 16  # a few entries may be evicted early by chance
_REMEMBERED = 1 << 16
_BYTES_A_SPAN = 1024  # such as a tar member's header and padding, which no cache could spare


class _Meter:
    """Counts need not be exact, so threads share them without a lock."""

    def __init__(self) -> None:
        self.seen: set[int] = set()
        self.made = self.repeats = 0
        self.wanted = [0, 0]  # by reads and by reading ahead, which may name the same bytes
        self.has_warned = False


_meters: dict[tuple[int, str, int], _Meter] = {}
_pending: list[str] = []


def _meter(store: Store) -> _Meter:
    key = os.getpid(), store.folder, store.limit
    return _meters.get(key) or _meters.setdefault(key, _Meter())


def count_made(store: Store, name: str, size: int) -> None:
    """This process has fetched or decompressed the entry `name`."""
    meter = _meter(store)
    meter.made += size
    meter.repeats += hash(name) in meter.seen
    if len(meter.seen) >= _REMEMBERED:
        meter.seen = set()
    meter.seen.add(hash(name))


def count_wanted(example: object, size: int, spans: int, *, ahead: bool = False) -> None:
    """Reads are about to take `size` bytes of such entries, among them bytes of the file `example`."""
    store = local_store()
    meter, limit = _meter(store), store.limit
    meter.wanted[ahead] += size + spans * _BYTES_A_SPAN
    wanted = max(meter.wanted)
    if meter.repeats >= _MIN_REPEATS and meter.made > _MAX_RATIO * wanted and not meter.has_warned:
        meter.has_warned = True
        _pending.append(
            f"the cache is too small for this order: parts of {example} or other files are evicted before they are "
            f"used up, so a process has fetched or decompressed {size_text(meter.made)} to read about "
            f"{size_text(wanted)}. Raise FEEDLINE_CACHE_SIZE from {size_text(limit)}, with FEEDLINE_CACHE on a disk "
            "that has the room; keep reads together with few `lanes=` and `window=1` in `shuffle`; or pass stream=True"
        )
    if wanted > limit and meter.made <= _MAX_RATIO * wanted:  # or a sound past would hide a change for the worse
        meter.made, meter.repeats, meter.wanted = 0, 0, [0, 0]


def take_refetch_warning() -> str | None:
    """For a caller that can bring it to the trainer. A process gives it once."""
    return _pending.pop() if _pending else None
