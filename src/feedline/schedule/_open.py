"""Chooses the schedule for a dataset and a batching policy."""

from feedline.batching._like_samples import LikeSamples
from feedline.batching._policy import FixedSize, PoolPolicy
from feedline.dataset._dataset import Dataset
from feedline.schedule._base import Schedule
from feedline.schedule._fixed import FixedSchedule
from feedline.schedule._like import LikeSchedule


def make_schedule(
    dataset: Dataset,
    policy: FixedSize | PoolPolicy | LikeSamples,
    *,
    seed: int,
    steps_per_epoch: int | None,
    replacements: bool,
) -> Schedule:
    """A stream takes only a `FixedSize`. With `replacements`, rows come with what may replace them."""
    order = (dataset if steps_per_epoch is None else dataset.repeat())._order
    common = (dataset._content.fingerprint(), seed, steps_per_epoch)
    if isinstance(policy, PoolPolicy):
        from feedline.schedule._pooled import PooledSchedule

        return PooledSchedule(order, *common, policy)
    if isinstance(policy, LikeSamples):
        return LikeSchedule(order, *common, policy, replacements=replacements)
    if order.streams:
        from feedline.schedule._stream import StreamSchedule

        return StreamSchedule(order, *common, policy, replacements=replacements)
    return FixedSchedule(order, *common, policy)
