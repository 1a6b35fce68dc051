"""What a sampler that shuffles needs, besides its position, to be brought back into the middle of a pass.

Its own state often gives the position and not the order: it may hold its generator as the shuffle left it, or not at
all, or have wrapped round by the last batch. Drawing the pass again from its start is right for all of these.
"""

import copy
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

START_KEY = "sampler_start"
LONG_PASS = 1 << 18  # items, which take seconds to draw if each needs a call to a generator


class PassStart(NamedTuple):
    """A sampler's own state as its pass began, and how many items it has given since."""

    own: Any
    items: int = 0
    digest: int | None = None  # of the last of them; None if another rank drew them


def fit_start(entries: dict[str, Any], saved: list[int], now: list[int]) -> None:
    """Adapts a state to the rank and number of ranks that load it. A count of items holds for one such number only."""
    if saved[1] != now[1]:
        entries.pop(START_KEY, None)
    elif saved != now and START_KEY in entries:
        entries[START_KEY] = entries[START_KEY] | {"digest": None}


def find_order_parts(state: Any) -> list[Any]:
    """What may be a generator's state or a permutation: all but counts, epochs, seeds and names."""
    if isinstance(state, Mapping):
        return [part for value in state.values() for part in find_order_parts(value)]
    is_plain = state.bit_length() <= 64 if isinstance(state, int) else isinstance(state, float | str | None)
    return [] if is_plain else [state]


def make_undo(sampler: Any) -> Callable[[], None]:
    """A function that sets back a sampler's attributes and generators, which its own state may leave out."""
    attributes = getattr(sampler, "__dict__", {})
    kinds = random.Random, np.random.Generator, np.random.RandomState
    saved = {name: copy.deepcopy(value) if isinstance(value, kinds) else value for name, value in attributes.items()}
    generators = [(value, value.get_state()) for value in saved.values() if isinstance(value, torch.Generator)]

    def undo() -> None:
        attributes.clear()
        attributes.update(saved)
        for generator, state in generators:
            generator.set_state(state)

    return undo
