"""What one stage of a dataset asks of the stage before it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from feedline.plan._types import Ids, Keys


class Projection:
    """A set of field names: those in `names`, or with `others` all the rest."""

    def __init__(self, names: Iterable[Any], *, others: bool = False) -> None:
        self.names, self.others = frozenset(names), others

    def __contains__(self, name: object) -> bool:
        return (name in self.names) != self.others

    def plus(self, name: Any) -> "Projection":
        return Projection(self.names - {name} if self.others else self.names | {name}, others=self.others)

    def minus(self, name: Any) -> "Projection":
        return Projection(self.names | {name} if self.others else self.names - {name}, others=self.others)


class Request(NamedTuple):
    ids: Ids  # in the numbering of the content that is asked
    keys: Keys
    passes: Keys  # the key of each row's pass, for draws that several rows must share
    origin: Ids  # the same rows in the whole dataset's numbering
    wanted: Projection | None = None  # other fields may be left out or left raw; `None` wants all

    def take(self, rows: Any) -> "Request":
        return Request(self.ids[rows], self.keys[rows], self.passes[rows], self.origin[rows], self.wanted)
