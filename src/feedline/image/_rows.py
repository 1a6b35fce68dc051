"""The memory that a batch of images is decoded into."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import SampleError
from feedline.image._render import Renderer

_NOTHING = np.empty(0, np.uint8)


class ResultRows:
    """One renderer's results. Those of a fixed size, or of one bucket, lie in one array from `allocate`.

    `sizes` has the upright size of each image for which that is known before it is decoded.
    """

    def __init__(
        self,
        renderer: Renderer,
        sizes: Sequence[tuple[int, int] | None],
        keys: list[int],
        allocate: Callable[..., NDArray[Any]],
    ) -> None:
        self._renderer, self._keys, self._allocate = renderer, keys, allocate
        self._block: NDArray[Any] | None = None
        self.rows: Any = [_NOTHING] * len(sizes)
        if renderer.size:
            height, width = (side * renderer.multiple for side in renderer.size)
            self.rows = allocate((len(sizes), *renderer.views, *renderer.shape(height, width)), renderer.dtype)
            return
        shapes = {}
        for row, size in enumerate(sizes):
            with contextlib.suppress(SampleError):  # It is raised again on Pillow's path, which names the file.
                if size:
                    shapes[row] = self._shape(row, size)
        self._shares_block = bool(renderer.buckets) and len(set(shapes.values())) <= 1
        for row, shape in shapes.items():
            self._make_room(row, shape)

    def place(self, row: int, upright: tuple[int, int]) -> NDArray[Any]:
        """The memory of a row whose image has just been decoded."""
        if not self._renderer.size:
            self._make_room(row, self._shape(row, upright))
        out: NDArray[Any] = self.rows[row]
        return out

    def finish(self) -> Any:
        return self._block if self._block is not None and self._shares_block else self.rows

    def _shape(self, row: int, upright: tuple[int, int]) -> tuple[int, ...]:
        renderer = self._renderer
        return (*renderer.views, *renderer.shape(*renderer.result_size(upright, self._keys[row])))

    def _make_room(self, row: int, shape: tuple[int, ...]) -> None:
        if self._shares_block:
            if self._block is None:
                self._block = self._allocate((len(self.rows), *shape), self._renderer.dtype)
            if self._block.shape[1:] == shape:
                self.rows[row] = self._block[row]
                return
            self._shares_block = False
        self.rows[row] = np.empty(shape, self._renderer.dtype)
