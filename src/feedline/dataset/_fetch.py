"""Reads samples in the calling thread, outside any loader."""

import contextlib
from typing import Any

import numpy as np

from feedline.dataset._columns import materialize
from feedline.dataset._content import Content
from feedline.dataset._order import Order, pass_of
from feedline.dataset._request import Projection, Request
from feedline.dataset._runner import StageRunner
from feedline.workers._generators import preserve_globals


def fetch_samples(content: Content, order: Order, positions: range, wanted: Projection | None = None) -> Any:
    """The samples at some positions of the first pass with seed 0."""
    ids, keys, passes, _ = order.draw(np.arange(positions.start, positions.stop), pass_of(0, 0))
    seeded = content.needs_seeds
    with preserve_globals() if seeded else contextlib.nullcontext():
        return materialize(content.fetch(Request(ids, keys, passes, ids, wanted), StageRunner(seeded=seeded)))
