"""Reads through obstore, which does HTTP, TLS and signing without the GIL.

It is a short cut in front of a transport. The transport's own client works out addresses and credentials, and takes
over any read that does not go as expected, so that it alone decides on errors, waits and changed files.
"""

import asyncio
import dataclasses
import email.utils
import functools
import importlib
import os
import re
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple, TypeAlias
from urllib.parse import unquote, urlsplit

from feedline._retry import backoff
from feedline.storage._file import UNKNOWN, File, stamp_of
from feedline.storage._http import open_session
from feedline.storage._threads import in_thread
from feedline.storage._transports import S3_CONNECTIONS

Options: TypeAlias = Mapping[str, Any]

_MAX_PLACES = 256
_WORTH_A_THREAD = 256 << 10  # without TLS or signing, aiohttp takes less CPU for fewer bytes
_NEUTRAL = dict.fromkeys(("skip_instance_cache", "use_listings_cache", "listings_expiry_time"))
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
# obstore trims slashes, and refuses dot segments and control characters.
_PLAIN_KEY = re.compile(r"(?:(?!\.\.?(?:/|$))[^/\x00-\x1f\x7f]+(?:/(?!$)|$))+")
# It is given a path without escapes, and must spell it exactly as the URL did.
_PLAIN_URL = re.compile(r"(https?://[a-z0-9.-]+(?::\d+)?)/((?:[\w.~/!$&'()*+,;=:@-]|%20|%[89A-F][0-9A-F])+)", re.ASCII)
_SIGNED_FOR = re.compile(r"AWS4-HMAC-SHA256 Credential=.*/\d{8}/([^/]+)/s3/aws4_request,")
_S3_HEADER = re.compile(
    r"authorization|user-agent|amz-sdk-.*|x-amzn-trace-id|x-amz-(date|content-sha256|security-token|request-payer)"
)

_importer: int | None = None


def _may_use_obstore() -> bool:
    """Once it has run, it hangs in every forked child, and may stall the parent from there.

    So it is used only in the process where feedline imported it. A program that has imported it may need it in a child.
    """
    global _importer
    if _importer is None and "obstore" not in sys.modules:
        _importer = os.getpid()
    return _importer == os.getpid()


class _ObjectName(NamedTuple):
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

    def _get(self, store: Any, target: _ObjectName, file: File, start: int, stop: int) -> memoryview:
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

    async def _store(self, place: _Endpoint, target: _ObjectName, timeout: float) -> Any:
        """`None` if obstore cannot do what the transport's client does."""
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

    async def _open_store(self, target: _ObjectName, login: Any, timeout: float) -> Any:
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

    def _target(self, file: File, count: int) -> _ObjectName | None:
        """`None` unless obstore should fetch these `count` bytes."""
        raise NotImplementedError

    async def _login(self, target: _ObjectName) -> Any:
        """The present credentials. When they change, a new store is made."""

    async def _settings(self, target: _ObjectName, login: Any) -> tuple[str, dict[str, Any]] | None:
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


class NativeHttp(NativeReader):
    _FOLLOWED: ClassVar[Options] = {**_NEUTRAL, "headers": None, "get_client": open_session}

    def _target(self, file: File, count: int) -> _ObjectName | None:
        # Files that were never listed may each have a server of their own, and a store takes long to make.
        if file.size == UNKNOWN or (count < _WORTH_A_THREAD and file.url.startswith("http:")):
            return None
        match = _PLAIN_URL.fullmatch(file.url)
        if not match or not _PLAIN_KEY.fullmatch(key := unquote(match[2], errors="replace")) or "\ufffd" in key:
            return None
        return _ObjectName(match[1], key)

    async def _settings(self, target: _ObjectName, login: Any) -> tuple[str, dict[str, Any]]:
        headers = {name.lower(): value for name, value in dict(self._fs.kwargs.get("headers") or {}).items()}
        agent = {"user_agent": headers.pop("user-agent")} if "user-agent" in headers else {}
        return "HTTPStore", {"client_options": {"default_headers": headers | {"accept-encoding": "identity"}, **agent}}

    def _version(self, meta: Mapping[str, Any]) -> str:
        if tag := meta["e_tag"]:
            return str(tag).removeprefix("W/")
        return email.utils.formatdate(meta["last_modified"].timestamp(), usegmt=True)


class NativeS3(NativeReader):
    _FOLLOWED: ClassVar[Options] = {
        **_NEUTRAL,
        **dict.fromkeys(("anon", "key", "secret", "token", "username", "password", "profile", "endpoint_url")),
        **dict.fromkeys(("use_ssl", "requester_pays", "version_aware", "cache_regions", "max_concurrency")),
        **dict.fromkeys(("default_block_size", "default_fill_cache", "default_cache_type")),
        "client_kwargs": dict.fromkeys(
            ("region_name", "endpoint_url", "aws_access_key_id", "aws_secret_access_key", "aws_session_token")
        ),
        "config_kwargs": {
            **dict.fromkeys(("region_name", "s3", "signature_version", "retries")),
            "max_pool_connections": S3_CONNECTIONS,
        },
    }

    async def _client(self, bucket: str) -> Any:
        await self._fs.set_session()
        return await self._fs.get_s3(bucket)

    def _target(self, file: File, count: int) -> _ObjectName | None:
        bucket, _, key = file.url.partition("://")[2].partition("/")
        version = None
        if not bucket or ":" in bucket or "?" in key:  # s3fs takes long over the rare forms even when they are absent
            bucket, key, version = self._fs.split_path(file.url)
        return _ObjectName(bucket, key, version) if _PLAIN_KEY.fullmatch(key) else None

    async def _login(self, target: _ObjectName) -> Any:
        credentials = (await self._client(target.place))._request_signer._credentials
        return credentials and await credentials.get_frozen_credentials()

    async def _settings(self, target: _ObjectName, login: Any) -> tuple[str, dict[str, Any]] | None:
        """Follows a request of botocore's, which knows the user's profiles, endpoints and the bucket's region."""
        client, sent = await self._client(target.place), []

        def note(request: Any, **_: Any) -> None:
            sent.append(request)

        version = {"VersionId": target.version} if target.version else {}
        client.meta.events.register("before-send.s3.HeadObject", note)
        try:
            await self._fs._call_s3("head_object", Bucket=target.place, Key=target.key, **version, **self._fs.req_kw)
        finally:
            client.meta.events.unregister("before-send.s3.HeadObject", note)
        request = next(r for r in reversed(sent) if _names(r.url, target))
        headers = {name.lower(): os.fsdecode(value) for name, value in request.headers.items()}
        signed = _SIGNED_FOR.match(headers.get("authorization", ""))
        has_own_roots = request.url.startswith("https:") and client._endpoint.http_session._verify is not True
        if has_own_roots or not all(map(_S3_HEADER.fullmatch, headers)) or (not signed and "authorization" in headers):
            return None
        root = request.url.partition("?")[0].rsplit("/", target.key.count("/") + 1)[0]
        keys = login or ("", "", None)
        credential = {"access_key_id": keys[0], "secret_access_key": keys[1], "token": keys[2], "expires_at": None}
        # obstore takes from the environment whatever it is not given.
        config = {
            "endpoint": root,
            "aws_endpoint_url_s3": root,
            "virtual_hosted_style_request": True,
            "region": signed[1] if signed else "us-east-1",
            "skip_signature": not signed,
            "request_payer": "x-amz-request-payer" in headers,
            "s3_express": False,
        }
        return "S3Store", {"config": config, "credential_provider": lambda: credential}


def _names(url: str, target: _ObjectName) -> bool:
    """Whether a request is for this object, whose bucket is in its host or its path."""
    parts = urlsplit(url)
    path = unquote(parts.path)
    in_host = parts.netloc.startswith(f"{target.place}.") and path.endswith(f"/{target.key}")
    return in_host or path.endswith(f"/{target.place}/{target.key}")


class NativeGcs(NativeReader):
    _FOLLOWED: ClassVar[Options] = {
        **_NEUTRAL,
        **dict.fromkeys(("token", "project", "access", "endpoint_url", "default_location", "block_size")),
        **dict.fromkeys(("cache_timeout", "consistency")),
    }

    def _target(self, file: File, count: int) -> _ObjectName | None:
        bucket, key, generation = self._fs.split_path(file.url)
        return _ObjectName(bucket, key) if generation is None and _PLAIN_KEY.fullmatch(key) else None

    async def _login(self, target: _ObjectName) -> Any:
        headers: dict[str, str] = {}
        self._fs.credentials.apply(headers)
        return {name.lower(): value for name, value in headers.items()}

    async def _settings(self, target: _ObjectName, login: Any) -> tuple[str, dict[str, Any]]:
        headers = dict(login)  # beside the token, they may name a project to bill
        credential = {"token": headers.pop("authorization", "").removeprefix("Bearer "), "expires_at": None}
        return "GCSStore", {
            "config": {"base_url": self._fs._location, "skip_signature": not credential["token"]},
            "credential_provider": lambda: credential,
            "client_options": {"default_headers": headers},
        }

    def _version(self, meta: Mapping[str, Any]) -> str:
        return str(meta["version"])

    def _is_contents(self, answer: Any) -> bool:
        return bool(answer.attributes.get("Content-Encoding") != "gzip")
