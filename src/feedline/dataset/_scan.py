"""`filter` and `measure`."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline._checks import check_callable, check_choice
from feedline.dataset._content import Content
from feedline.dataset._lengths import Measured
from feedline.dataset._map import name_of
from feedline.dataset._scan_cache import cached_scan
from feedline.dataset._scan_job import ScanJob, decode_lengths, run_scan
from feedline.dataset._subset import Subset
from feedline.errors import ConfigError


def filter_samples(content: Content, fn: Callable[[Any], object], cache_key: str | None, backend: str) -> Content:
    kept = _scan(content, "filter", fn, cache_key, backend)
    if content.size and not len(kept):
        warnings.warn(f"filter(`{name_of(fn)}`) kept none of the {content.size:,} samples", stacklevel=3)
    return Subset(content, kept)


def measure_samples(content: Content, fn: Callable[[Any], float], cache_key: str | None, backend: str) -> Content:
    return Measured(content, decode_lengths(_scan(content, "measure", fn, cache_key, backend)))


def _scan(content: Content, operation: str, fn: Callable[[Any], Any], cache_key: str | None, backend: str) -> Any:
    check_callable(f"{operation}'s argument", fn)
    check_pass(content, operation, cache_key, backend)
    scan = ScanJob(content, operation, fn)
    if cache_key is None:
        return np.concatenate([np.empty(0, np.int64), *run_scan(scan, backend, scan.chunks)])
    return cached_scan(scan, backend, cache_key)


def check_pass(content: Content, operation: str, cache_key: str | None, backend: str) -> None:
    check_choice("backend", backend, ("auto", "thread", "process", "ray"))
    if cache_key is not None and not (isinstance(cache_key, str) and cache_key):
        raise ConfigError(f'cache_key={cache_key!r} must be a name for what the function does, such as "english-v1"')
    if content.is_random:
        raise ConfigError(
            f"{operation} looks at each sample once, so it cannot follow a random transform, whose results change "
            f"every pass; write ds.{operation}(...).random_map(...)"
        )
