"""Parallel work whose results are needed in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
F = TypeVar("F")


def ordered_map(submit: Callable[[T], F], items: Iterable[T], *, ahead: int) -> Iterator[F]:
    """Yields `submit(item)`, usually a future, for each item in order, having submitted `ahead` more.

    Unlike `Executor.map`, it draws items only as the caller takes results, so memory is bounded however many there are.
    """
    pending: deque[F] = deque()
    for item in items:
        pending.append(submit(item))
        if len(pending) > ahead:
            yield pending.popleft()
    while pending:
        yield pending.popleft()
