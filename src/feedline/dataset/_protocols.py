"""The two extension points. feedline's own sources and transforms derive from them like anyone else's.

Members named like `_this_` are private hooks, which the built-in classes override. The trailing underscore keeps them
apart from whatever private names a user's subclass has.
"""

import functools
import inspect
from abc import ABCMeta, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.dataset._form import Form
from feedline.errors import ConfigError
from feedline.plan._types import Ids, Keys
from feedline.storage._file import File
from feedline.workers._context import current

_ASSUMED_SAMPLE_BYTES = 1024  # for sources that give blocks and no size

if TYPE_CHECKING:
    _ProtocolMeta = ABCMeta
else:
    _ProtocolMeta = type(Protocol)


class _RequiredMethodsSuffice(_ProtocolMeta):
    """Makes `isinstance` and `issubclass` ask for the abstract methods alone, and not for the optional members too."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return _has_methods(instance, cls) if cls in (Source, Transform) else super().__instancecheck__(instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return _has_methods(subclass, cls) if cls in (Source, Transform) else super().__subclasscheck__(subclass)


def _has_methods(candidate: Any, base: ABCMeta) -> bool:
    return all(getattr(candidate, name, None) is not None for name in base.__abstractmethods__)


class Layout(NamedTuple):
    """How samples are stored. The default lanes, and so the sample order, follow from it."""

    block_sizes: Ids  # the samples in each block
    nbytes: int
    wants_lanes: bool  # whether `shuffle()` keeps to the blocks by default, once the data is large


class FilePart(NamedTuple):
    file: File
    start: int
    size: int


class SupportsRead(Protocol):
    """All that a source must have, for type checkers."""

    def __len__(self) -> int: ...

    def read(self, ids: Ids, /) -> Any: ...


class SupportsApply(Protocol):
    """All that a transform must have, for type checkers."""

    def apply(self, samples: Any, keys: Keys, /) -> Any: ...


@runtime_checkable
class Source(Protocol, metaclass=_RequiredMethodsSuffice):
    """Samples that can be read by id. It is thread-safe and picklable, and needs only `__len__` and `read`.

    It may also have `block_sizes` (runs of ids that are cheap to read together), `lengths` (one for each sample),
    `classes` (their names, in label order) and `fingerprint` (a string made from relative names and sizes; never the
    root or a modification time).
    """

    # Whether threads suit `read`: it runs little Python, and draws nothing from the global random generators.
    releases_gil: bool = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, ids: Ids) -> Sequence[Any]:
        """Returns one sample for each id, in that order, as a list, an array or `Columns`. Ids may repeat.

        If the method has a parameter `wanted`, it may leave out each field for which `name in wanted` is false; `None`
        wants all. A `SourceError` blames the files as a whole, and any other exception blames a sample.
        """

    def describe(self, id: int) -> str | None:
        """Where a sample lies, for messages: a path, or a file and line. It holds no credentials."""
        return None

    def read_ahead(self, ids: Ids) -> None:
        """Starts to fetch samples that this machine will read soon. It runs in the trainer, so it must not wait."""
        return None

    @staticmethod
    def allocate(shape: int | Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        """As `numpy.empty`, in the batch's own buffer. Filled and returned, it reaches the trainer with no copy."""
        return _allocate(shape, dtype)

    def _layout_(self) -> Layout | None:
        """`None` if any order reads well."""
        if (sizes := _get_counts(self, "block_sizes")) is None:
            return None
        if sizes.sum() != len(self):
            raise ConfigError(
                f"{type(self).__name__}.block_sizes add up to {sizes.sum()}, but it has {len(self)} samples"
            )
        return Layout(sizes, len(self) * _ASSUMED_SAMPLE_BYTES, True)

    def _lengths_(self, field: str | None) -> Ids | None:
        """Each sample's length in `field` (`None`: the only field that has one), where that is cheap to know."""
        lengths = _get_counts(self, "lengths")
        if lengths is not None and len(lengths) != len(self):
            raise ConfigError(f"{type(self).__name__} has {len(lengths)} lengths for {len(self)} samples")
        return lengths

    def _form_(self) -> Form:
        """How the fields appear in every batch, whichever rows share it. A record's form names all its fields."""
        return None

    def _stored_fields_(self, ids: Ids) -> list[frozenset[Any]] | None:
        """The fields of some samples, if samples may differ in them and that is cheap to know."""
        return None

    def _file_parts_(self, ids: Ids, field: Any) -> list[FilePart | None] | None:
        """Where the bytes of a field lie as they are, so that their start can be read alone."""
        return None

    def _version_(self) -> Sequence[Any] | None:
        """Parts of a cache key, such as files, that change whenever any sample does."""
        return None

    def _locate_(self, id: int) -> tuple[str | None, int]:
        """The file that holds a sample, and its row there."""
        return None, id

    def _is_remote_(self) -> bool:
        """Whether reads wait on slow storage, so that the loader should call `read_ahead`."""
        return overrides(self, "read_ahead")


@runtime_checkable
class Transform(Protocol, metaclass=_RequiredMethodsSuffice):
    """Changes many samples in one call. A call that fails is retried row by row to find the culprit.

    Its class may also set `random`, or have it as a property: whether the results depend on the keys.
    """

    # Whether threads suit `apply`: it runs little Python, and draws nothing from the global random generators.
    releases_gil: bool = False
    # Whether `apply` leaves its inputs and the global generators alone, and so needs neither copies nor seeds.
    _pure_: bool = False

    @abstractmethod
    def apply(self, samples: Sequence[Any], keys: Keys) -> Sequence[Any]:
        """Returns as many samples, as a list, one stacked array or `Columns`.

        Result i depends on `samples[i]` and `keys[i]` alone.
        """

    @staticmethod
    def allocate(shape: int | Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        """As `numpy.empty`, in the batch's own buffer. Filled and returned, it reaches the trainer with no copy."""
        return _allocate(shape, dtype)

    def _result_form_(self, given: Form) -> Form:
        """How the results appear in every batch, for inputs of the form `given`."""
        return None


def _allocate(shape: int | Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    return current().empty(tuple(shape) if isinstance(shape, Sequence) else (shape,), dtype)


def _get_counts(source: Source, name: str) -> Ids | None:
    if (values := getattr(source, name, None)) is None:
        return None
    counts = np.asarray(values)
    if counts.ndim != 1 or (counts.size and (counts.dtype.kind not in "iu" or counts.min() < 0)):
        raise ConfigError(f"{type(source).__name__}.{name} must be a sequence of whole numbers")
    return counts.astype(np.int64, copy=False)


# The functions below read the optional members. A user's class may have the same names for other things, or forward
# every name to an object that it wraps, so none trusts a bare `getattr`.


def inherits(extension: object, base: type) -> bool:
    """Unlike `isinstance`, which is true of anything with the required methods."""
    return base in type(extension).__mro__


def declares(extension: object, flag: str) -> bool:
    return inspect.getattr_static(extension, flag, None) is not None and bool(getattr(extension, flag))


def declared_random(transform: object) -> bool | None:
    """`None` unless a subclass of `Transform` says. An instance's own `random` is a generator, or an option."""
    if not inherits(transform, Transform):
        return None
    found = inspect.getattr_static(type(transform), "random", None)
    if isinstance(found, functools.cached_property):
        found = found.func(transform)
    elif isinstance(found, property):
        found = getattr(transform, "random", None)
    elif "random" in getattr(transform, "__dict__", ()) and not declares(transform, "_pure_"):
        return None  # the class's value is only the default of a dataclass field
    return bool(found) if isinstance(found, bool | np.bool_) else None


def overrides(source: object, method: str) -> bool:
    """Whether a subclass of `Source` has its own form of one of the methods that take one argument."""
    if not inherits(source, Source) or inspect.getattr_static(source, method) is vars(Source)[method]:
        return False
    try:
        inspect.signature(getattr(source, method)).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def takes_wanted(source: SupportsRead) -> bool:
    try:
        parameter = inspect.signature(source.read).parameters.get("wanted")
    except (TypeError, ValueError):  # compiled code may have no signature
        return False
    return parameter is not None and (parameter.default is None or parameter.default is parameter.empty)
