"""Reads through obstore, which does HTTP, TLS and signing without the GIL.

It is a short cut in front of a transport. The transport's own client works out addresses and credentials, and takes
over any read that does not go as expected, so that it alone decides on errors, waits and changed files.
"""

import asyncio
import dataclasses
import functools
import importlib
import os
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple, TypeAlias

from feedline._retry import backoff
from feedline.storage._file import UNKNOWN, File, stamp_of
from feedline.storage._threads import in_thread

Options: TypeAlias = Mapping[str, Any]

_MAX_PLACES = 256
NEUTRAL_OPTIONS = dict.fromkeys(("skip_instance_cache", "use_listings_cache", "listings_expiry_time"))
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
_importer: int | None = None


def _may_use_obstore() -> bool:
    """Once it has run, it hangs in every forked child, and may stall the parent from there.

    So it is used only in the process where feedline imported it. A program that has imported it may need it in a child.
    """
    global _importer
    if _importer is None and "obstore" not in sys.modules:
        _importer = os.getpid()
    return _importer == os.getpid()


class ObjectName(NamedTuple):
    place: str  # the server or bucket
    key: str
    version: str | None = None


@dataclasses.dataclass
class _Endpoint:
    """A server or bucket."""

    store: asyncio.Task[Any] | None = None
    made_for: object = None
    failures: int = 0
    resting_until: float = 0.0

    def rest(self) -> None:
        """A server that is busy, or whose answers obstore never accepts, should get few requests twice."""
        if (now := time.monotonic()) >= self.resting_until:
            self.failures += 1
            self.resting_until = now + backoff(self.failures, growth=2)


class NativeReader:
    """One for each fsspec file system."""

    # The options that obstore is made to follow, or that have no bearing on reads. A dict names those inside one.
    _FOLLOWED: ClassVar[Options]

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self._place = functools.lru_cache(_MAX_PLACES)(lambda name: _Endpoint())
        # Clients disagree on which requests a proxy gets.
        has_proxy = any(name.lower() in _PROXY_VARIABLES and value for name, value in os.environ.items())
        self._is_allowed = _are_followed(fs.storage_options, self._FOLLOWED) and not has_proxy

    async def read(self, file: File, start: int, stop: int, timeout: float) -> memoryview | None:
        target = self._target(file, stop - start) if self._is_allowed and file.seekable else None
        if target is None or not _may_use_obstore():
            return None
        place = self._place(target.place)
        if time.monotonic() < place.resting_until:
            return None
        try:
            if (store := await self._store(place, target, timeout)) is None:
                return None
            data = await in_thread(lambda: self._get(store, target, file, start, stop))
        except Exception:
            place.rest()
            return None
        place.failures = 0
        return data

    def _get(self, store: Any, target: ObjectName, file: File, start: int, stop: int) -> memoryview:
        options: dict[str, Any] = {"version": target.version} if target.version else {}
        if file.size not in (UNKNOWN, stop - start):
            options["range"] = start, stop
        answer = store.get(target.key, options=options)
        meta = answer.meta
        if file.size == UNKNOWN:
            is_right, stop = meta["size"] <= stop, meta["size"]
        else:
            is_right = (meta["size"], stamp_of(self._version(meta))) == (file.size, file.stamp)
        if is_right and answer.range == (start, stop) and self._is_contents(answer):
            data = memoryview(answer.bytes())
            if len(data) == stop - start:
                return data
        raise ValueError("the answer is not what was asked for")

    async def _store(self, place: _Endpoint, target: ObjectName, timeout: float) -> Any:
        """`None` if obstore cannot do what the transport's client does."""
        async with asyncio.timeout(timeout):
            login = await self._login(target)
        if place.store is None or place.made_for != (login, timeout):
            place.store, place.made_for = (
                asyncio.create_task(self._open_store(target, login, timeout)),
                (login, timeout),
            )
        try:
            return place.store.result() if place.store.done() else await asyncio.shield(place.store)
        except Exception:
            place.store = None
            raise

    async def _open_store(self, target: ObjectName, login: Any, timeout: float) -> Any:
        async with asyncio.timeout(timeout):
            if (found := await self._settings(target, login)) is None:
                return None
        kind, settings = found
        patience = timedelta(seconds=timeout)
        limits = {"connect_timeout": patience, "read_timeout": patience, "timeout": timedelta(days=30)}
        settings["client_options"] = {"allow_http": True, **limits, **settings.get("client_options", {})}
        settings["retry_config"] = {"max_retries": 0}
        return await in_thread(
            lambda: getattr(importlib.import_module("obstore.store"), kind)(target.place, **settings)
        )

    def _target(self, file: File, count: int) -> ObjectName | None:
        """`None` unless obstore should fetch these `count` bytes."""
        raise NotImplementedError

    async def _login(self, target: ObjectName) -> Any:
        """The present credentials. When they change, a new store is made."""

    async def _settings(self, target: ObjectName, login: Any) -> tuple[str, dict[str, Any]] | None:
        """The name of obstore's class, and its arguments."""
        raise NotImplementedError

    def _version(self, meta: Mapping[str, Any]) -> str:
        """As the transport spells it."""
        return str(meta["e_tag"]).strip('"')

    def _is_contents(self, answer: Any) -> bool:
        return True


def _are_followed(options: Options, followed: Options) -> bool:
    """In `followed`, `None` allows any value, a dict those options, and anything else that value alone."""
    return all(
        value is None
        or (name in followed and followed[name] in (None, value))
        or (isinstance(followed.get(name), dict) and _are_followed(value, followed[name]))
        for name, value in options.items()
    )
