"""One geometry for an image and everything that goes with it."""

import contextlib
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._columns import Columns, to_columns
from feedline.dataset._form import LISTED, Form, Listed
from feedline.dataset._protocols import Transform
from feedline.dataset._tree import field_of, with_field
from feedline.errors import ConfigError, SampleError
from feedline.image import _arguments as check
from feedline.image._annotations import AnnotationMover
from feedline.image._batch import Size
from feedline.image._decode import Decode, refuse_own_apply
from feedline.image._inputs import is_array
from feedline.image._render import Renderer
from feedline.plan._types import Keys

Field = Hashable


class Joint(Transform):
    """Decodes a sample's image, and gives its other images, masks, boxes and points the same geometry.

    Map it over whole samples. Annotations belong to the upright image. A name such as `"lq.image"` reaches into a
    nested sample, as `fl.zip` makes them.

    Args:
        image: The field whose size the others go by.
        images: More images, which get the same augmentation too. Each may be a whole multiple of the first one's size,
            and keeps that multiple.
        masks: Encoded images, Pillow images or arrays, or lists of them. Their values, and a palette's ids, are kept.
        boxes: Rows of left, top, right and bottom, in pixels. They are clipped, and those left empty are removed.
        box_fields: Fields with an entry for each box, which is removed with it. They may be masks or points too.
        points: Any array whose last axis is x and y, in the boxes' coordinates. A third number is the visibility, which
            becomes 0 out of view.
        geometry: A new field for `{"size": (h, w), "crop": (top, left, h, w), "flipped": bool}`, in the image's pixels.
        mask_fill: The id of padding, and of the corners that a warp leaves.
    """

    releases_gil = True
    _pure_ = True

    def __init__(
        self,
        decode: Decode,
        *,
        image: Field = "image",
        images: Sequence[Field] = (),
        masks: Sequence[Field] = (),
        boxes: Field | None = None,
        box_fields: Sequence[Field] = (),
        points: Field | None = None,
        geometry: Field | None = None,
        mask_fill: float = 0,
    ) -> None:
        if not isinstance(decode, Decode):
            raise ConfigError(f"Joint takes a Decode first, such as Decode(512, flip=True), not {decode!r:.80}")
        refuse_own_apply(decode, "Joint")
        if decode._renderer.views:
            raise ConfigError("Joint gives a sample one geometry, so leave views out of its Decode")
        for option, name in {"image": image, "boxes": boxes, "points": points, "geometry": geometry}.items():
            if not isinstance(name, str | int) and (name is not None or option == "image"):
                raise ConfigError(f"{option}={name!r} must name one field")
        self._decode, self._image = decode, image
        self._boxes, self._points, self._geometry = boxes, points, geometry
        self._images, self._masks = _names("images", images), _names("masks", masks)
        self._box_fields = _names("box_fields", box_fields)
        is_nan = isinstance(mask_fill, float) and math.isnan(mask_fill)  # for maps of depth or flow
        self._mask_fill = mask_fill if is_nan else check.bounded("mask_fill", mask_fill, -(2**53), 2**53)
        if self._box_fields and boxes is None:
            raise ConfigError(f"box_fields={box_fields!r} go with boxes, so name their field in boxes=")
        plain = [name for name in self._box_fields if name not in self._masks and name != points]
        named = [
            name for name in (image, *self._images, *self._masks, boxes, points, geometry, *plain) if name is not None
        ]
        for name in named:
            if named.count(name) > 1 or self._box_fields.count(name) > 1:
                raise ConfigError(f"Joint is given the field {name!r} twice; name it once")

    @functools.cached_property
    def random(self) -> bool:
        """Whether the results depend on the keys."""
        return self._decode._renderer.is_random

    def __call__(self, sample: Any, key: int = 0) -> Any:
        """One sample, for use inside your own functions. All random choices come from `key`."""
        return self.apply([sample], check.key(key))[0]

    def apply(self, samples: Sequence[Any], keys: Keys) -> Any:
        decode, seeds, rows = self._decode, np.asarray(keys, np.uint64).tolist(), list(samples)
        with _blaming(self._image):
            images = [get_field(row, self._image) for row in rows]
            (pixels,), sizes = decode._decoder_.decode([decode._renderer], images, seeds, measure=True)
        enlarged = functools.cache(decode._renderer.enlarged)
        made = []
        for row, size, seed in zip(rows, sizes, seeds, strict=True):
            fields = self._move_annotations(row, size, seed)
            for name in self._images:
                with _blaming(name):
                    image, own_size = decode._decoder_.open(decode._renderer, get_field(row, name))
                    fields[name] = self._decode_partner(enlarged(_multiple(own_size, size)), image, seed)
            made.append(fields)
        result: Any = _with_column(rows, self._image, decode._present_(pixels))
        for name in made[0] if made else ():
            result = _with_column(result, name, [fields[name] for fields in made])
        return result

    def _decode_partner(self, renderer: Renderer, image: Any, key: int) -> Any:
        return self._decode._present_(self._decode._decoder_.decode([renderer], [image], [key], np.empty).results[0])[0]

    def _move_annotations(self, sample: Any, size: Size, key: int) -> dict[Field, Any]:
        renderer = self._decode._renderer
        mover = AnnotationMover(self._decode._decoder_, renderer.recipe, size, key)
        fields: dict[Field, Any] = {}
        for name in self._masks:
            with _blaming(name):
                fields[name] = mover.move_mask(get_field(sample, name), self._mask_fill)
        if self._points is not None:
            with _blaming(self._points):
                fields[self._points] = mover.move_points(get_field(sample, self._points))
        if self._boxes is not None:
            with _blaming(self._boxes):
                fields[self._boxes], kept = mover.move_boxes(get_field(sample, self._boxes))
            for name in self._box_fields:
                with _blaming(name):
                    fields[name] = _keep(fields[name] if name in fields else get_field(sample, name), kept)
        if self._geometry is not None:
            fields[self._geometry] = mover.geometry(with_turns=renderer.rotate90)
        return fields

    def _result_form_(self, given: Form) -> Form:
        form = given
        for name in (self._image, *self._images, *self._masks, self._points, self._geometry):
            form = form if name is None else _with_form(form, name, None)
        # Samples differ in how many boxes they have, so these are lists even in a batch where the counts tie.
        for name in (self._boxes, *self._box_fields):
            form = form if name is None else _with_form(form, name, LISTED)
        return form


def _names(option: str, value: Any) -> tuple[Field, ...]:
    names = tuple(value) if isinstance(value, tuple | list) else () if value is None else (value,)
    if not all(isinstance(name, str | int) for name in names):
        raise ConfigError(f"{option}={value!r} must be a list of the names of fields")
    return names


@contextlib.contextmanager
def _blaming(name: Field) -> Iterator[None]:
    try:
        yield
    except SampleError as error:
        raise SampleError(f"the field {name!r}: {error}") from error.__cause__


def _multiple(own: Size, first: Size) -> int:
    multiple = own[0] // first[0]
    if own != (first[0] * multiple, first[1] * multiple):
        smaller = own[0] < first[0]
        raise SampleError(
            f"its height and width are {own}, which is no whole multiple of the first image's {first}; "
            + ("name the smallest image in image=" if smaller else "crop it, or check that the two belong together")
        )
    return multiple


def _keep(entries: Any, kept: NDArray[np.bool_]) -> Any:
    if not (isinstance(entries, list | tuple) or (is_array(entries) and entries.ndim)):
        raise SampleError(f"it is {entries!r:.80}, and must be a list or an array with an entry for each box")
    if len(entries) != len(kept):
        raise SampleError(f"it has {len(entries)} entries for {len(kept)} boxes")
    return list(itertools.compress(entries, kept)) if isinstance(entries, list | tuple) else entries[kept]


def _split(record: Any, name: Field) -> tuple[str, str] | None:
    """A dotted name as a field of `record` and a name inside it, unless `record` has the whole name, as a tar's may."""
    if not isinstance(name, str) or not isinstance(record, Mapping) or name in record:
        return None
    outer, _, inner = name.partition(".")
    return (outer, inner) if inner and isinstance(record.get(outer), Mapping) else None


def get_field(sample: Any, name: Field) -> Any:
    if path := _split(sample, name):
        return get_field(sample[path[0]], path[1])
    try:
        return field_of(sample, name)
    except LookupError as error:
        raise SampleError(str(error)) from None
    except TypeError as error:
        raise SampleError(f"{error}; map Joint over whole samples, without field=") from None


def _with_value(sample: Any, name: Field, value: Any) -> Any:
    if path := _split(sample, name):
        name, value = path[0], _with_value(sample[path[0]], path[1], value)
    return with_field(sample, name, value)


def _with_column(rows: Any, name: Field, values: Any) -> Any:
    """As `Columns` where the rows allow it, so that an array of `values` reaches the batch as it is."""
    if (columns := to_columns(rows)) is None:
        return [_with_value(row, name, value) for row, value in zip(rows, values, strict=True)]
    if path := _split(columns[0], name):
        name, values = path[0], _with_column(columns._by_name[path[0]], path[1], values)
    return Columns._of(columns._by_name | {name: values}, len(columns))


def _with_form(form: Form, name: Field, part: Form) -> Form:
    fields = form if isinstance(form, dict) else {}
    if isinstance(name, str) and "." in name and name not in fields:
        outer, _, inner = name.partition(".")
        listed = isinstance(fields.get(outer), Listed)
        return form if listed else fields | {outer: _with_form(fields.get(outer), inner, part)}
    return fields | {name: part}
