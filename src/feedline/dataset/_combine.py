"""Datasets made of several: `concat`, `zip` and `mix`."""

import builtins
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from feedline._checks import check_amount, check_int
from feedline.dataset._dataset import Dataset
from feedline.dataset._joined import Concatenated, Zipped
from feedline.dataset._mix import Mixed, MixSource
from feedline.dataset._order import Stored
from feedline.dataset._pairing import pair_by_stem, warn_of_mismatched_stems
from feedline.dataset._repeat import Chained
from feedline.dataset._stream import Stream
from feedline.errors import ConfigError
from feedline.plan._mixing import shares_of


def _check_parts(operation: str, datasets: Iterable[Any]) -> list[Dataset]:
    parts = list(datasets)
    if not parts:
        raise ConfigError(f"{operation} needs at least one dataset")
    for part in parts:
        if not isinstance(part, Dataset):
            raise ConfigError(f"{operation} takes datasets, not a {type(part).__name__}; wrap it in fl.from_sequence")
        if operation != "fl.mix" or (isinstance(part._order, Stream) and not part._order.has_shards):
            part._finite(operation)
    return parts


def _warn_of_class_numbers(operation: str, parts: list[Dataset]) -> None:
    numbers: dict[str, int] = {}
    for part in parts:
        for number, name in enumerate(part.classes or ()):
            if name and numbers.setdefault(name, number) != number:
                warnings.warn(
                    f"{operation} joins datasets that number their classes differently: {name!r} is "
                    f"{numbers[name]} in one and {number} in another; give them one class_map, or `map` the "
                    "labels to one numbering and ignore this warning",
                    stacklevel=3,
                )
                return


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """Finite datasets end to end."""
    if isinstance(datasets, Dataset | Mapping) or not isinstance(datasets, Iterable):
        raise ConfigError("fl.concat takes a list of datasets: fl.concat([a, b])")
    parts = _check_parts("fl.concat", datasets)
    _warn_of_class_numbers("fl.concat", parts)
    content = Concatenated([part._content for part in parts])
    if all(isinstance(part._order, Stored) for part in parts):
        return Dataset._of(content)
    return Dataset._of(content, Chained([part._order for part in parts], content.starts.tolist()))


def zip(**datasets: Dataset | str) -> Dataset:
    """Datasets side by side: a sample is a dict with one entry for each.

    They are paired by position, and so need equal lengths. With `on="path"` they are paired by the stem of that field,
    in the order of the first. A dataset that is passed as `on` is an entry like any other.
    """
    # `on` is no parameter of its own, since a dataset of that name must keep its place: saved states depend on it.
    field = str(datasets.pop("on")) if isinstance(datasets.get("on"), str) else None
    parts = dict(builtins.zip(datasets, _check_parts("fl.zip", datasets.values()), strict=True))
    for name, part in parts.items():
        if not isinstance(part._order, Stored):
            raise ConfigError(
                f"{name} was shuffled, ordered or repeated before fl.zip, which would break the pairs; "
                "write fl.zip(a=a, b=b).shuffle()"
            )
    if field is not None:
        return Dataset._of(Zipped(pair_by_stem(parts, field)))
    sizes = {name: len(part) for name, part in parts.items()}
    if len(set(sizes.values())) > 1:
        raise ConfigError(
            f"fl.zip needs equal lengths, and these are {sizes}; for files, "
            'fl.zip(on="path", ...) names those that have no partner'
        )
    contents = {name: part._content for name, part in parts.items()}
    warn_of_mismatched_stems(contents)
    return Dataset._of(Zipped(contents))


def mix(
    datasets: Mapping[str, Dataset],
    *,
    weights: Mapping[str, float] | None = None,
    schedule: Mapping[int, Mapping[str, float]] | None = None,
) -> Dataset:
    """Endless rows from several datasets, in proportion to `weights` (default: equal). Each starts over as it ends.

    `schedule` gives other weights from some rows of the mix on.
    """
    if not isinstance(datasets, Mapping) or not all(isinstance(name, str) for name in datasets):
        raise ConfigError("fl.mix takes datasets by name, which states record: fl.mix({'web': a, 'code': b})")
    parts = _check_parts("fl.mix", datasets.values())
    _warn_of_class_numbers("fl.mix", parts)
    if schedule is not None and not isinstance(schedule, Mapping):
        raise ConfigError("schedule maps rows of the mix to weights, as in schedule={1_000_000: {'web': 1, 'code': 1}}")
    changes = {check_int("a row in schedule", row, least=0): later for row, later in (schedule or {}).items()}
    if weights is not None and 0 in changes:
        raise ConfigError("weights and schedule[0] both give the weights at the start; leave one out")
    shares = {0: _shares(datasets, dict.fromkeys(datasets, 1) if weights is None else weights, "weights")}
    shares |= {row: _shares(datasets, later, f"schedule[{row}]") for row, later in changes.items()}
    content = Concatenated([part._content for part in parts], list(datasets))
    sources = {}
    for name, part, start in builtins.zip(datasets, parts, content.starts[:-1], strict=True):
        if not part and any(phase[name] for phase in shares.values()):
            raise ConfigError(f"the source {name!r} is empty; remove it, or give it weight 0")
        order = part.repeat()._order if part else part._order
        sources[name] = MixSource(order, int(start), part._content.fingerprint())
    return Dataset._of(content, Mixed(sources, shares))


def _shares(datasets: Mapping[str, Dataset], weights: Any, argument: str) -> dict[str, int]:
    if not isinstance(weights, Mapping) or weights.keys() != datasets.keys():
        raise ConfigError(f"{argument} must map exactly the names {list(datasets)} to numbers; got {weights!r}")
    values = [check_amount(f"the weight of {name!r}", weights[name]) for name in datasets]
    if not any(values):
        where = "" if argument == "weights" else f" in {argument}"
        raise ConfigError(f"every weight is 0{where}; give at least one source a positive weight")
    return dict(builtins.zip(datasets, shares_of(values), strict=True))
