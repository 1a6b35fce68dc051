"""What a sampler that shuffles needs, besides its position, to be brought back into the middle of a pass.

Its own state often gives the position and not the order: it may hold its generator as the shuffle left it, or not at
all, or have wrapped round by the last batch. Drawing the pass again from its start is right for all of these.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

START_KEY = "sampler_start"


class PassStart(NamedTuple):
    """A sampler's own state as its pass began, and how many items it has given since."""

    own: Any
    items: int = 0
    digest: int | None = None  # of the last of them, if this rank is to draw the same ones


def drop_digest(entries: dict[str, Any]) -> None:
    """For a state from another rank or number of ranks, which drew other items."""
    if START_KEY in entries:
        entries[START_KEY] = entries[START_KEY] | {"digest": None}


def may_hold_generator(state: Any) -> bool:
    """False for a state of counts, epochs, seeds and names."""
    if isinstance(state, Mapping):
        return any(map(may_hold_generator, state.values()))
    if isinstance(state, int):
        return state.bit_length() > 64
    return not isinstance(state, float | str | None)
