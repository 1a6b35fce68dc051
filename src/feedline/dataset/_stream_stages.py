"""A stream's content: the items that come with each task, and the stages that change how many there are.

    StreamItems -> map -> Filtered -> map -> StreamPacked -> map
    '------------- a chunk's task -------------'  '-- a batch's task --'

Up to the last `filter` or `pack`, workers run the stages on chunks of a lane, ahead of any batch. Their results come
back to the trainer, which hands them out as rows. To the stages above, such a node is a source of items like the first.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from feedline.dataset._call_site import name_call
from feedline.dataset._columns import Columns, materialize
from feedline.dataset._content import Content, digest
from feedline.dataset._joined import Concatenated
from feedline.dataset._location import Location, make_location
from feedline.dataset._map import name_of
from feedline.dataset._origin import Origin, OriginTable
from feedline.dataset._request import Request
from feedline.dataset._runner import StageRunner
from feedline.dataset._token_run import TokenRun
from feedline.dataset._tree import copy_column, copy_sample
from feedline.plan._types import Ids, Keys

STREAM_IDS = 2**48  # the ids that a stream takes up in a mix
ROW_IDS = 1 << 32  # in a chunk, the ids of packed rows start here


class ChunkItems:
    """What is left of a chunk. A document's id is its record's place there, by which a worker that dies is blamed."""

    def __init__(self, samples: Any, ids: Ids, keys: Keys, origins: OriginTable | list[Origin]) -> None:
        self.samples, self.ids, self.keys, self.origins = samples, ids, keys, origins

    def keep(self, rows: Ids, samples: Any = None) -> "ChunkItems":
        """Some of them, perhaps with other samples."""
        samples = [self.samples[row] for row in rows.tolist()] if samples is None else samples
        origins = self.origins
        origins = origins.take(rows) if isinstance(origins, OriginTable) else [origins[row] for row in rows.tolist()]
        return ChunkItems(samples, self.ids[rows], self.keys[rows], origins)

    def __getitem__(self, sample: int) -> Any:
        return self.samples[int(self.ids.searchsorted(sample))]

    def copy_samples(self, ids: Ids) -> Any:
        """A stage that fails halfway must not have changed them for the next try."""
        if len(ids) < len(self.ids):
            return [copy_sample(self[sample]) for sample in ids.tolist()]
        if not isinstance(self.samples, Columns):
            return list(map(copy_sample, self.samples))
        return Columns._of({name: copy_column(column) for name, column in self.samples._by_name.items()}, len(ids))

    def get(self, sample: int) -> Origin:
        return self.origins[int(self.ids.searchsorted(sample))]


class StreamItems(Content):
    def __init__(self, *below: Content, identity: str | None = None, classes: list[str] | None = None) -> None:
        super().__init__(STREAM_IDS, *below)
        self._identity, self._classes = identity or digest("stream"), classes

    def fetch(self, request: Request, runner: StageRunner) -> Iterable[Any]:
        if isinstance(runner.items, ChunkItems):
            return runner.items.copy_samples(request.origin)  # type: ignore[no-any-return]
        return list(map(copy_sample, self.take_items(request, runner)))

    def take_items(self, request: Request, runner: StageRunner) -> list[Any]:
        """For a stage that will not change them."""
        return list(map(runner.items.__getitem__, request.origin.tolist()))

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


class Gathering(StreamItems):
    """Selects among the samples of the content below, and makes items of those. This base keeps them all."""

    lays_out = False  # whether `fetch` makes a whole batch, at little cost
    words = ""  # its part of the recipe
    row_tokens = 0  # the length of rows that run on from chunk to chunk, where the lane counts tokens
    # If results depend on where chunks are cut: the bytes of a chunk, and the most that one record counts for.
    closed_chunks: tuple[int, int] | None = None

    def __init__(self, content: Content) -> None:
        super().__init__(content, identity=content.fingerprint(), classes=content.classes())
        self.call = name_call()
        self.holds_gil = False  # the batches above it are separate tasks from its chunks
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

    def select(self, samples: Iterable[Any], request: Request, runner: StageRunner) -> tuple[Sequence[int], Any]:
        """The places of the samples that go on, and those samples. One that is bad raises a `SampleError`."""
        return range(len(request.ids)), materialize(samples)

    def gather(self, items: ChunkItems) -> ChunkItems:
        """From all the selected samples of a chunk."""
        return items

    def join(self, samples: Any) -> TokenRun:
        """In place of `gather`, where the lane counts tokens."""
        raise NotImplementedError


def is_laid_out(content: Content) -> bool:
    """Whether a batch of it needs nothing beyond laying out the packed rows of streams."""
    if isinstance(content, Concatenated):
        return all(map(is_laid_out, content.children))
    return isinstance(content, Gathering) and content.lays_out


class Filtered(Gathering):
    words = ".filter()"

    def __init__(self, content: Content, fn: Callable[[Any], object]) -> None:
        super().__init__(content)
        self.fn, self.label = fn, f"filter `{name_of(fn)}`"
        self.chunks_hold_gil = self.needs_seeds = True
        self.user_stages += 1

    def select(self, samples: Iterable[Any], request: Request, runner: StageRunner) -> tuple[Sequence[int], Any]:
        judged = runner.call_each(self, request, lambda sample: (sample, bool(self.fn(sample))), samples)
        kept = {row: sample for row, (sample, is_kept) in enumerate(judged) if is_kept}
        return list(kept), list(kept.values())
