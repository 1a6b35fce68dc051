"""The Hugging Face Hub counts each request for a file, and then hands it over to a CDN, which counts none."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar
from urllib.parse import urlsplit

from feedline._retry import status_of

R = TypeVar("R")

_MAX_ADDRESSES = 1 << 14


def is_hub_file(url: str) -> bool:
    """By its form, since the Hub has mirrors."""
    return "/resolve/" in url


class SignedAddresses:
    """Keeps the address that each file was handed over to, for as long as it works."""

    def __init__(self) -> None:
        self._addresses: dict[tuple[str, int], asyncio.Future[str]] = {}

    async def request(
        self, url: str, resolve: Callable[[], Awaitable[str]], send: Callable[[str], Awaitable[R]], *, stamp: int = 0
    ) -> R:
        """`send` gets the address that `resolve` has found on another host, or else `url`. `stamp` is its version."""
        if (key := (url, stamp)) not in self._addresses:
            if len(self._addresses) >= _MAX_ADDRESSES:
                del self._addresses[next(iter(self._addresses))]
            self._addresses[key] = asyncio.ensure_future(resolve())
        resolving, address = self._addresses[key], None
        try:
            address = await asyncio.shield(resolving)
            if address and urlsplit(address).netloc != urlsplit(url).netloc.rpartition("@")[2]:
                return await send(address)
        except Exception as error:
            has_expired = status_of(error) in (400, 401, 403, 404, 410)
            if (has_expired or address is None) and self._addresses.get(key) is resolving:
                del self._addresses[key]
            if not has_expired:
                raise
        return await send(url)
