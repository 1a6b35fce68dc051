"""Which failures may pass by themselves, and how long to wait before trying again."""

import errno
import itertools
import os
import random
import re
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from feedline.errors import ConfigError, SourceError

T = TypeVar("T")

LOCAL_RETRIES = 3
HUB = "the Hugging Face Hub"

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
MAX_ASKED_WAIT = 3600.0
_RATE_LIMIT = re.compile(r"\br=(\d+)\s*;\s*t=(\d+)")  # the requests left, and the seconds until there are more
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


def backoff(failures: int, *, growth: float) -> float:
    """Seconds to wait after so many failures in a row. Jitter keeps the ranks of a job from returning together."""
    delay = _FIRST_DELAY * growth ** min(failures - 1, 10)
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


def retry_on_hub(attempt: Callable[[], T]) -> T:
    """For requests that Hugging Face's libraries make. It tries again only if the Hub answers that it is busy."""
    for failures in itertools.count(1):
        try:
            return attempt()
        except Exception as error:
            wait = asked_wait(error)
            if status_of(error) not in TRANSIENT_STATUSES or failures > read_retries() or wait > MAX_ASKED_WAIT:
                raise
        warn_waiting(HUB, wait)
        time.sleep(spread(wait) + backoff(failures, growth=2))
    raise AssertionError


def asked_wait(error: BaseException) -> float:
    """The seconds for which the server asked to be left alone, or 0."""
    import email.utils

    answer = next((cause for cause in causes(error) if _own_status(cause) in TRANSIENT_STATUSES), None)
    headers = {str(name).lower(): str(value) for name, value in _headers(answer).items()}
    if re.fullmatch(r"\d+(\.\d+)?", asked := headers.get("retry-after", "").strip()):
        return float(asked)
    if until := email.utils.parsedate_tz(asked):
        now = email.utils.parsedate_tz(headers.get("date", ""))  # the server's clock, which may differ from ours
        return max(email.utils.mktime_tz(until) - (email.utils.mktime_tz(now) if now else time.time()), 0)
    limits = _RATE_LIMIT.findall(headers.get("ratelimit", "")) if status_of(error) == 429 else []
    spent = [seconds for left, seconds in limits if not int(left)] or [seconds for _, seconds in limits]
    return max(map(float, spent), default=0)


def spread(wait: float) -> float:
    """A little longer, so that those who were told the same do not return together."""
    return wait + _jitter.uniform(0, min(wait / 10, 5))


def warn_waiting(server: str, wait: float) -> None:
    if wait:
        warnings.warn(f"{server} is limiting requests, and feedline waits {wait:,.0f} s as it asks", stacklevel=1)


def status_of(error: BaseException) -> int | None:
    return next(filter(None, map(_own_status, causes(error))), None)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is not None:
            yield error
            error = error.__cause__


def _own_status(error: BaseException) -> int | None:
    """The HTTP status, wherever aiohttp, gcsfs, the Hub's client or botocore keep it."""
    if type(error).__module__ == "aiohttp.http_exceptions":  # its parser calls a body that is cut short a 400
        return None
    response = getattr(error, "response", None)
    candidates: Iterable[Any] = (
        getattr(error, "status", None),
        getattr(error, "code", None),
        getattr(response, "status_code", None),
        response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None,
    )
    return next((status for status in candidates if isinstance(status, int) and 300 <= status < 600), None)


def _headers(error: BaseException | None) -> Mapping[Any, Any]:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPHeaders") or {}
    return getattr(response, "headers", None) or getattr(error, "headers", None) or {}


def read_retries() -> float:
    return read_setting("FEEDLINE_READ_RETRIES", 8)


def read_setting(name: str, default: float) -> float:
    text = os.environ.get(name)
    try:
        value = float(text) if text else default
    except ValueError:
        value = -1
    if not 0 <= value < 1e9:
        raise ConfigError(f"{name}={text!r} must be a number, 0 or more")
    return value
