"""Checks of arguments, with the value in the message."""

import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

from feedline.errors import ConfigError


def check_int(name: str, value: Any, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name}={value!r} must be a whole number of at least {least}")
    return int(value)


def check_optional_int(name: str, value: Any, *, least: int = 1) -> int | None:
    return None if value is None else check_int(name, value, least=least)


def check_amount(name: str, value: Any) -> float:
    """A finite number that is not negative. Whole numbers stay whole."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < float("inf"):
        raise ConfigError(f"{name} is {value!r}; it must be a finite number that is not negative")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"{name}={value!r} is unknown; use one of {', '.join(map(repr, choices))}")
    return value


def check_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise ConfigError(f"{name} must be callable, and {value!r:.80} is not")


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ConfigError(f"{name}={value!r} must be True or False")
    return bool(value)
