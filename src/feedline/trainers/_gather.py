"""Gathers what the processes of an Accelerate job computed, though they hold unequal rows, and some of those filler."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._optional import require
from feedline.dataset._tree import is_tensor
from feedline.errors import ConfigError


class HeldRows(NamedTuple):
    """One process's rows of a step. Where their number is unknown, `valid` has one entry for them all."""

    valid: NDArray[np.bool_]
    data_rank: int  # processes with the same one hold the same rows
    full_size: int | None = None  # the rows of a batch that is not short
    interleaved: bool = False  # whether the step was dealt to the ranks a row at a time


def gather_uneven(accelerator: Any, tensor: Any, counts: Sequence[int]) -> Any:
    """Joins the first `counts[process]` rows of each process's tensor."""
    torch = require("torch", "gathering", extra="torch")
    width = max(*counts, 1)
    tensor = tensor[:width]
    padded = torch.cat([tensor, tensor.new_zeros((width - len(tensor), *tensor.shape[1:]))])
    parts = accelerator.gather(padded).split(width)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def gather_rows(accelerator: Any, values: Any, rows: HeldRows, *, as_objects: bool) -> Any:
    """The values of each real row of a step once, in the step's order. Every process must call it."""
    utils = require("accelerate.utils", "gathering")
    leaves: list[Any] = []
    utils.recursively_apply(leaves.append, values, test_type=lambda _: True)
    as_objects = as_objects or not leaves or not all(map(is_tensor, leaves))
    if accelerator.num_processes == 1:
        if as_objects:
            return _real_objects(values, rows)
        return utils.recursively_apply(lambda leaf: _real(leaf, rows) if leaf.ndim else leaf, values)

    own = [] if as_objects else [_real(leaf if leaf.ndim else leaf[None], rows) for leaf in leaves]
    # All decide together: an empty list alone does not show that the others hold objects, nor an empty tensor its type.
    forms = None if as_objects else [(tuple(leaf.shape), leaf.dtype) for leaf in own]
    ranks, held, all_forms = zip(*utils.gather_object([(rows.data_rank, len(rows.valid), forms)]), strict=True)
    reports = [ranks.index(rank) == process for process, rank in enumerate(ranks)]
    if None in all_forms:
        return _join_objects(
            list(itertools.compress(utils.gather_object([_real_objects(values, rows)]), reports)), rows
        )
    if len({len(forms) for forms in all_forms}) > 1:
        raise ConfigError(
            f"the processes gave gather_for_metrics {[len(forms) for forms in all_forms]} tensors; "
            "for a list with a tensor for each row, pass use_gather_object=True"
        )
    if any(count < shape[0] == max(held) for count, forms in zip(held, all_forms, strict=True) for shape, _ in forms):
        warnings.warn(
            f"gather_for_metrics got {max(held)} values from a process with fewer rows, and keeps them all; if they "
            "come from pad_across_processes(dim=0), leave that out, since the processes may give unequal numbers",
            stacklevel=3,
        )
    joined = (
        _join_tensors(accelerator, *leaf, reports, rows) for leaf in zip(own, zip(*all_forms, strict=True), strict=True)
    )
    return utils.recursively_apply(lambda _: next(joined), values)


def _real(values: Any, rows: HeldRows) -> Any:
    """`values` is a tensor, an array or a list."""
    valid = rows.valid
    if not valid.any():
        return values[:0]
    if len(values) == rows.full_size:
        values = values[: len(valid)]  # as from `loss.repeat(batch_size)` on a short batch
    if valid.all():
        return values
    if len(values) == len(valid):
        return list(itertools.compress(values, valid)) if isinstance(values, list) else values[valid.nonzero()[0]]
    if len(values) > 1:
        warnings.warn(
            f"gather_for_metrics got {len(values)} values for a batch of {len(valid)} rows, so it cannot leave out the "
            f"{(~valid).sum()} that are copies of other samples; give it one value, or one row of values, for each row",
            stacklevel=2,
        )
    return values


def _real_objects(values: Any, rows: HeldRows) -> Any:
    if isinstance(values, Mapping):
        return {name: _real_objects(value, rows) for name, value in values.items()}
    if is_tensor(values) or isinstance(values, np.ndarray):
        return _real(values if values.ndim else values[None], rows)
    return _real(list(values) if isinstance(values, list | tuple) else [values], rows)


def _dealt_order(counts: Sequence[int]) -> Any:
    return np.argsort(np.concatenate([np.arange(count) for count in counts]), kind="stable")


def _join_objects(parts: list[Any], rows: HeldRows) -> Any:
    if isinstance(parts[0], Mapping):
        return {name: _join_objects([part[name] for part in parts], rows) for name in parts[0]}
    joined = [value for part in parts for value in part]
    counts = [len(part) for part in parts]
    return [joined[row] for row in _dealt_order(counts)] if _is_dealt(counts, rows) else joined


def _is_dealt(counts: Sequence[int], rows: HeldRows) -> bool:
    """Whether the values are one for each row of an interleaved step, in which every rank has equally many."""
    return rows.interleaved and max(counts) == len(rows.valid) and min(counts) >= len(rows.valid) - 1


def _join_tensors(accelerator: Any, tensor: Any, forms: Sequence[Any], reports: list[bool], rows: HeldRows) -> Any:
    counts = [shape[0] * reported for (shape, _), reported in zip(forms, reports, strict=True)]
    found = list(dict.fromkeys((shape[1:], dtype) for shape, dtype in forms if shape[0]))
    if len(found) > 1:
        raise ConfigError(
            f"the processes gave gather_for_metrics rows of different shapes or types, {found}; "
            "pad them with accelerator.pad_across_processes, or pass use_gather_object=True"
        )
    if not len(tensor):
        shape, dtype = found[0] if found else (forms[0][0][1:], forms[0][1])
        tensor = tensor.new_zeros((0, *shape), dtype=dtype)
    joined, counts = gather_uneven(accelerator, tensor, counts), list(itertools.compress(counts, reports))
    return joined[_dealt_order(counts)] if _is_dealt(counts, rows) else joined
