"""Chooses the transport for a URL, and keeps one for each file system in each process."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from feedline._optional import require
from feedline.errors import ConfigError
from feedline.storage._file import stamp_of
from feedline.storage._gcs import Gcs
from feedline.storage._http import Http, open_session
from feedline.storage._hub import Hub
from feedline.storage._hub_cache import OfflineHub, is_offline
from feedline.storage._obstore_services import NativeAzure, NativeGcs, NativeHttp, NativeS3
from feedline.storage._transports import S3, S3_CONNECTIONS, Transport
from feedline.storage._urls import is_http, redact, scrub

_EXTRAS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs"), "hf": ("huggingface_hub", "hf")}
_SHORT_CUTS = {
    "http": NativeHttp,
    "https": NativeHttp,
    "s3": NativeS3,
    "s3a": NativeS3,
    "gs": NativeGcs,
    "gcs": NativeGcs,
    "az": NativeAzure,
    "abfs": NativeAzure,
}

# A forked child keeps its parent's transports, unused: closing them would tear down the parent's connections.
_transports: dict[tuple[object, ...], Transport] = {}


def _forget_event_loop() -> None:
    """A fork copies fsspec's loop without its thread. fsspec drops the copy itself only from 2025.3.2 on."""
    if asyn := sys.modules.get("fsspec.asyn"):
        asyn.reset_lock()


os.register_at_fork(after_in_child=_forget_event_loop)


def transport(url: str, options: Mapping[str, Any]) -> Transport:
    """Call it outside the event loop the first time: some file systems wait for that loop as they start."""
    scheme = url.partition("://")[0]
    plain = is_http(url) or scheme in _EXTRAS
    place = scheme if plain else "/".join(url.split("/", 3)[:3])
    if "::" in scheme or ("::" in url and not plain and "[" not in place):
        raise ConfigError(
            f"{scrub(url, url, options)} chains file systems; give the plain URL, as feedline has a cache of its own, "
            "and name an archive other than a zip in storage_options={'fo': ...}"
        )
    holder = options.get("fo")
    container = _local_version(holder) if isinstance(holder, str) else None
    key = (os.getpid(), place, repr(options), container, id(holder) if hasattr(holder, "read") else None)
    if key not in _transports:
        _transports.setdefault(key, _connect(url, scheme, dict(options), container))
    return _transports[key]


def _local_version(path: str) -> int | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return stamp_of((status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _connect(url: str, scheme: str, options: dict[str, Any], container: int | None) -> Transport:
    import fsspec

    if scheme in _EXTRAS:
        require(_EXTRAS[scheme][0], f"reading {scheme}:// URLs", extra=_EXTRAS[scheme][1])
    kind = Http if is_http(url) else {"s3": S3, "s3a": S3, "gs": Gcs, "gcs": Gcs, "hf": Hub}.get(scheme, Transport)
    if kind is Http:
        options = {"get_client": open_session, "skip_instance_cache": True, **options}
    elif kind is S3:
        options["config_kwargs"] = {"max_pool_connections": S3_CONNECTIONS, **(options.get("config_kwargs") or {})}
    elif kind is Hub and is_offline():
        kind = OfflineHub
    elif container is not None:
        options["skip_instance_cache"] = True  # or fsspec would hand out the one that it made of an earlier version
    try:
        link = kind(fsspec.core.url_to_fs(url, **options)[0], container)
        link.short_cut = _SHORT_CUTS[scheme](link.fs) if scheme in _SHORT_CUTS else None
        return link
    except Exception as error:
        cause = scrub(str(error), url, options)
    raise ConfigError(f"cannot open {redact(url)}: {cause}; check the URL and storage_options")
