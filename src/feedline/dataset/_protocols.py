"""The two extension points, and the further hooks that feedline's own sources and transforms use."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import Any, Protocol, runtime_checkable

from feedline.plan._types import Ids, Keys


@runtime_checkable
class Source(Protocol):
    """Samples that can be read by id. It is thread-safe and picklable.

    Optional attributes: `block_sizes` (runs of ids that are cheap to read together), `lengths` (one for each sample)
    and `fingerprint` (a string made from relative names and sizes; never the root or a modification time).
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, ids: Ids) -> Sequence[Any]:
        """Returns one sample for each id, in that order. Ids may repeat."""


@runtime_checkable
class Transform(Protocol):
    """Changes many samples in one call. A call that fails is retried row by row to find the culprit."""

    @abstractmethod
    def apply(self, samples: Sequence[Any], keys: Keys) -> Sequence[Any]:
        """Returns as many samples. Result i depends on `samples[i]` and `keys[i]` alone."""


class BuiltinSource(ABC):
    """A source that runs no user code, so threads suit it."""

    fingerprint: str | None = None
    classes: list[str] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read_fields(self, ids: Ids, wanted: Container[Any] | None) -> Sequence[Any]:
        """As `Source.read`. Fields that are not in `wanted` may be left out; `None` wants all.

        `SourceError` says that the files as a whole are at fault. Any other exception is put down to a sample.
        """

    def read(self, ids: Ids) -> Sequence[Any]:
        return self.read_fields(ids, None)

    def describe(self, index: int) -> str | None:
        """Where a sample lies, for messages: a path, or a file and line. It holds no credentials."""
        return None

    def layout(self) -> tuple[Ids, int] | None:
        """The samples in each block and the data's size in bytes, from the data alone; `None` if any order reads well.

        The default lanes, and so the sample order, follow from it.
        """
        return None

    def wants_lanes(self) -> bool:
        """Whether `shuffle()` keeps to the blocks of `layout` by default, once the data is large."""
        return True

    def field_lengths(self, field: str | None) -> Ids | None:
        """Each sample's length in `field` (`None`: the only field that has one), where that is cheap to know."""
        return None

    def is_remote(self) -> bool:
        """Whether reads wait on a network, so that the loader should call `read_ahead`."""
        return False

    def read_ahead(self, ids: Ids) -> None:  # noqa: B027
        """Starts to fetch samples that a worker on this machine will read soon. It neither blocks nor raises."""


class BuiltinTransform(ABC):
    """A transform that runs no user code. `apply` may return one array whose first axis is the rows."""

    _prefers_processes = False  # for one that takes the GIL so often that threads would wait on the trainer

    @property
    def _is_random(self) -> bool:
        """Whether the results depend on the keys."""
        return False

    @abstractmethod
    def apply(self, samples: Sequence[Any], keys: Keys) -> Sequence[Any]: ...
