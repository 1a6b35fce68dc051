"""The text of paths and URLs: brace patterns, and the removal of credentials."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from feedline.errors import ConfigError

MAX_EXPANSION = 1_000_000
WILDCARD = re.compile(r"[*?\[]")

_SCHEME = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]+://")
# A colon that starts no port starts a password, which may hold a slash, as Amazon's secrets do.
_USER = re.compile(r"(?<=://)(?:[^/\s:\[]*:(?!\d+(?:[/?\s]|$))[^@\s]*@)?(?:[^/?\s]*@)?")
_QUERY = re.compile(r"(https?://[^?\s]*)\?[^\s'\"]*")
_SIGNATURE = re.compile(
    r"x-amz-.*|x-goog-.*|.*(token|signature|secret|accesskeyid)|expires|policy|key-pair-id|s[et]|sig"
)
_SECRET_OPTION = re.compile(r"key|secret|token|passw|auth|cookie|credential|signature", re.IGNORECASE)
# The endpoint, the path and the version that these report leave no doubt about the bytes.
_SELF_NAMING = ("s3://", "s3a://", "gs://", "gcs://", "hf://")
_NEUTRAL_HEADERS = ("user-agent", "accept-encoding", "cache-control", "connection", "referer")
_JUNK = {
    "$recycle.bin", "@eadir", "__macosx", "__pycache__", "_change_data", "_common_metadata", "_delta_log", "_metadata",
    "_success", "_temporary", "desktop.ini", "lost+found", "system volume information", "thumbs.db",
}  # fmt: skip
_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{}]*,[^{}]*)\}")


def is_url(path: str) -> bool:
    return "://" in path and _SCHEME.match(path) is not None


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def plain_path(path: Any, argument: str = "paths") -> str:
    """`path` as an absolute local path, or as a remote URL."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise ConfigError(f"{argument} must be a path or URL, not {type(path).__name__}")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise ConfigError(f"{argument} holds {redact(text)!r}, which is not a path or URL")
    if text.startswith("zip://") and "::" in text:
        inner, _, archive = text.removeprefix("zip://").partition("::")
        archive = plain_path(archive, argument)
        if not split_query(archive)[0].lower().endswith(".zip"):
            raise ConfigError(
                f"{redact(archive)} does not end in .zip; give 'zip://{inner}', and the archive as "
                "storage_options={'fo': ...}"
            )
        return child(archive, inner.strip("/"), keep="*[]{},") if inner.strip("/") else archive
    if text.startswith("file://"):
        text = text.removeprefix("file://")
        text = text if os.path.lexists(text) else unquote(text)
    if is_url(text):
        return text
    text = os.path.expanduser(text)
    # `abspath` drops "link/.." as text, where the system would follow the link first.
    return os.path.join(os.getcwd(), text) if ".." in text.split("/") else os.path.abspath(text)


def split_query(url: str) -> tuple[str, str]:
    """The URL up to its query, and the rest. Only HTTP has queries: elsewhere `?` is a wildcard."""
    base = url.partition("?")[0] if is_http(url) else url
    return base, url[len(base) :]


def child(folder: str, name: str, *, keep: str = "") -> str:
    """The path or URL of `name` inside `folder`. A web address escapes special characters, but for those to `keep`."""
    base, query = split_query(folder)
    name = quote(name, "/" + keep, errors="surrogateescape") if is_http(base) else name
    return f"{base.removesuffix('/')}/{name}{query}"


def path_parts(url: str) -> list[str]:
    return (unquote(redact(url)) if is_http(url) else redact(url)).split("/")


def is_junk(name: str) -> bool:
    """Whether a file or folder is hidden, or is what a desktop, archiver or job leaves beside the data."""
    return name.startswith(".") or name.lower() in _JUNK


def redact(url: str) -> str:
    """`url` without its password and query, for messages."""
    return split_query(_USER.sub("", url) if "@" in url else url)[0] if is_url(url) else url


def strip_signature(url: str) -> str:
    """`url` without credentials but with the rest of its query, which may say what file is meant."""
    if "?" not in url and "@" not in url:
        return f"{url}?"
    parts = split_query(url)[1][1:].split("&")
    return "?".join([redact(url), *(part for part in parts if not _SIGNATURE.fullmatch(part.split("=")[0].lower()))])


def deciding_options(url: str, options: Mapping[str, Any]) -> str:
    """What, beside `url`, may decide which bytes it names, without any secret. Empty in the usual cases."""
    if url.startswith(_SELF_NAMING) or (not options and is_http(url)):
        return ""
    if is_http(url):
        headers = {name.lower(): value for name, value in dict(options.get("headers") or {}).items()}
        headers = {name: value for name, value in headers.items() if name not in _NEUTRAL_HEADERS}
        params = options.get("params") or {}
        params = dict(parse_qsl(params) if isinstance(params, str) else params)
        found = _public(
            headers | {name: value for name, value in params.items() if not _SIGNATURE.fullmatch(name.lower())}
        )
    else:
        user, colon, _ = "".join(_USER.findall(url)[:1]).partition(":")  # a name alone may be a token
        found = _public({**options, "user": user} if colon else options)
    return repr(found) if found else ""


def _public(value: Any) -> Any:
    if isinstance(value, Mapping):
        named = {str(name): inner for name, inner in value.items()}
        if isinstance(text := named.pop("connection_string", None), str):  # Azure's, with the account and its key
            named |= dict(part.partition("=")[::2] for part in text.split(";"))
        public = [(name, _public(named[name])) for name in sorted(named) if not _SECRET_OPTION.search(name)]
        return [item for item in public if item[1] != []]
    if isinstance(value, str | os.PathLike):
        return strip_signature(os.fsdecode(value))
    if isinstance(value, list | tuple):
        return list(map(_public, value))
    # Another object's text may hold a secret, or an address that differs in each process.
    return value if isinstance(value, int | float | None) else type(value).__name__


def scrub(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Another library's message, without any credential of `url` or `options` that it may quote."""
    secrets = [*_secrets(options, False), *(part.partition("=")[2] for part in split_query(url)[1].split("&"))]
    secrets += [user[:-1].rpartition(":")[2] for user in _USER.findall(url)]
    text = _QUERY.sub(r"\1", _USER.sub("", text))
    for secret in sorted({form for s in secrets for form in (s, unquote(s)) if len(form) > 3}, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _secrets(value: Any, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, is_secret or _SECRET_OPTION.search(str(name)) is not None)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, is_secret)
    elif is_secret and isinstance(value, str):
        yield from (value, value.rpartition(" ")[2])


def expand_braces(pattern: str) -> list[str]:
    """`a-{08..10}.tar` and `{train,val}.tar` as a shell would spell them out."""
    pieces = _BRACES.split(pattern)
    counts = [abs(ends[1] - ends[0]) + 1 if (ends := _ends(body)) else body.count(",") + 1 for body in pieces[1::2]]
    if math.prod(counts) > MAX_EXPANSION:
        raise ConfigError(f"{redact(pattern)} names more than {MAX_EXPANSION:,} files; check the numbers in its braces")
    choices = [_choices(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
    return ["".join(parts) for parts in product(*choices)]


def _ends(body: str) -> tuple[int, int] | None:
    first, _, last = body.partition("..")
    return None if "," in body else (int(first), int(last))


def _choices(body: str) -> list[str]:
    if (ends := _ends(body)) is None:
        return body.split(",")
    width = max((len(end) for end in body.split("..") if end.startswith("0") and len(end) > 1), default=0)
    step = 1 if ends[0] <= ends[1] else -1
    return [str(number).zfill(width) for number in range(ends[0], ends[1] + step, step)]
