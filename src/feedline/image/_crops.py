"""Several results from one decode."""

import functools
from collections.abc import Sequence
from typing import Any

from feedline.dataset._columns import Columns
from feedline.dataset._protocols import Transform
from feedline.errors import ConfigError
from feedline.image import _arguments as check
from feedline.image._batch import BatchDecoder
from feedline.image._decode import Decode, decode_samples, refuse_own_apply
from feedline.plan._keys import fold
from feedline.plan._types import Keys


class Crops(Transform):
    """Decodes each image once, and gives a dict with the result of each `Decode`, as multi-crop methods need.

    Each name has draws of its own, which do not depend on the other names. All must agree on `mode` and `orient`.
    """

    releases_gil = True
    _pure_ = True

    def __init__(self, /, **decodes: Decode) -> None:
        if not decodes or not all(isinstance(decode, Decode) for decode in decodes.values()):
            raise ConfigError("Crops takes a Decode for each name, as in Crops(large=Decode(224), small=Decode(96))")
        for decode in decodes.values():
            refuse_own_apply(decode, "Crops")
        self._decodes = decodes
        self._renderers = [decode._renderer.salted(fold("crops", name)) for name, decode in decodes.items()]
        decoders = [decode._decoder_ for decode in decodes.values()]
        if len({renderer.channels for renderer in self._renderers}) > 1:
            raise ConfigError(f"{list(decodes)} share one decode, so they need one mode; for grey, use Grayscale()")
        seek_index = {decoder.seek_index for decoder in decoders} - {None}
        if len({decoder.orient for decoder in decoders}) > 1 or len(seek_index) > 1:
            raise ConfigError(f"{list(decodes)} share one decode, so they need the same orient and seek_index")
        max_pixels = min(decoder.max_pixels for decoder in decoders)
        self._decoder = BatchDecoder(decoders[0].orient, next(iter(seek_index), None), max_pixels)

    @functools.cached_property
    def random(self) -> bool:
        """Whether the results depend on the keys."""
        return any(renderer.is_random for renderer in self._renderers)

    def __call__(self, image: Any, key: int = 0) -> dict[str, Any]:
        """One sample, for use inside your own functions. All random choices come from `key`."""
        return self.apply([image], check.key(key))[0]

    def apply(self, samples: Sequence[Any], keys: Keys) -> Columns:
        results = zip(self._decodes.items(), decode_samples(self._decoder, self._renderers, samples, keys), strict=True)
        return Columns._of({name: decode._present_(rows) for (name, decode), rows in results}, len(samples))
