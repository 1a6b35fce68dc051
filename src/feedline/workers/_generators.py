"""Seeds the global generators that existing transforms draw from."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


def torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def seed_globals(key: int) -> None:
    # NumPy and torch seed the same algorithm in the same way from 32 bits, so each gets its own half of the key.
    random.seed(key)
    np.random.seed(key >> 32)
    if (generator := torch_generator()) is not None:
        generator.manual_seed(key & 0xFFFFFFFF)


@contextlib.contextmanager
def preserve_globals() -> Iterator[None]:
    """Leaves the generators as they were."""
    generator = torch_generator()
    saved = random.getstate(), np.random.get_state(legacy=False), None if generator is None else generator.get_state()
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        if generator is not None:
            generator.set_state(saved[2])
        elif (generator := torch_generator()) is not None:
            generator.seed()  # user code imported torch, whose generator starts unpredictable
