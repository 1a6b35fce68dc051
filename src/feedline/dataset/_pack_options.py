"""The arguments of `pack`, checked."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from feedline._checks import check_choice, check_int
from feedline.errors import ConfigError

_LONGEST_ROW = 1 << 31


class PackOptions(NamedTuple):
    length: int
    field: str
    mode: str
    overlong: str
    pad: Mapping[str, float] | None
    first: Mapping[str, float | None] | None
    keep: Any  # once checked, a tuple of names

    def checked(self) -> "PackOptions":
        length = check_int("length", self.length)
        if length > _LONGEST_ROW:
            raise ConfigError(f"length={length} is more than the {_LONGEST_ROW} tokens that a row can hold")
        check_choice("mode", self.mode, ("concat", "best_fit"))
        check_choice("overlong", self.overlong, ("split", "truncate", "error"))
        for option, values in (("pad", self.pad), ("first", self.first)):
            if values is not None and not isinstance(values, Mapping):
                raise ConfigError(f"{option} maps fields to values, as in {option}={{{self.field!r}: {values!r}}}")
        keep = self.keep or ()
        keep = tuple(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else (keep,)
        if not all(isinstance(name, str) for name in keep):
            raise ConfigError(f'keep={self.keep!r} must list fields by name, as in keep=["images", "id"]')
        return self._replace(length=length, keep=tuple(dict.fromkeys(keep)))
