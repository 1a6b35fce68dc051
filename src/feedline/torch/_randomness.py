"""Everything outside a sampler's code that decides its order: epochs and random generators."""

import base64
from typing import Any

import numpy as np
import torch

from feedline.workers._generators import GlobalState, capture_globals, restore_globals

Snapshot = dict[str, Any]  # plain JSON values


def _encode(data: Any) -> str:
    return base64.b64encode(data.tobytes()).decode()


def _decode(text: str, dtype: type) -> Any:
    return np.frombuffer(base64.b64decode(text, validate=True), dtype).copy()


def _decode_tensor(text: str) -> Any:
    return torch.from_numpy(_decode(text, np.uint8))


def encode_globals(state: GlobalState) -> Snapshot:
    (version, words, gauss), legacy, numpy = state.python, state.numpy, None
    if legacy["bit_generator"] == "MT19937":
        numpy = [_encode(legacy["state"]["key"]), legacy["state"]["pos"], legacy["has_gauss"], legacy["gauss"]]
    return {
        "python": [version, _encode(np.array(words, np.uint32)), gauss],
        "numpy": numpy,
        "torch": _encode(state.torch.numpy()),
    }


def decode_globals(snapshot: Snapshot) -> GlobalState:
    version, words, gauss = snapshot["python"]
    if (numpy := snapshot["numpy"]) is not None:
        key, position, has_gauss, cached = numpy
        numpy = ("MT19937", _decode(key, np.uint32), position, has_gauss, cached)
    python = version, tuple(_decode(words, np.uint32).tolist()), gauss
    return GlobalState(python, numpy, _decode_tensor(snapshot["torch"]))


class Randomness:
    """The parts of one DataLoader that hold an epoch or a generator, found through wrapped samplers too."""

    def __init__(self, loader: Any) -> None:
        self.samplers = [loader._index_sampler]
        for sampler in self.samplers:
            for name in ("sampler", "batch_sampler"):
                inner = getattr(sampler, name, None)
                if inner is not None and not any(inner is known for known in self.samplers):
                    self.samplers.append(inner)
        self._epoch_holders = [
            part
            for part in (*self.samplers, loader.dataset)
            if hasattr(type(part), "set_epoch") and isinstance(getattr(part, "epoch", None), int | np.integer)
        ]
        self._dataset_has_epoch = any(part is loader.dataset for part in self._epoch_holders)
        generators = (getattr(part, "generator", None) for part in (loader, *self.samplers))
        self._generators = [generator for generator in generators if isinstance(generator, torch.Generator)]

    def epochs(self) -> list[int]:
        return [int(part.epoch) for part in self._epoch_holders]

    def dataset_epoch_differs(self, snapshot: Snapshot) -> bool:
        return self._dataset_has_epoch and self.epochs()[-1] != snapshot["epochs"][-1]

    def generators(self) -> list[str]:
        return [_encode(generator.get_state().numpy()) for generator in self._generators]

    def set_generators(self, states: list[str]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(_decode_tensor(state))

    def capture(self) -> Snapshot:
        return {"epochs": self.epochs(), "generators": self.generators(), "globals": encode_globals(capture_globals())}

    def fits(self, snapshot: Snapshot) -> bool:
        counts = len(snapshot["epochs"]), len(snapshot["generators"])
        return counts == (len(self._epoch_holders), len(self._generators))

    def restore(self, snapshot: Snapshot) -> None:
        """Sets the global generators too, so it belongs inside `preserve_globals`."""
        for part, epoch in zip(self._epoch_holders, snapshot["epochs"], strict=True):
            if part.epoch != epoch:
                part.set_epoch(epoch)
        self.set_generators(snapshot["generators"])
        restore_globals(decode_globals(snapshot["globals"]))
