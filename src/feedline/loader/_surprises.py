"""Warnings about what a topology does to a loader's steps."""

import warnings

from feedline.dataset._iterable_stream import IterableStream
from feedline.schedule._base import Schedule
from feedline.schedule._fixed import FixedSchedule
from feedline.topology._shard import ShardSpec


def warn_of_surprises(schedule: Schedule, shard_spec: ShardSpec, *, pairs_rows: bool) -> None:
    """`pairs_rows` says that `map_batch` refuses a batch with an odd number of rows."""
    shares, size, messages = shard_spec.ranks * shard_spec.accumulate, schedule.order.size, []
    if schedule.is_empty():
        messages.append(f"the dataset's {size} samples make no step, so the loader yields nothing")
    elif isinstance(schedule, FixedSchedule):
        if schedule.batch % shares:
            messages.append(
                f"global_batch_size={schedule.batch} does not divide into {shares} shares, so batches differ by a row; "
                "sum the loss over a batch's rows and divide it by info.global_rows (with_info=True gives info), "
                "then multiply it by the data ranks if their gradients are averaged"
            )
        left = 0 if size is None else (size - schedule.anchor.position) % schedule.batch or size % schedule.batch
        if schedule.policy.tail == "keep" and 0 < left < shares and shard_spec.addressed is None:
            messages.append(
                f"an epoch's last step has {left} rows for {shares} shares, so some batches will have zero rows; "
                'if the training step cannot take them, use tail="drop", or tail="pad" and with_info=True'
            )
        if pairs_rows and schedule.policy.tail == "keep" and left % (2 * shares):
            messages.append(
                f"an epoch's last step has {left} rows for {shares} share(s), and Mixup will fail there on an odd "
                'batch; use tail="drop", or tail="pad" and with_info=True'
            )
    if 0 < schedule.order.lanes < shard_spec.ranks:
        streams = isinstance(schedule.order, IterableStream)
        messages.append(
            f"{shard_spec.ranks} data ranks share {schedule.order.lanes} lanes, so together they read the data about "
            f"{shard_spec.ranks / schedule.order.lanes:.3g} times a pass; give shuffle() more lanes"
            + (", and the stream at least as many shards" if streams else "")
        )
    for message in messages:
        warnings.warn(message, stacklevel=5)
