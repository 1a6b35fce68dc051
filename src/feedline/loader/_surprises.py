"""Warnings about what a topology does to a loader's steps."""

import warnings
from collections.abc import Iterator

import numpy as np

from feedline.collation._pad import PadCollate
from feedline.dataset._iterable_stream import IterableStream
from feedline.schedule._base import Schedule
from feedline.schedule._fixed import FixedSchedule
from feedline.schedule._like import LikeSchedule
from feedline.topology._shard import ShardSpec

_OTHER_TAILS = 'tail="drop", or tail="pad" and with_info=True'
_ZERO_ROWS = f"some batches will have zero rows; if the training step cannot take them, use {_OTHER_TAILS}"
_LENGTHS_SEEN = 4096
_MANY_GROUPS = 32


def warn_of_surprises(schedule: Schedule, shard_spec: ShardSpec, collate: object, *, pairs_rows: bool) -> None:
    """`pairs_rows` says that `map_batch` refuses a batch with an odd number of rows."""
    shares, size, messages = shard_spec.ranks * shard_spec.accumulate, schedule.order.size, []
    if schedule.is_empty():
        messages.append(f"the dataset's {size} samples make no step, so the loader yields nothing")
    elif isinstance(schedule, FixedSchedule):
        if schedule.batch % shares:
            messages.append(_describe_uneven(schedule.batch, shares))
        left = 0 if size is None else (size - schedule.anchor.position) % schedule.batch or size % schedule.batch
        if schedule.policy.tail == "keep" and 0 < left < shares and shard_spec.addressed is None:
            messages.append(f"an epoch's last step has {left} rows for {shares} shares, so {_ZERO_ROWS}")
        if pairs_rows and schedule.policy.tail == "keep" and left % (2 * shares):
            messages.append(
                f"an epoch's last step has {left} rows for {shares} share(s), and Mixup will fail there on an odd "
                'batch; use tail="drop", or tail="pad" and with_info=True'
            )
    elif isinstance(schedule, LikeSchedule):
        if schedule.policy.is_grouped:
            messages += _find_small_groups(schedule)
        if schedule.policy.traits.limit:
            messages += _find_token_surprises(schedule, collate, shares)
        else:
            messages += _find_group_surprises(schedule, shard_spec, pairs_rows=pairs_rows)
    if 0 < schedule.order.lanes < shard_spec.ranks:
        streams = isinstance(schedule.order, IterableStream)
        messages.append(
            f"{shard_spec.ranks} data ranks share {schedule.order.lanes} lanes, so together they read the data about "
            f"{shard_spec.ranks / schedule.order.lanes:.3g} times a pass; give shuffle() more lanes"
            + (", and the stream at least as many shards" if streams else "")
        )
    for message in messages:
        warnings.warn(message, stacklevel=5)


def _describe_uneven(rows: int, shares: int) -> str:
    return (
        f"global_batch_size={rows} does not divide into {shares} shares, so batches differ by a row; "
        "sum the loss over a batch's rows and divide it by info.global_rows (with_info=True gives info), "
        "then multiply it by the data ranks if their gradients are averaged"
    )


def _find_small_groups(schedule: LikeSchedule) -> Iterator[str]:
    turns = schedule.get_turns()
    small = turns.small_groups
    if schedule.policy.tail == "drop":
        if len(turns.starts) and len(small):  # with no step, an error follows
            yield (
                f'tail="drop" leaves out {len(small):,} whole group(s), of {small.sum():,} samples in all, since they '
                'do not fill one step; use smaller steps or fewer groups, or tail="pad" and with_info=True'
            )
    elif len(small) >= _MANY_GROUPS and 2 * small.sum() > len(turns.members):
        yield (
            f"group_by puts most samples into {len(small):,} groups that do not fill one step, with "
            f"{small.mean():.1f} samples on average; use fewer groups, as by rounding the values"
        )


def _find_group_surprises(schedule: LikeSchedule, shard_spec: ShardSpec, *, pairs_rows: bool) -> Iterator[str]:
    shares = shard_spec.ranks * shard_spec.accumulate
    if schedule.policy.width % shares:
        yield _describe_uneven(schedule.policy.width, shares)
    if schedule.policy.tail != "keep" or (shares == 1 and not pairs_rows):
        return
    rows = schedule.get_turns().count_rows()
    varies = schedule.order.end_of_pass(0) is None  # a mix leaves other rows each time
    if (rows.min(initial=shares) < shares or (varies and shares > 1)) and shard_spec.addressed is None:
        yield f"a group's last step may have fewer rows than its {shares} shares, so {_ZERO_ROWS}"
    if pairs_rows and (varies or (rows % (2 * shares)).any()):
        yield f"a group's last step may give an odd batch, on which Mixup fails; use {_OTHER_TAILS}"


def _find_token_surprises(schedule: LikeSchedule, collate: object, shares: int) -> Iterator[str]:
    policy, traits = schedule.policy, schedule.policy.traits
    if policy.tail == "keep" and shares > 1 and (policy.is_grouped or not schedule.endless):
        whose = "a group's" if policy.is_grouped else "an epoch's"
        yield f"{whose} last step may have fewer batches than its {shares} shares, so {_ZERO_ROWS}"
    if not isinstance(collate, PadCollate) or traits.lengths_of is None:
        return
    lengths = traits.lengths_of(np.arange(min(traits.content.size, _LENGTHS_SEEN)))
    if not traits.padded:
        if lengths.min() < lengths.max():
            yield "pad_collate's padding may take a batch far past batch_tokens; pass count_padding=True"
    elif not traits.lengths_of.is_fractional and (
        (lengths % collate.multiple_of).any() or lengths.min() < (collate.length or 0)
    ):
        yield (
            "batch_tokens counts rows x longest, and pad_collate's length or multiple_of pads further; "
            "for the limit to cover that, round the lengths up in `measure`"
        )
