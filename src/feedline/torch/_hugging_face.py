"""What the drop-in knows of Hugging Face's streams."""

import itertools
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any


def is_hugging_face_stream(dataset: Any) -> bool:
    """Such a stream begins each pass afresh from its epoch, or else at the last state that it was ever given."""
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def resume_stream(dataset: Any, state: Any, rows: int) -> Iterator[Any]:
    """The items after `state`, which was taken after `rows` of them. Later passes are left whole."""
    dataset.load_state_dict(state)
    try:
        items = iter(dataset)
        first = list(itertools.islice(items, 1))
    except LookupError as error:
        # A worker's state is first tried on the whole stream, which fails if the shuffle interleaves fewer files.
        warnings.warn(f"the Hugging Face stream cannot load its own state ({error!r}), and is replayed", stacklevel=2)
        items, first = itertools.islice(dataset, rows, None), []
    finally:
        dataset.load_state_dict({})
    yield from first
    yield from items


def has_shuffle_buffer(dataset: Any) -> bool:
    return "BufferShuffledExamplesIterable" in _name_stages(dataset)


def has_state_ahead_of_rows(dataset: Any) -> bool:
    """Before datasets 5.0.1, a `map` or `filter` over Arrow tables counts a table as read from its first row on."""
    names = _name_stages(dataset)
    maps = names & {"MappedExamplesIterable", "FilteredExamplesIterable"}
    if not maps or not any("Arrow" in name for name in names):
        return False
    return [int(part) for part in re.findall(r"\d+", sys.modules["datasets"].__version__)] < [5, 0, 1]


def _name_stages(dataset: Any) -> set[str]:
    """Also of a stream that is an attribute, whose state the dataset may pass on as its own."""
    parts = dataset, *getattr(dataset, "__dict__", {}).values()
    stages = [part._ex_iterable for part in parts if is_hugging_face_stream(part)]
    for stage in stages:
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return {type(stage).__name__ for stage in stages}
