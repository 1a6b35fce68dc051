"""Carries an exception to another process with its type, attributes, traceback and causes.

Pickle alone drops the last two, and fails on any exception whose constructor does not take its own `args`.
"""

import contextlib
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from feedline.errors import WorkerError

_MOST_LINKS = 32


class Link(NamedTuple):
    """One exception of a chain. Each pickle is `None` where it could not be made."""

    summary: str
    whole: bytes | None
    kind: bytes | None
    args: list[tuple[bytes | None, str]]  # the string replaces a value that cannot travel
    attributes: dict[str, tuple[bytes | None, str]]
    frames: list[tuple[str, str, int]]
    caused_by_next: bool  # rather than merely raised while the next was being handled


def encode(error: BaseException, dumps: Callable[[Any], bytes], loads: Callable[[bytes], Any]) -> list[Link]:
    def attempt(value: Any) -> bytes | None:
        try:
            return dumps(value)
        except Exception:
            return None

    links = []
    for link in _chain(error):
        whole = attempt(link)
        try:
            copy = loads(whole) if whole else None
            faithful = type(copy) is type(link) and str(copy) == str(link)
        except Exception:
            faithful = False
        links.append(
            Link(
                f"{type(link).__qualname__}: {_text(str, link)}",
                whole if faithful else None,
                attempt(type(link)),
                [(attempt(value), _text(repr, value)) for value in link.args],
                {name: (attempt(value), _text(repr, value)) for name, value in vars(link).items()},
                [(f.f_code.co_filename, f.f_code.co_name, line) for f, line in traceback.walk_tb(link.__traceback__)],
                link.__cause__ is not None,
            )
        )
    return links


def decode(links: list[Link], loads: Callable[[bytes], Any]) -> BaseException:
    errors = [_rebuild(link, loads).with_traceback(_traceback(link.frames)) for link in links]
    for link, error, earlier in zip(links, errors, errors[1:], strict=False):
        setattr(error, "__cause__" if link.caused_by_next else "__context__", earlier)
    return errors[0]


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while len(chain) < _MOST_LINKS:
        last = chain[-1]
        earlier = last.__cause__ if last.__cause__ is not None or last.__suppress_context__ else last.__context__
        if earlier is None or any(earlier is link for link in chain):
            break
        chain.append(earlier)
    return chain


def _text(show: Callable[[object], str], value: object) -> str:
    try:
        return show(value)[:2000]
    except Exception:
        return f"<{type(value).__qualname__}>"


def _rebuild(link: Link, loads: Callable[[bytes], Any]) -> BaseException:
    def value(pickled: bytes | None, fallback: str) -> Any:
        try:
            return loads(pickled) if pickled else fallback
        except Exception:
            return fallback

    if isinstance(whole := value(link.whole, ""), BaseException):
        return whole
    with contextlib.suppress(Exception):
        kind = value(link.kind, "")
        args = tuple(value(*arg) for arg in link.args)
        error: BaseException = kind.__new__(kind, *args)
        # The nearest built-in constructor sets what Python code cannot, such as an OSError's `errno`.
        next(base for base in kind.__mro__ if base.__module__ == "builtins").__init__(error, *args)
        vars(error).update({name: value(*attribute) for name, attribute in link.attributes.items()})
        return error
    return WorkerError(link.summary)


def _blank() -> Iterator[None]:
    yield


def _traceback(frames: list[tuple[str, str, int]]) -> types.TracebackType | None:
    """A real traceback, so that debuggers and loggers show the worker's lines. An unstarted generator lends a frame."""
    inner = None
    for file, function, line in reversed(frames):
        code = _blank.__code__.replace(co_filename=file, co_name=function, co_firstlineno=line or 0)
        inner = types.TracebackType(inner, types.FunctionType(code, {})().gi_frame, -1, line or 0)
    return inner
