"""Chooses how batches reach the trainer, from a loader's `output` and `device`."""

from collections.abc import Callable
from typing import Any

from feedline.delivery._base import Delivery
from feedline.delivery._device_list import DeviceList
from feedline.delivery._jax import to_jax
from feedline.delivery._paddle import to_paddle
from feedline.delivery._torch import to_torch
from feedline.errors import ConfigError


def _to_numpy(device: Any) -> Delivery:
    if device is not None and not (isinstance(device, str) and device == "cpu"):
        raise ConfigError(f'NumPy arrays cannot go to device={device!r}; add output="torch", "jax" or "paddle"')
    return Delivery()


_OUTPUTS: dict[str, Callable[[Any], Delivery]] = {
    "numpy": _to_numpy,
    "torch": to_torch,
    "jax": to_jax,
    "paddle": to_paddle,
}


def make_delivery(output: str, device: Any, *, by_field: bool = False) -> Delivery:
    """Call it in the trainer's thread: a device with no index means that thread's current one.

    With `by_field`, the fields of a batch may differ in rows.
    """
    if not isinstance(output, str) or output not in _OUTPUTS:
        raise ConfigError(f'output={output!r} is unknown; use "numpy", "torch", "jax" or "paddle"')
    make = _OUTPUTS[output]
    if not isinstance(device, list | tuple):
        return make(device)
    if not device:
        raise ConfigError("the `device` list is empty; name at least one device, or leave `device` out")
    targets = [make(one) for one in device]
    if any(target.ranks is not None for target in targets):
        raise ConfigError("a JAX sharding cannot be in a `device` list; give it alone, as `device=sharding`")
    return DeviceList(targets, by_field=by_field)
