"""`global_batch_tokens`: steps of similar lengths that hold at most a number of tokens."""

import copy
import warnings
from collections.abc import Callable
from typing import Self

import numpy as np

from feedline.batching._policy import PoolPolicy, SamplePool
from feedline.dataset._content import Content
from feedline.dataset._lengths import length_lookup
from feedline.errors import ConfigError
from feedline.plan import _budget
from feedline.plan._types import Ids

# Larger data is checked against the budget a pool at a time, so that starting stays quick.
_CHECKED_UP_FRONT = 1 << 24
_SCAN = 1 << 16


class TokenBudget(PoolPolicy):
    option = "global_batch_tokens"
    measures = "lengths"
    pool_steps = _budget.POOL_STEPS
    setting: int

    def __init__(self, content: Content, budget: int, tail: str) -> None:
        if (lookup := length_lookup(content)) is None:
            raise ConfigError(
                "global_batch_tokens needs each sample's length, which this data does not record; "
                'write ds.measure(lambda sample: len(sample["tokens"]), cache_key="...").shuffle()'
            )
        if lookup.is_fractional:
            raise ConfigError("global_batch_tokens counts whole tokens, and `measure` gave floats; use batch_tokens")
        self.setting, self._tail, self._content, self._lengths_of = budget, tail, content, lookup
        if content.size <= _CHECKED_UP_FRONT:
            for start in range(0, content.size, _SCAN):
                self._check_fits(np.arange(start, min(start + _SCAN, content.size)))

    def _check_fits(self, ids: Ids) -> None:
        lengths = self._lengths_of(ids)
        if (longest := int(lengths.max())) > self.setting:
            raise ConfigError(
                f"{self._content.describe(int(ids[lengths.argmax()]))} has {longest:,} tokens, more than "
                f"global_batch_tokens={self.setting}; raise the budget, or filter or pack the long samples"
            )

    def with_setting(self, setting: int | str) -> Self:
        twin = copy.copy(self)
        twin.setting = int(setting)
        return twin

    def measure(self, ids_at: Callable[[int, int], Ids], start: int, limit: int | None) -> Ids:
        return _budget.pool_costs(lambda first, stop: self._lengths_of(ids_at(first, stop)), start, limit, self.setting)

    def cut(self, pool: SamplePool, rows: Ids) -> list[Ids]:
        costs = pool.values[rows]
        if len(overlong := rows[costs > self.setting]):
            self._check_fits(pool.ids_of(overlong))
        return [rows[step] for step in _budget.cut(costs, pool.copies[rows], self.setting, pool.key)]

    def arrange(self, values: Ids, lane_ranks: Ids | None) -> Ids:
        return _budget.balanced_order(values) if lane_ranks is None else super().arrange(values, lane_ranks)

    def edges(self, values: Ids, shares: int) -> Ids:
        if len(values) < shares:
            if self._tail == "pad":
                return np.arange(shares + 1)
            warnings.warn(
                f"global_batch_tokens={self.setting} gives some steps fewer rows than their {shares} shares (data "
                "ranks x accumulate), so some batches have no rows; raise the budget, "
                'or use tail="pad" and with_info=True',
                stacklevel=1,
            )
        return _budget.share_edges(values, shares)
