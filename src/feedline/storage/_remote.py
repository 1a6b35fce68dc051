"""Remote operations with retries. The coroutines run on fsspec's event loop, through `start`."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import functools
import itertools
import re
import ssl
import sys
import time
import warnings
import zlib
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from feedline._retry import (
    HUB,
    MAX_ASKED_WAIT,
    TRANSIENT_STATUSES,
    asked_wait,
    backoff,
    causes,
    read_retries,
    read_setting,
    spread,
    status_of,
    warn_waiting,
)
from feedline.errors import FeedlineError, SourceError
from feedline.storage._connect import transport
from feedline.storage._file import UNKNOWN, File, Missing, Refused, stamp_of
from feedline.storage._hub import PATHS_A_REQUEST, split_hub_url
from feedline.storage._progress import Progress
from feedline.storage._transports import NO_VERSION, Changed, FileStat
from feedline.storage._urls import child, is_http, is_junk, redact, scrub

T = TypeVar("T")
R = TypeVar("R")

MAX_REQUESTS = 128
_MAX_DEPTH = 32
_FOREVER = 1e8
_SAMPLED_FROM, _SAMPLE_BYTES = 256 << 10, 16 << 10
_FINAL = (ValueError, TypeError, ImportError, NotImplementedError, IsADirectoryError, NotADirectoryError)
_LOGIN_FAILURE = re.compile(r"Credential|RetrievalError|RefreshError")
_LOGIN_OPERATION = re.compile(r"AssumeRole|GetRoleCredentials|CreateToken|CreateSession")

_pauses: dict[str, float] = {}  # by server, until when it has asked to be left alone


@atexit.register
def _end_quietly() -> None:
    """What was being read ahead is dropped at exit, and the loop would complain of each such task."""
    if (asyn := sys.modules.get("fsspec.asyn")) and (loop := asyn.loop[0]):
        loop.set_exception_handler(lambda loop, context: None)


def start(work: Coroutine[Any, Any, R]) -> "concurrent.futures.Future[R]":
    from fsspec.asyn import get_loop

    return asyncio.run_coroutine_threadsafe(work, get_loop())


def run(work: Coroutine[Any, Any, R]) -> R:
    future = start(work)
    try:
        return future.result()
    finally:
        future.cancel()


def connect(url: str, options: Mapping[str, Any]) -> None:
    """Comes before any coroutine of this module that uses `url`."""
    transport(url, options)


def stats_at_once(urls: Sequence[str]) -> int:
    """The Hub answers for many files in one request."""
    return 4 * PATHS_A_REQUEST if all(map(split_hub_url, urls)) else MAX_REQUESTS


async def each(
    work: Callable[[T], Awaitable[R]], items: Sequence[T], progress: Progress | None = None, at_once: int = MAX_REQUESTS
) -> list[R]:
    """`work` on all items, many at a time. The first failure ends the rest."""
    results: list[Any] = [None] * len(items)
    queue = enumerate(items)

    async def drain() -> None:
        for index, item in queue:
            results[index] = await work(item)
            if progress:
                progress.advance()

    tasks = [asyncio.create_task(drain()) for _ in range(min(len(items), at_once))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return results


async def fetch(file: File, start: int, stop: int) -> bytes:
    return bytes(await fetch_buffer(file, start, stop))


async def fetch_buffer(file: File, start: int, stop: int) -> bytes | memoryview:
    """`fetch` without its copy, which holds the GIL."""
    if start < stop and (data := await _take_short_cut(file, start, stop)) is not None:
        return data
    parts: list[bytes] = []
    await stream(file, start, stop, parts.append)
    return b"".join(parts)


async def _take_short_cut(file: File, start: int, stop: int) -> memoryview | None:
    await _keep_pause(file.url)
    short_cut = transport(file.url, file.options).short_cut
    return await short_cut.read(file, start, stop, _timeout()) if short_cut else None


async def stream(file: File, start: int, stop: int, sink: Callable[[bytes], object]) -> None:
    """Hands exactly these bytes to `sink`, in order."""
    reached = start

    def take(data: bytes) -> None:
        nonlocal reached
        sink(data)
        reached += len(data)

    async def attempt(timeout: float) -> None:
        if reached < stop:
            await transport(file.url, file.options).read(file, reached, stop, take, timeout)
        if reached > stop:
            raise ValueError("the server sent more than the range asked for")
        if reached < stop:
            raise EOFError(f"the data ended at byte {reached:,} of {stop:,}")

    await _retry_request(attempt, file.url, file.options, lambda: reached)


async def fetch_url(url: str, options: Mapping[str, Any], limit: int) -> bytes:
    """A whole file that was never listed. A retry starts over, as nothing says that it would get the same version."""
    file = File(url, "", UNKNOWN, 0, options)
    if (whole := await _take_short_cut(file, 0, limit)) is not None:
        return bytes(whole)

    async def attempt(timeout: float) -> bytes:
        data = bytearray()

        def take(part: bytes) -> None:
            data.extend(part)
            if len(data) > limit:
                raise ValueError(f"it is larger than the limit of {limit:,} bytes")

        await transport(url, options).read(file, 0, None, take, timeout)
        return bytes(data)

    return await _retry_request(attempt, url, options)


async def stat(url: str, options: Mapping[str, Any], *, first_contact: bool = True) -> FileStat | None:
    """`None` for a folder."""
    attempt = functools.partial(transport(url, options).stat, url)
    found = await _retry_request(attempt, url, options, first_contact=first_contact)
    if found is None or found.stamp != NO_VERSION or found.size in (UNKNOWN, 0):
        return found
    _warn_unversioned(_server(url))
    size, file = found.size, File(url, "", found.size, NO_VERSION, options)
    if size <= _SAMPLED_FROM or not found.seekable:
        spans = [(0, min(size, _SAMPLED_FROM))]
    else:
        spans = [(at, at + _SAMPLE_BYTES) for at in (0, size // 2, size - _SAMPLE_BYTES)]
    return found._replace(stamp=stamp_of([zlib.crc32(await fetch(file, *span)) for span in spans]))


@functools.cache
def _warn_unversioned(server: str) -> None:
    warnings.warn(
        f"{server} reports no ETag, time or other version of its files, so feedline knows them by their sizes and "
        "samples of their bytes; never replace one during a run, and run `feedline cache clear` after editing one",
        stacklevel=1,
    )


async def walk(
    url: str, options: Mapping[str, Any], wanted: Callable[[str], bool], depth: int | None, too_many: int | None
) -> dict[str, FileStat]:
    """The files below a folder whose relative names are `wanted`, junk aside.

    What the listing does not say of a file is asked for, unless that takes `too_many` requests.
    """

    async def list_folder(folder: str) -> dict[str, FileStat]:
        target = child(url, folder)
        attempt = functools.partial(transport(url, options).walk, target, depth)
        return await _retry_request(attempt, target, options, first_contact=not folder)

    names: dict[str, FileStat] = {}
    folders = [""]
    for _ in range(depth or _MAX_DEPTH):
        pages = zip(folders, await each(list_folder, folders), strict=True)
        level = {folder + name: found for folder, page in pages for name, found in page.items()}
        level = {name: found for name, found in level.items() if not any(map(is_junk, name.split("/")))}
        names |= {name: found for name, found in level.items() if not name.endswith("/") and wanted(name)}
        if not (folders := [name for name in level if name.endswith("/") and is_http(url)]):
            break
    if folders and depth is None:
        raise SourceError(f"{redact(url)} has folders more than {_MAX_DEPTH} deep; do its links run in a circle?")
    unknown = [name for name, found in names.items() if found.size == UNKNOWN or found.stamp == NO_VERSION]
    if too_many is not None and len(unknown) >= too_many:
        return names | dict.fromkeys(unknown, FileStat())
    with Progress(f"asking {redact(url)} for sizes", len(unknown)) as progress:
        sized = await each(lambda name: stat(child(url, name), options, first_contact=False), unknown, progress)
    return {name: found for name, found in (names | dict(zip(unknown, sized, strict=True))).items() if found}


async def _retry_request(
    attempt: Callable[[float], Awaitable[R]],
    url: str,
    options: Mapping[str, Any],
    reached: Callable[[], int] = lambda: 0,
    *,
    first_contact: bool = False,
) -> R:
    """Only attempts that get no further count against the limit."""
    timeout, retries = _timeout(), read_retries()
    failures, best = 0, reached()
    for attempts in itertools.count(1):
        await _keep_pause(url)
        try:
            return await attempt(timeout)
        except FeedlineError:
            raise
        except Exception as caught:
            error = caught  # raised outside this block, since its text may hold credentials
        if reached() > best:
            failures, best = 0, reached()
        failures += 1
        lacks_login = _lacks_login(error)
        # At the first contact, nobody listening is nearly always a mistyped address, and no credentials a wrong set-up.
        mistaken = first_contact and failures > 2 and (lacks_login or "Connect" in type(error).__name__)
        is_last = failures > retries or mistaken
        if (is_last or not lacks_login) and (failure := _final(error, url, options)):
            raise failure
        if (wait := asked_wait(error)) > MAX_ASKED_WAIT:
            raise SourceError(f"cannot read {redact(url)}: its server asks for a wait of {wait:,.0f} s; try again then")
        if is_last:
            raise SourceError(
                f"cannot read {redact(url)} after {attempts} attempts: {_cause(error, url, options)}; "
                "check the address, the network and the server"
            )
        if wait:
            _begin_pause(url, wait)
        await asyncio.sleep(backoff(failures, growth=2))
        if lacks_login:
            with contextlib.suppress(Exception):  # the next attempt reports it
                await transport(url, options).log_in_again()
    raise AssertionError


def _server(url: str) -> str:
    return HUB if url.startswith("hf://") else "/".join(redact(url).split("/")[:3])


def _begin_pause(url: str, wait: float) -> None:
    """All requests to the server keep it, since each would be told the same."""
    server, now = _server(url), time.monotonic()
    until = _pauses.get(server, 0)
    _pauses[server] = max(until, now + spread(wait))
    if until <= now:
        warn_waiting(server, wait)


async def _keep_pause(url: str) -> None:
    if _pauses and (left := _pauses.get(_server(url), 0) - time.monotonic()) > 0:
        await asyncio.sleep(left)


def _lacks_login(error: Exception) -> bool:
    """Whether the client failed to get or renew its credentials, which is not the same as a refusal of them."""
    return any(_LOGIN_FAILURE.search(type(cause).__name__) or _failed_at_token(cause) for cause in causes(error))


def _failed_at_token(error: BaseException) -> bool:
    """botocore has one type for all that Amazon's services answer."""
    if not (operation := getattr(error, "operation_name", "")):
        return False
    return bool(_LOGIN_OPERATION.match(operation) or re.search(r"\((ExpiredToken|TokenRefreshRequired)\)", str(error)))


def _final(error: Exception, url: str, options: Mapping[str, Any]) -> SourceError | None:
    """The error to raise, if another attempt would fail alike."""
    status = status_of(error)
    if isinstance(error, Changed):
        return SourceError(f"{redact(url)} has changed since it was opened; open the dataset again")
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        return Missing(f"{redact(url)} does not exist")
    cause = _cause(error, url, options)
    if status in (401, 403) or isinstance(error, PermissionError) or _lacks_login(error):
        return Refused(f"access to {redact(url)} was refused ({cause}); check the credentials in storage_options")
    if status is None:
        final = isinstance(error, _FINAL) or any(isinstance(e, ssl.SSLCertVerificationError) for e in causes(error))
    else:
        final = status not in TRANSIENT_STATUSES
    hint = "; check storage_options" if isinstance(error, TypeError) else ""
    return SourceError(f"cannot read {redact(url)}: {cause}{hint}") if final else None


def _cause(error: Exception, url: str, options: Mapping[str, Any]) -> str:
    if isinstance(error, TimeoutError):
        return "the server stopped answering"
    return scrub(str(error), url, options)[:300] or type(error).__name__


def _timeout() -> float:
    return read_setting("FEEDLINE_READ_TIMEOUT", 30) or _FOREVER
