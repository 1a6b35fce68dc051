"""Two kinds of batching policy. `_like_samples.py` has a third, whose steps are made of whole batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from feedline.plan._types import Ids


class FixedSize(NamedTuple):
    """Each step is the next `rows` rows of the order, so any step is found by arithmetic."""

    rows: int
    tail: str

    def count_steps(self, rows: int) -> int:
        return rows // self.rows if self.tail == "drop" else -(-rows // self.rows)

    def padded_size(self, rows: int) -> int:
        return self.rows if self.tail == "pad" else rows


class SamplePool(NamedTuple):
    """Consecutive rows of the order, within one pass, which a policy may arrange as it likes."""

    values: Ids  # what `PoolPolicy.measure` gave for each row
    copies: Ids  # equal for rows that hold the same sample
    key: int | None  # for shuffling the steps; `None` if the data is not shuffled
    ids_of: Callable[[Ids], Ids]  # from rows to their samples' ids


class PoolPolicy(ABC):
    """Forms steps from a number that each sample has, such as its length, one pool of rows at a time.

    Every result must follow from the arguments and from `setting` alone, since a resume plans its pool again.
    """

    option: str  # the loader's argument, for messages
    measures: str  # what the numbers are, for messages
    pool_steps: int  # about how many steps a pool makes
    setting: int | str  # all that decides `measure` and `cut`; states record it

    @abstractmethod
    def with_setting(self, setting: int | str) -> Self:
        """This policy as a state recorded it, to find the rows that were given before the setting changed."""

    @abstractmethod
    def measure(self, ids_at: Callable[[int, int], Ids], start: int, limit: int | None) -> Ids:
        """A number for each row of the pool that begins at position `start`, and so the pool's size.

        `ids_at(a, b)` gives the ids at positions a to b. The pool ends by `limit`.
        """

    @abstractmethod
    def cut(self, pool: SamplePool, rows: Ids) -> list[Ids]:
        """These `rows` of the pool as one or more steps, in the order that they are to come."""

    def arrange(self, values: Ids, lane_ranks: Ids | None) -> Ids:
        """The order of a step's rows. Sorted by `lane_ranks`, each rank's slice reads few lanes."""
        return np.arange(len(values)) if lane_ranks is None else np.argsort(lane_ranks)

    def edges(self, values: Ids, shares: int) -> Ids | None:
        """Where to cut an arranged step into shares; `None` for equal counts. Rows past its end are filler."""
        return None
