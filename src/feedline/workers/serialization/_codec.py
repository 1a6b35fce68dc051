"""Pickles tasks and results on their way between the trainer and its own workers."""

import functools
import io
import pickle
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from feedline.workers._buffers import SMALL
from feedline.workers.serialization import _exceptions
from feedline.workers.serialization._arrays import Reduced, reduce_by_copy, reduce_tensor

# Moves a large array by some other way than the pickle, and returns the arguments that `Fetch` finds it by.
Place = Callable[[NDArray[Any]], tuple[Any, ...]]
Fetch = Callable[..., NDArray[Any]]


class Codec:
    """One side's pickler.

    A class that cannot be imported (one from a notebook, say) travels as its number in `classes`, which both sides
    hold. Sent back by value, it would be slow, and would overwrite the methods of the trainer's own class.
    """

    def __init__(self, classes: Iterable[type], *, in_trainer: bool) -> None:
        self._classes = dict(enumerate(classes))
        self._references: dict[int, tuple[Any, ...]] = {id(kind): (i,) for i, kind in self._classes.items()}
        self._importable: dict[int, object] = {}
        self._in_trainer = in_trainer
        self._teaching = threading.Lock()

    def dumps(self, value: Any, place: Place | None = None, *, chains: bool = True, least: int = SMALL) -> bytes:
        """`place` gets the arrays of at least `least` bytes."""
        file = io.BytesIO()
        _CodecPickler(file, self, place, chains, least).dump(value)
        return file.getvalue()

    def loads(self, data: Any, fetch: Fetch | None = None) -> Any:
        unpickler = _CodecUnpickler(io.BytesIO(data))
        unpickler.hooks = {"_array": fetch, "_class": self._find_class, "_error": self._decode_error}
        return unpickler.load()

    def _find_class(self, number: int, definition: bytes = b"") -> type:
        if number not in self._classes:
            self._classes[number] = kind = pickle.loads(definition)
            self._references[id(kind)] = (number,)
        return self._classes[number]

    def _decode_error(self, links: list[_exceptions.Link]) -> BaseException:
        return _exceptions.decode(links, self.loads)

    def _reduce_code(self, code: Any, by_value: Callable[[Any], Any]) -> Any:
        if id(code) in self._importable:
            return NotImplemented
        if id(code) not in self._references:
            reduced = by_value(code)
            if reduced is NotImplemented:
                self._importable[id(code)] = code
            if reduced is NotImplemented or not (self._in_trainer and isinstance(code, type)):
                return reduced
            # A class that was not in the job, such as that of a stream's items, takes its definition along.
            with self._teaching:
                number = len(self._classes)
                self._references[id(code)] = (number, cloudpickle.dumps(code))
                self._classes[number] = code
        return _class, self._references[id(code)]


class _CodecPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, codec: Codec, place: Place | None, chains: bool, least: int) -> None:
        super().__init__(file, protocol=5)
        self._codec = codec
        self._place = place
        self._chains = chains
        self._least = least

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray or kind is np.memmap:
            return NotImplemented if value.dtype.hasobject else self._reduce_array(value)
        if kind is types.FunctionType or issubclass(kind, type):
            return self._codec._reduce_code(value, super().reducer_override)
        if self._chains and issubclass(kind, BaseException):
            dumps = functools.partial(self._codec.dumps, chains=False)
            return _error, (_exceptions.encode(value, dumps, self._codec.loads),)
        return reduce_tensor(value) or NotImplemented

    def _reduce_array(self, array: NDArray[Any]) -> Reduced:
        if self._place is None or array.nbytes < self._least:
            return reduce_by_copy(array)
        return _array, self._place(array)


class _CodecUnpickler(pickle.Unpickler):
    hooks: dict[str, Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.hooks[name] if module == __name__ else super().find_class(module, name)


def _hook(name: str) -> Callable[..., Any]:
    """A function that exists to be named in a pickle; `_CodecUnpickler` puts the receiving side's own in its place."""

    def hook(*args: Any) -> Any:
        raise pickle.UnpicklingError("this pickle can be read only by a Codec")

    hook.__name__ = hook.__qualname__ = name
    return hook


_array, _class, _error = _hook("_array"), _hook("_class"), _hook("_error")
