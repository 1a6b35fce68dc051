"""Takes each image of a batch to the decoder that suits it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._checks import check_int
from feedline._native import image as native
from feedline.dataset._protocols import Transform
from feedline.errors import SampleError
from feedline.image import _arguments as check
from feedline.image import _png, _seek
from feedline.image._cautions import warn_of_jpeg_profiles
from feedline.image._inputs import get_file, is_array, name_failure, pixels_of_array
from feedline.image._render import Renderer
from feedline.image._rows import ResultRows
from feedline.workers._context import current

Size = tuple[int, int]  # height, width

# Below this, libjpeg-turbo has decoded a JPEG by the time that our decoder has filled its tables.
_FEW_BYTES = 8192


class DecodedBatch(NamedTuple):
    results: list[Any]  # for each renderer: one array if it has a fixed size or all rows have one bucket, else a list
    sizes: list[Any]  # of the upright images, if they were asked for


class StoredPixels(NamedTuple):
    """An image that is decoded, and yet to be turned upright."""

    pixels: NDArray[np.uint8]
    orientation: int

    @property
    def upright_size(self) -> Size:
        height, width = self.pixels.shape[:2]
        return (width, height) if self.orientation > 4 else (height, width)


class BatchDecoder(NamedTuple):
    """The arguments of `Decode` that concern reading an image."""

    orient: bool
    seek_index: bool | None
    max_pixels: int

    @staticmethod
    def checked(orient: object, seek_index: object, max_pixels: object) -> "BatchDecoder":
        return BatchDecoder(
            check.switch("orient", orient),
            None if seek_index is None else check.switch("seek_index", seek_index),
            min(check_int("max_pixels", max_pixels), 2**62),
        )

    def decode(
        self,
        renderers: Sequence[Renderer],
        samples: Sequence[Any],
        keys: list[int],
        allocate: Callable[..., NDArray[Any]] = Transform.allocate,
        *,
        measure: bool = False,
    ) -> DecodedBatch:
        """Decodes each image once for all `renderers`, which have the same number of channels."""
        given = [sample if type(sample) is bytes else _get_file(sample) for sample in samples]
        files = [b"" if file is None else file for file in given]
        recipes = [renderer.recipe for renderer in renderers]
        measure = measure or not all(renderer.size for renderer in renderers)
        sizes: list[Size | None] = self._measure(recipes[0], files) if measure else [None] * len(files)
        results = [ResultRows(renderer, sizes, keys, allocate) for renderer in renderers]
        outs = list(zip(*(result.rows for result in results), strict=True))
        sized = files
        if measure:  # A native decoder gets no file for which there is no memory.
            sized = [file if all(out.size for out in row) else b"" for file, row in zip(files, outs, strict=True)]

        failure, left = self._decode_jpegs(recipes, sized, keys, outs)
        if failure:
            raise name_failure(samples[failure[0]], failure[1])
        warn_of_jpeg_profiles(files)
        pngs = _png.decode(recipes, sized, keys, outs, left, self.orient, self.max_pixels)
        for row in left:
            if row in pngs:
                pngs[row].warn(files[row])
                continue
            try:
                stored = self._load(samples[row] if given[row] is None else given[row], renderers[0].channels)
                sizes[row] = stored.upright_size
                for renderer, result in zip(renderers, results, strict=True):
                    out = result.place(row, stored.upright_size)
                    out = out.reshape(-1, 1, *out.shape[-3:])
                    renderer.render([stored.pixels], keys[row], out, orientation=stored.orientation)
            except SampleError as error:
                raise name_failure(samples[row], error) from error.__cause__
        return DecodedBatch([result.finish() for result in results], sizes)

    def open(self, renderer: Renderer, sample: Any) -> tuple[Any, Size]:
        """What to give `decode` in place of the sample, and its upright size. It is decoded only if that takes it."""
        file = _get_file(sample)
        if file is not None and (size := self._measure(renderer.recipe, [file])[0]):
            return {"bytes": file, "path": sample.get("path")} if isinstance(sample, dict) else file, size
        try:
            stored = self._load(sample if file is None else file, renderer.channels)
        except SampleError as error:
            raise name_failure(sample, error) from error.__cause__
        return stored, stored.upright_size

    def _measure(self, recipe: native.Recipe, files: list[Any]) -> list[Size | None]:
        sizes = [native.jpeg_size(file, self.orient, self.max_pixels) for file in files]
        if None in sizes:
            others = _png.measure(recipe, files, self.orient, self.max_pixels)
            sizes = [size or other for size, other in zip(sizes, others, strict=True)]
        return sizes

    def _decode_jpegs(
        self, recipes: list[native.Recipe], files: list[Any], keys: list[int], outs: Sequence[Sequence[NDArray[Any]]]
    ) -> tuple[tuple[int, str] | None, list[int]]:
        """Returns the row and cause of a failure, if there is one, and the rows that are left to other decoders."""
        uses, builds = self._seek_policy()
        entries = _seek.Entries(files) if uses else None
        found = entries.found if entries else [None] * len(files)
        failure, left, new = native.decode(
            recipes, files, keys, outs, found, builds, self.orient, self.max_pixels, _FEW_BYTES
        )
        if entries and new:
            entries.add(new)
        return failure, left

    def _seek_policy(self) -> tuple[bool, bool]:
        """Whether to use the cache's entries, and whether to add those that it lacks."""
        if self.seek_index is False:
            return False, False
        context = current()
        comes_again = context.pass_number > 0 and context.revisits
        return True, (self.seek_index or comes_again) and _seek.has_room()

    def _load(self, image: Any, channels: int) -> StoredPixels:
        if isinstance(image, StoredPixels):
            return image
        if is_array(image) and image.ndim > 1:
            return StoredPixels(pixels_of_array(image, self.max_pixels), 1)
        from feedline.image import _pillow

        return StoredPixels(*_pillow.decode(image, grey=channels == 1, orient=self.orient, max_pixels=self.max_pixels))


def _get_file(sample: Any) -> Any:
    return None if isinstance(sample, StoredPixels) else get_file(sample)
