"""The order of data with no random access. The trainer reads the items, and they reach the workers with each task."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from feedline.dataset._location import Location
from feedline.dataset._order import Front, LeafOrder, Pass
from feedline.dataset._origin import Origin, PackedOrigin, RecordOrigin
from feedline.dataset._records import Bundle, RecordTable
from feedline.dataset._stream_stages import Gathering
from feedline.errors import ConfigError
from feedline.plan._types import Ids


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stream(LeafOrder):
    """Position p is row `p // lanes` of lane `bit_reverse(p % lanes)`. Subclasses say what a lane's items are."""

    lanes: int = 0
    times: int | None = None
    size: None = None
    shuffled: bool = False
    gathering: Gathering | None = None  # the last `filter` or `pack`, after which items and rows no longer match
    streams = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "once", self.times == 1)

    @property
    def has_shards(self) -> bool:
        return True

    @property
    def is_counted(self) -> bool:
        """Whether a lane needs bookmarks to find a row."""
        return True

    @property
    def operations(self) -> str:
        """For `recipe`."""
        return "" if self.gathering is None else self.gathering.recipe()

    def file_identity(self) -> object:
        """What tells its shards from those of another stream with the same recipe."""
        return None

    @abstractmethod
    def shuffle(self, lanes: int | None, window: int | None) -> "Stream": ...

    @abstractmethod
    def peek(self) -> Iterator[RecordTable]:
        """The records in an order that depends on the data alone, for a look at a few."""

    @abstractmethod
    def bundle(self, records: RecordTable) -> Bundle: ...

    @abstractmethod
    def locate(self, place: RecordOrigin, tokens: range | None) -> Location: ...

    def locate_all(self, origin: Origin, tokens: range | None = None) -> Iterator[Location]:
        if isinstance(origin, PackedOrigin):
            for piece, start, stop in origin.pieces:
                yield from self.locate_all(piece, range(start, stop))
        else:
            yield self.locate(RecordOrigin(*origin), tokens)  # a pickled info may hold a plain pair

    def repeat(self, times: Any) -> "Stream":
        if times is not None:
            raise ConfigError("this stream is already endless, so it cannot be repeated a number of times")
        return self

    def state_format(self) -> int:
        return 2 if self.is_counted else 1

    def ids(self, positions: Ids, at: Pass) -> Ids:
        raise ConfigError("a stream has no random access")

    def fronts(self, position: int, at: Pass) -> Iterator[Front]:
        yield Front(self, at, position)

    def even_ids(self) -> list[range]:
        return [range(2**63 - 1)] if self.once else []
