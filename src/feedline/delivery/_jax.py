"""Batches as JAX arrays: on one device, or as global arrays over a sharding."""

import math
import warnings
from typing import Any

import numpy as np

from feedline._optional import require
from feedline.dataset._tree import map_leaves
from feedline.delivery._base import Delivery, LeafDelivery, as_numpy, is_numeric, native_order, outlier
from feedline.errors import ConfigError
from feedline.plan._types import Ids


def to_jax(device: Any) -> Delivery:
    jax = require("jax", 'output="jax"', extra="jax")
    if isinstance(device, jax.sharding.NamedSharding):
        return _ShardedJaxDelivery(jax, device)
    if isinstance(device, str):
        device = _named_device(jax, device)
    if device is not None and not isinstance(device, jax.Device | jax.sharding.SingleDeviceSharding):
        raise ConfigError(
            f'device={device!r} is no JAX device; give a `jax.Device`, a name such as "gpu:0", a list of those, '
            'or `NamedSharding(mesh, PartitionSpec("data"))`'
        )
    return _JaxDelivery(jax, device)


def _named_device(jax: Any, name: str) -> Any:
    platform, _, index = name.partition(":")
    try:
        return dict(enumerate(jax.local_devices(backend=platform)))[int(index or 0)]
    except (RuntimeError, KeyError, ValueError) as error:
        raise ConfigError(f"JAX has no device {name!r} on this host; use one of {jax.local_devices()}") from error


def _loses_integers(array: Any) -> bool:
    """Whether float32 would change what look like integers: a table's column with missing values is float64."""
    sizes = np.abs(array)
    large = array[(sizes > 2**24) & (sizes <= 2**53)]
    return bool((large.astype(np.float32) != large).any()) and np.array_equal(array, np.rint(array), equal_nan=True)


class _JaxDelivery(LeafDelivery):
    """Without a device, arrays are made in the trainer's thread, so that `jax.default_device` applies."""

    def __init__(self, jax: Any, device: Any) -> None:
        self._jax = jax
        self._device = device
        self.moves = device is not None

    def _convert(self, leaf: Any) -> Any:
        leaf = as_numpy(leaf)
        return self._jax.device_put(self._check_range(leaf), self._device) if is_numeric(leaf) else leaf

    def _check_range(self, leaf: Any) -> Any:
        """JAX narrows 64-bit integers by default, and wraps the ones that do not fit without a word."""
        array = native_order(leaf)
        if array.dtype.kind in "iu" and array.itemsize == 8:
            kept = self._jax.dtypes.canonicalize_dtype(array.dtype)
            if kept != array.dtype and (value := outlier(array, kept)) is not None:
                raise ConfigError(
                    f"a field holds {value}, which JAX's {kept} cannot; drop or convert the field in `map`, "
                    'or call jax.config.update("jax_enable_x64", True)'
                )
        elif array.dtype == np.float64 and not self._jax.config.jax_enable_x64 and _loses_integers(array):
            warnings.warn(
                "a float64 field holds whole numbers above 2**24, which JAX's float32 rounds; if they are ids, convert "
                'the field to integers in `map`, or call jax.config.update("jax_enable_x64", True)',
                stacklevel=1,
            )
        return array


class _ShardedJaxDelivery(_JaxDelivery):
    """Global arrays, of which this host loads and holds only the rows that its devices address."""

    def __init__(self, jax: Any, sharding: Any) -> None:
        super().__init__(jax, sharding)
        first = sharding.spec[0] if len(sharding.spec) else None
        axes = () if first is None else first if isinstance(first, tuple) else (first,)
        self.ranks = self._ways = math.prod(sharding.mesh.shape[axis] for axis in axes)

    def addressed(self, total_rows: int) -> Ids:
        wanted = np.zeros(total_rows, bool)
        for (rows,) in self._sharding((total_rows,)).addressable_devices_indices_map((total_rows,)).values():
            wanted[rows] = True
        return np.flatnonzero(wanted)

    def stage(self, batch: Any, total_rows: int) -> Any:
        held = self.addressed(total_rows)
        return map_leaves(lambda leaf: self._global(as_numpy(leaf), held, total_rows), batch)

    def _sharding(self, shape: tuple[int, ...]) -> Any:
        """The user's sharding, cut to a field's axes."""
        spec = list(self._device.spec)[: len(shape)]
        if spec and (shape[0] % self._ways or not shape[0]):
            # JAX has no uneven shards, so every device gets the whole of a short last batch.
            spec[0] = None
        kinds = self._jax.sharding
        return kinds.NamedSharding(self._device.mesh, kinds.PartitionSpec(*spec), memory_kind=self._device.memory_kind)

    def _global(self, leaf: Any, held: Ids, total_rows: int) -> Any:
        if not is_numeric(leaf):
            return leaf
        array = self._check_range(leaf)
        if not array.ndim and len(held) == total_rows:
            return self._jax.make_array_from_callback((), self._sharding(()), lambda _: array)
        if array.shape[:1] != held.shape:
            raise ConfigError(
                f"a field of shape {array.shape} cannot be part of a global array: this host loaded {len(held)} rows; "
                "with a JAX sharding, `collate` must keep the rows on each array's first axis"
            )

        def shard(index: tuple[slice, ...]) -> Any:
            start, stop = np.searchsorted(held, index[0].indices(total_rows)[:2])
            return array[(slice(start, stop), *index[1:])]

        shape = (total_rows, *array.shape[1:])
        sharding = self._sharding(shape)
        try:
            sharding.shard_shape(shape)
        except Exception as error:  # The type of error differs between JAX's releases.
            raise ConfigError(
                f"a field of shape {shape} does not divide over {self._device.spec} of the mesh "
                f"{dict(self._device.mesh.shape)}; pad it, for instance with `fl.pad_collate(multiple_of=...)`"
            ) from error
        return self._jax.make_array_from_callback(shape, sharding, shard)
