"""How obstore is set up for each service, from what fsspec's client for it has worked out."""

import asyncio
import email.utils
import os
import re
import time
from collections.abc import Mapping
from typing import Any, ClassVar
from urllib.parse import unquote, urlsplit

from feedline.storage._file import UNKNOWN, File
from feedline.storage._http import open_session
from feedline.storage._obstore import NEUTRAL_OPTIONS, NativeReader, ObjectName, Options
from feedline.storage._signed import is_hub_file
from feedline.storage._transports import S3_CONNECTIONS

_WORTH_A_THREAD = 256 << 10  # without TLS or signing, aiohttp takes less CPU for fewer bytes
# obstore trims slashes, and refuses dot segments and control characters.
_PLAIN_KEY = re.compile(r"(?:(?!\.\.?(?:/|$))[^/\x00-\x1f\x7f]+(?:/(?!$)|$))+")
# It is given a path without escapes, and must spell it exactly as the URL did.
_PLAIN_URL = re.compile(r"(https?://[a-z0-9.-]+(?::\d+)?)/((?:[\w.~/!$&'()*+,;=:@-]|%20|%[89A-F][0-9A-F])+)", re.ASCII)
_AZURE_RENEWAL_SECONDS = 120
_SIGNED_FOR = re.compile(r"AWS4-HMAC-SHA256 Credential=.*/\d{8}/([^/]+)/s3/aws4_request,")
_S3_HEADER = re.compile(
    r"authorization|user-agent|amz-sdk-.*|x-amzn-trace-id|x-amz-(date|content-sha256|security-token|request-payer)"
)


class NativeHttp(NativeReader):
    _FOLLOWED: ClassVar[Options] = {**NEUTRAL_OPTIONS, "headers": None, "get_client": open_session}

    def _target(self, file: File, count: int) -> ObjectName | None:
        # Files that were never listed may each have a server of their own, and a store takes long to make.
        if file.size == UNKNOWN or (count < _WORTH_A_THREAD and file.url.startswith("http:")):
            return None
        # It would follow the Hub's redirect anew for each range.
        match = None if is_hub_file(file.url) else _PLAIN_URL.fullmatch(file.url)
        if not match or not _PLAIN_KEY.fullmatch(key := unquote(match[2], errors="replace")) or "\ufffd" in key:
            return None
        return ObjectName(match[1], key)

    async def _settings(self, target: ObjectName, login: Any) -> tuple[str, dict[str, Any]]:
        headers = {name.lower(): value for name, value in dict(self._fs.kwargs.get("headers") or {}).items()}
        agent = {"user_agent": headers.pop("user-agent")} if "user-agent" in headers else {}
        return "HTTPStore", {"client_options": {"default_headers": headers | {"accept-encoding": "identity"}, **agent}}

    def _version(self, meta: Mapping[str, Any]) -> str:
        if tag := meta["e_tag"]:
            return str(tag).removeprefix("W/")
        return email.utils.formatdate(meta["last_modified"].timestamp(), usegmt=True)


class NativeS3(NativeReader):
    _FOLLOWED: ClassVar[Options] = {
        **NEUTRAL_OPTIONS,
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

    def _target(self, file: File, count: int) -> ObjectName | None:
        bucket, _, key = file.url.partition("://")[2].partition("/")
        version = None
        if not bucket or ":" in bucket or "?" in key:  # s3fs takes long over the rare forms even when they are absent
            bucket, key, version = self._fs.split_path(file.url)
        return ObjectName(bucket, key, version) if _PLAIN_KEY.fullmatch(key) else None

    async def _login(self, target: ObjectName) -> Any:
        credentials = (await self._client(target.place))._request_signer._credentials
        return credentials and await credentials.get_frozen_credentials()

    async def _settings(self, target: ObjectName, login: Any) -> tuple[str, dict[str, Any]] | None:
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


def _names(url: str, target: ObjectName) -> bool:
    """Whether a request is for this object, whose bucket is in its host or its path."""
    parts = urlsplit(url)
    path = unquote(parts.path)
    in_host = parts.netloc.startswith(f"{target.place}.") and path.endswith(f"/{target.key}")
    return in_host or path.endswith(f"/{target.place}/{target.key}")


class NativeGcs(NativeReader):
    _FOLLOWED: ClassVar[Options] = {
        **NEUTRAL_OPTIONS,
        **dict.fromkeys(("token", "project", "access", "endpoint_url", "default_location", "block_size")),
        **dict.fromkeys(("cache_timeout", "consistency")),
    }

    def _target(self, file: File, count: int) -> ObjectName | None:
        bucket, key, generation = self._fs.split_path(file.url)
        return ObjectName(bucket, key) if generation is None and _PLAIN_KEY.fullmatch(key) else None

    async def _login(self, target: ObjectName) -> Any:
        headers: dict[str, str] = {}
        self._fs.credentials.apply(headers)
        return {name.lower(): value for name, value in headers.items()}

    async def _settings(self, target: ObjectName, login: Any) -> tuple[str, dict[str, Any]]:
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


class NativeAzure(NativeReader):
    _FOLLOWED: ClassVar[Options] = {
        **NEUTRAL_OPTIONS,
        **dict.fromkeys(("account_name", "account_key", "account_host", "connection_string", "sas_token", "anon")),
        **dict.fromkeys(("credential", "client_id", "client_secret", "tenant_id")),
        **dict.fromkeys(("blocksize", "default_fill_cache", "default_cache_type", "max_concurrency")),
    }

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._token: Any = None
        self._renewing = asyncio.Lock()

    def _target(self, file: File, count: int) -> ObjectName | None:
        container, key, _ = self._fs.split_path(file.url)
        return ObjectName(container, key) if "?" not in file.url and _PLAIN_KEY.fullmatch(key) else None

    async def _login(self, target: ObjectName) -> Any:
        client = self._fs.service_client
        if (credential := client.credential) is None:
            return {"sas_token": query} if (query := urlsplit(client.url).query) else {}
        if hasattr(credential, "account_key"):
            return {"access_key": credential.account_key}
        if hasattr(credential, "signature"):
            return {"sas_token": credential.signature}
        async with self._renewing:  # some credentials run a program each time that they are asked
            if self._token is None or self._token.expires_on < time.time() + _AZURE_RENEWAL_SECONDS:
                self._token = await credential.get_token("https://storage.azure.com/.default")
        return {"token": self._token.token}

    async def _settings(self, target: ObjectName, login: Any) -> tuple[str, dict[str, Any]]:
        client = self._fs.service_client
        config = {
            "account_name": client.account_name,
            "endpoint": client.url.partition("?")[0].rstrip("/"),
            "skip_signature": not login,
            "use_emulator": False,
        }
        return "AzureStore", {"config": config, "credential_provider": lambda: {**login, "expires_at": None}}
