"""`pad_collate`: collation for sequences of differing length."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._checks import check_choice, check_int, check_optional_int
from feedline.collation._default import fill_listed, stack, warn_of_varying
from feedline.collation._pad_choice import choose_padded, show_masks, show_nested
from feedline.collation._survey import BARE, Path, Survey, as_sequence
from feedline.dataset._columns import would_round
from feedline.dataset._form import Form, Listed, Number, field_form
from feedline.dataset._token_fields import IGNORED_LABEL
from feedline.dataset._tree import get_children, is_tensor, rebuild
from feedline.errors import ConfigError
from feedline.workers._context import current

Rows = list[NDArray[Any]]


@dataclasses.dataclass(frozen=True)
class PadCollate:
    length: int | None
    multiple_of: int
    values: Any
    side: str
    mask: Any
    # Each field's axis, or such a dict for a record. A record may also have one axis for all its sequences.
    fields: Any = None

    releases_gil = True

    def __call__(self, samples: Sequence[Any]) -> Any:
        return self.collate(samples, None, Survey)

    def collate(self, samples: Sequence[Any], form: Form, survey: Callable[[], Survey]) -> Any:
        """Collates rows of a dataset that has this form, and of which `survey()` gives a view if one is needed."""
        if any(get_children(sample) is not None for sample in samples):
            return _RecordCollator(self, samples[0], (), form, survey).collate(samples)
        if self.fields is not None or isinstance(self.mask, Mapping):
            raise ConfigError("pad_collate names fields, but the samples have none; map each to a dict first")
        batch = self.collate([{BARE: sample} for sample in samples], {BARE: form}, survey)
        return batch[BARE] if self.mask is None else (batch[BARE], batch[self.mask])


@dataclasses.dataclass
class _RecordCollator:
    """Collates the samples of one batch, or a record inside them."""

    options: PadCollate
    first_sample: Any
    path: Path
    form: Form
    survey: Callable[[], Survey]

    def collate(self, samples: Sequence[Any]) -> Any:
        rows = fill_listed([children for one in samples if (children := get_children(one)) is not None], self.form)
        if len(rows) < len(samples) or any(row.keys() != rows[0].keys() for row in rows):
            return stack(list(samples), self._shown(), form=self.form)  # which lists them, or says what is wrong
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        self._check_names(list(columns))
        sequences = {name: found for name in columns if (found := self._sequences(name, columns[name])) is not None}
        axes = self._choose_axes(sequences)
        batch = {}
        for name, values in columns.items():
            if name in axes:
                batch[name] = _like(values, self._pad(name, sequences[name], axes[name]))
                if any(isinstance(value, np.ma.MaskedArray) for value in values):
                    batch[name] = np.ma.array(batch[name], mask=self._pad_gaps(name, values, axes[name]))
            elif name in sequences:
                batch[name] = self._leave_unpadded(name, values, sequences[name])
            else:
                batch[name] = self._collate_other(name, values)
        masks = {
            mask: _like(columns[name], self._mask(sequences[name], axes[name]))
            for name, mask in self._masks(columns, sequences, axes).items()
        }
        if masks and isinstance(samples[0], tuple):
            return (*batch.values(), *masks.values())
        return rebuild(samples[0], batch | masks)

    def _shown(self, *names: Any) -> str:
        return "".join(f"[{name!r}]" for name in (*self.path, *names) if name != BARE)

    def _check_names(self, names: list[Any]) -> None:
        for option in ("fields", "values", "mask"):
            for name in _names_in(getattr(self.options, option)):
                if name not in names:
                    raise ConfigError(f"pad_collate's {option} name the field {name!r}, but the fields are {names}")

    def _sequences(self, name: Any, values: list[Any]) -> Rows | None:
        """A field's rows as arrays, if each is a sequence of numbers."""
        form, declared = field_form(self.form, name), name in _names_in(self.options.fields)
        if isinstance(form, Listed) and form.sequences is None and not declared:
            return None
        if isinstance(form, Listed) or (declared and all(get_children(value) is None for value in values)):
            values = [[] if value is None else value for value in values]
        arrays = [array for value in values if (array := as_sequence(value)) is not None]
        if len(arrays) < len(values):
            if any(map(len, arrays)) and not declared:
                warn_of_varying(self._shown(name), "sequences of numbers and other values")
            return None
        if all(isinstance(value, list) and not value for value in values):
            known = self.survey()
            if (*self.path, name) in known.other_lists and not declared:
                return None
            if (outline := known.filled((*self.path, name))) is not None:
                axis = _part(self.options.fields, name) or 0
                return [np.empty(_resized(outline.shape, axis, 0), outline.dtype)] * len(values)
        return arrays

    def _choose_axes(self, sequences: dict[Any, Rows]) -> dict[Any, int]:
        fields, mask = self.options.fields, self.options.mask
        if fields is not None:
            return {name: axis for name in sequences if isinstance(axis := _part(fields, name), int)}

        def changes(name: Any) -> bool:
            row = sequences[name][0]
            return self._width(len(row)) != len(row) or self._filler(name, row.dtype)[1] != row.dtype

        chosen = choose_padded(
            sequences,
            named={*_names_in(self.options.values), *_names_in(mask)},
            path=self.path,
            changes=changes,
            masked=isinstance(mask, str),
            survey=self.survey,
            alone=lambda: all(path[:-1] == self.path for path in Survey([self.first_sample]).sequences),
        )
        return dict.fromkeys(chosen, 0)

    def _leave_unpadded(self, name: Any, values: list[Any], arrays: Rows) -> Any:
        if self.options.fields is not None:
            shapes = {array.shape for array in arrays}
            if len(shapes) > 1 or len(shapes | self.survey().shapes((*self.path, name))) > 1:
                return list(values)
        dtype = self._settled_dtype(name)
        rows = values if all(isinstance(value, np.ndarray) or is_tensor(value) for value in values) else arrays
        return stack(rows, self._shown(name), form=None if dtype is None else Number(dtype))

    def _collate_other(self, name: Any, values: list[Any]) -> Any:
        form, options = field_form(self.form, name), self.options
        declared = name in _names_in(options.fields) or name in _names_in(options.mask)
        if any(get_children(value) is not None for value in values) and (declared or not isinstance(form, Listed)):
            fields = options.fields if options.fields is None else _part(options.fields, name)
            inner = dataclasses.replace(
                options,
                values=_part(options.values, name),
                mask=options.mask.get(name) if isinstance(options.mask, Mapping) else None,
                fields={} if fields is None and options.fields is not None else fields,
            )
            return _RecordCollator(inner, self.first_sample, (*self.path, name), form, self.survey).collate(values)
        if declared:
            odd = next((value for value in values if as_sequence(value) is None), values[0])
            raise ValueError(f"the field {name!r} holds {odd!r:.60}, and only sequences of numbers can be padded")
        return stack(values, self._shown(name), form=form)

    def _masks(self, columns: dict[Any, Any], sequences: dict[Any, Rows], axes: dict[Any, int]) -> dict[Any, str]:
        """The name of the mask of each field that gets one."""
        mask = self.options.mask
        if mask is None:
            return {}
        if isinstance(mask, Mapping):
            if unpadded := [name for name in mask if name in sequences and name not in axes]:
                raise ConfigError(f"pad_collate's mask names {unpadded}, which it does not pad; add that to fields")
            return {name: mask[name] for name in mask if name in axes}
        if not axes:
            raise ValueError(f"mask={mask!r} has no sequence to describe among the fields {list(columns)}")
        first, *others = axes
        # Labels are masked by their filler, and a mask that is named after a field says what it describes.
        subject = "input" if mask == "attention_mask" else _first_word(mask)
        lengths = _lengths(sequences[first], axes[first])
        for name in others:
            exempt = str(name).endswith("labels") or _first_word(first) == subject != _first_word(name)
            if not (exempt or mask.startswith(f"{first}_")) and _lengths(sequences[name], axes[name]) != lengths:
                raise ConfigError(
                    f"mask={mask!r} cannot describe both {first!r} and {name!r}, whose lengths differ; name a "
                    f"mask for each field that needs one, as in mask={show_masks([first, name])}"
                )
        return {first: mask}

    def _width(self, longest: int) -> int:
        return -(-(self.options.length or longest) // self.options.multiple_of) * self.options.multiple_of

    def _settled_dtype(self, name: Any) -> np.dtype[Any] | None:
        form = field_form(self.form, name)
        return form.dtype if isinstance(form, Number) else form.sequences if isinstance(form, Listed) else None

    def _filler(self, name: Any, dtype: np.dtype[Any]) -> tuple[Any, np.dtype[Any]]:
        """A field's filler, and a dtype that holds both that and the field's values."""
        if (settled := self._settled_dtype(name)) is not None:
            dtype = np.promote_types(dtype, settled)
        if (value := _part(self.options.values, name)) is None:
            value = IGNORED_LABEL if name == "labels" and dtype.kind != "b" else 0
        if dtype.kind in "biu" and np.array(value).astype(dtype) != value:
            dtype = np.dtype(np.int64 if float(value).is_integer() else np.float64)
        return value, dtype

    def _pad(self, name: Any, arrays: Rows, axis: int) -> NDArray[Any]:
        filled = [array for array in arrays if len(array)] or arrays
        if not all(-array.ndim <= axis < array.ndim for array in filled):
            raise ValueError(f"the field {name!r} has rows of shape {filled[0].shape}, which have no axis {axis}")
        lengths = _lengths(arrays, axis)
        if self.options.length is not None and max(lengths) > self.options.length:
            raise ValueError(
                f"a row of field {name!r} has length {max(lengths)}, past length={self.options.length}; "
                "truncate it first"
            )
        if len({_resized(shape, axis, 0) for shape in {array.shape for array in filled}}) > 1:
            raise ValueError(
                f"the rows of field {name!r} differ on more than axis {axis}, which alone is padded; "
                f"if they differ on only one, name it, as in fields={show_nested(self.path, {name: -1})}"
            )
        dtypes = {array.dtype for array in filled}
        if len(dtypes) > 1 and self._settled_dtype(name) is None:
            warn_of_varying(self._shown(name), " and ".join(sorted(map(str, dtypes))))
        value, dtype = self._filler(name, np.result_type(*dtypes))
        if would_round(filled, dtype):
            raise ValueError(f"field {name!r} mixes floats with whole numbers that they cannot hold; give it one type")
        width = self._width(max(lengths))
        batch = current().empty((len(arrays), *_resized(filled[0].shape, axis, width)), dtype)
        batch[...] = value
        before, right = (slice(None),) * (axis % filled[0].ndim), self.options.side == "right"
        for row, array, length in zip(batch, arrays, lengths, strict=True):
            if length:
                row[(*before, slice(length) if right else slice(width - length, None))] = array
        return batch

    def _pad_gaps(self, name: Any, values: list[Any], axis: int) -> NDArray[Any]:
        plain = dataclasses.replace(self, options=dataclasses.replace(self.options, values=False), form=None)
        return plain._pad(name, [np.ma.getmaskarray(value) for value in values], axis)

    def _mask(self, arrays: Rows, axis: int) -> NDArray[Any]:
        lengths = np.array(_lengths(arrays, axis))
        places = np.arange(self._width(int(lengths.max())))
        mask: NDArray[Any] = (places if self.options.side == "right" else places[::-1]) < lengths[:, None]
        return mask


def _first_word(name: Any) -> str:
    return str(name).partition("_")[0]


def _names_in(option: Any) -> Iterable[Any]:
    return option if isinstance(option, Mapping) else ()


def _part(option: Any, name: Any) -> Any:
    """What an option that is given for all fields, or by field, says of one."""
    return option.get(name) if isinstance(option, Mapping) else option


def _lengths(arrays: Rows, axis: int) -> list[int]:
    return [array.shape[axis] if len(array) else 0 for array in arrays] if axis else list(map(len, arrays))


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    axis %= len(shape)
    return (*shape[:axis], size, *shape[axis + 1 :])


def _like(values: list[Any], batch: NDArray[Any]) -> Any:
    return sys.modules["torch"].from_numpy(batch) if any(map(is_tensor, values)) else batch


def _check_fields(fields: Any) -> dict[Any, Any]:
    if isinstance(fields, Mapping):
        return {name: _check_axis(name, axis) for name, axis in fields.items()}
    if isinstance(fields, str | bytes) or not isinstance(fields, Iterable):
        raise ConfigError(f"fields={fields!r} must be a list of fields, or a dict from field to axis: [{fields!r}]")
    return dict.fromkeys(fields, 0)


def _check_axis(name: Any, axis: Any) -> Any:
    if isinstance(axis, Mapping | list | tuple) and not all(isinstance(one, int) for one in axis):
        return _check_fields(axis)
    return check_int(f"the axis of {name!r} in fields", axis, least=-64)


def _is_mask(mask: Any) -> bool:
    if not isinstance(mask, Mapping):
        return isinstance(mask, str)
    names = [name for name in mask.values() if isinstance(name, str)]
    return all(map(_is_mask, mask.values())) and len(set(names)) == len(names)


def pad_collate(
    *,
    length: int | None = None,
    multiple_of: int = 1,
    values: float | Mapping[Any, Any] | None = None,
    side: str = "right",
    mask: str | Mapping[Any, Any] | None = None,
    fields: Iterable[Any] | Mapping[Any, Any] | None = None,
) -> Callable[[Sequence[Any]], Any]:
    """A `collate` that pads sequences to `length`, or to the batch's longest, rounded up to `multiple_of`.

    `fields` lists the fields to pad on their first axis, or maps each to its axis; by default they are those whose
    length varies. `values` is the filler, for all fields or by field: 0 by default, and -100 for `labels`. `mask` names
    a new boolean field that is true where the padded fields hold data, or maps each field to the name of its own.
    """
    if mask is not None and not _is_mask(mask):
        raise ConfigError(
            f'mask={mask!r} must name the new field, as in mask="attention_mask", or a different one for each padded '
            f"field, as in mask={show_masks(['chosen', 'rejected'])}"
        )
    return PadCollate(
        check_optional_int("length", length),
        check_int("multiple_of", multiple_of),
        values,
        check_choice("side", side, ("left", "right")),
        mask,
        None if fields is None else _check_fields(fields),
    )
