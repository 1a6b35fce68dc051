"""Which failures may pass by themselves, and how long to wait before trying again."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from feedline.errors import SourceError

T = TypeVar("T")

LOCAL_RETRIES = 3

_TRANSIENT_ERRNOS = frozenset(
    getattr(errno, name)
    for name in (
        *("EIO", "EAGAIN", "EBUSY", "ESTALE", "EMFILE", "ENFILE", "ENOMEM", "ENOSPC"),
        *("ENETDOWN", "ENETUNREACH", "EHOSTDOWN", "EHOSTUNREACH", "ENOTCONN"),
    )
)
# By name, since the errors of network libraries do not derive from the built-in ones.
_TRANSIENT_TYPES = frozenset({"ConnectionError", "TimeoutError", "Timeout", "ClientConnectionError", "HTTPClientError"})
TRANSIENT_STATUSES = frozenset({408, 425, 429, *range(500, 600)})

_FIRST_DELAY = 0.1
_MAX_DELAY = 20.0
# Its own generator: drawing from the global one would change what a user's seeded code gets.
_jitter = random.SystemRandom()


class TransientError(SourceError):
    """The machine or the network failed, not the sample, so another try may work and a replacement would be wrong."""


def is_transient(error: BaseException) -> bool:
    if isinstance(error, TransientError | MemoryError):
        return True
    if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
        return True
    if isinstance(reason := getattr(error, "reason", None), OSError) and is_transient(reason):  # urllib wraps them
        return True
    return any(kind.__name__ in _TRANSIENT_TYPES for kind in type(error).__mro__)


def backoff(failures: int, *, growth: float, at_least: float = 0.0) -> float:
    """Seconds to wait after so many failures in a row. Jitter keeps the ranks of a job from returning together."""
    delay = max(_FIRST_DELAY * growth ** min(failures - 1, 10), at_least)
    return min(delay, _MAX_DELAY) * _jitter.uniform(1, 1.5)


def retry(
    attempt: Callable[[], T], *, when: Callable[[Exception], bool] = is_transient, after: Exception | None = None
) -> T:
    """Returns `attempt()`, trying again for two or three seconds while `when` holds for its error.

    A hot path makes the first try by itself, and passes its error as `after`. Requests to servers run on an event loop
    and wait for longer; `storage/_remote.py` drives `backoff` for them.
    """
    if after is not None and not when(after):
        raise after
    failures = 0 if after is None else 1
    while True:
        if failures:
            time.sleep(backoff(failures, growth=4))
        try:
            return attempt()
        except Exception as error:
            if (failures := failures + 1) > LOCAL_RETRIES or not when(error):
                raise
