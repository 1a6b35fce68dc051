"""A stream's content: the items that come with each task, and the stages that change how many there are.

    StreamItems -> map -> Filtered -> map -> StreamPacked -> map
    '------------- a chunk's task -------------'  '-- a batch's task --'

Up to the last `filter` or `pack`, workers run the stages on chunks of a lane, ahead of any batch. Their results come
back to the trainer, which hands them out as rows. To the stages above, such a node is a source of items like the first.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from feedline.dataset._content import Content, digest
from feedline.dataset._location import Location, make_location
from feedline.dataset._map import name_of
from feedline.dataset._origin import Origin
from feedline.dataset._request import Request
from feedline.dataset._runner import StageRunner
from feedline.dataset._tree import copy_sample
from feedline.plan._types import Ids

STREAM_IDS = 2**48  # the ids that a stream takes up in a mix
DROPPED = object()


class StreamItems(Content):
    def __init__(self, *below: Content, identity: str | None = None, classes: list[str] | None = None) -> None:
        super().__init__(STREAM_IDS, *below)
        self._identity, self._classes = identity or digest("stream"), classes

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        return [copy_sample(runner.items[item]) for item in request.origin.tolist()]

    def fingerprint(self) -> str:
        return self._identity

    def describe(self, sample: int) -> str:
        return f"sample {sample} of the stream"

    def locate(self, sample: int, tokens: range | None) -> Iterator[Location]:
        yield make_location(None, sample, tokens)

    def classes(self) -> list[str] | None:
        return self._classes

    def read_ahead(self, ids: Ids) -> None:
        return None


class ChunkItem(NamedTuple):
    value: Any
    origin: Origin
    key: int
    record: int  # in the chunk


class Gathering(StreamItems):
    """Examines each sample of the content below, and makes items of the results. This base keeps them all."""

    words = ""  # its part of the recipe
    is_users = False  # whether `examine` runs the user's code
    row_tokens = 0  # the length of rows that run on from chunk to chunk, where the lane counts tokens
    # If results depend on where chunks are cut: the bytes of a chunk, and the most that one record counts for.
    closed_chunks: tuple[int, int] | None = None

    def __init__(self, content: Content) -> None:
        super().__init__(content, identity=content.fingerprint(), classes=content.classes())
        while not isinstance(content, StreamItems):
            content = content.children[0]
        self.below = content if isinstance(content, Gathering) else None
        if self.below is not None:
            self.closed_chunks = self.below.chunks_for_rows()

    def chunks_for_rows(self) -> tuple[int, int] | None:
        """`closed_chunks`, where a later stage takes this one's rows."""
        return self.closed_chunks

    def recipe(self) -> str:
        return ("" if self.below is None else self.below.recipe()) + self.words

    def examine(self, sample: Any) -> Any:
        """It may return `DROPPED`."""
        return sample

    def gather(self, items: list[ChunkItem]) -> list[ChunkItem]:
        """From the examined samples of a chunk."""
        return items


class Filtered(Gathering):
    words = ".filter()"
    is_users = True

    def __init__(self, content: Content, fn: Callable[[Any], object]) -> None:
        super().__init__(content)
        self.fn, self.label = fn, f"filter `{name_of(fn)}`"
        self.holds_gil = self.needs_seeds = True
        self.user_stages += 1

    def examine(self, sample: Any) -> Any:
        return sample if self.fn(sample) else DROPPED
