"""The stored form of a DataLoader's position."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from feedline.errors import StateError
from feedline.topology._detect import detect
from feedline.torch._progress import PassProgress
from feedline.torch._randomness import Randomness
from feedline.workers._generators import preserve_globals

_VERSION = 1
_KEYS = ("settings", "started", "between", "sampler", "pass")
_SHAPE = ("samples", "batch_size", "ranks")  # the settings that cut a pass into batches


def _settings(loader: Any, randomness: Randomness) -> dict[str, Any]:
    rank, ranks = detect()
    for sampler in randomness.samplers:
        found = getattr(sampler, "rank", None), getattr(sampler, "num_replicas", None)
        if isinstance(found[0], int) and isinstance(found[1], int):
            rank, ranks = found[0], found[1]
    stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    return {
        "dataset": "iterable" if stream else "map-style",
        "samples": len(loader.dataset) if not stream and hasattr(loader.dataset, "__len__") else None,
        "batch_size": loader.batch_size,
        "num_workers": loader.num_workers,
        "ranks": ranks,
        "rank": rank,
    }


def same_rank(loader: Any, randomness: Randomness, state: Mapping[str, Any]) -> bool:
    """Whether this rank saved `state`. Only then can a replay be checked against it."""
    return bool(_settings(loader, randomness)["rank"] == state["settings"]["rank"])


def save(loader: Any, current: PassProgress | None) -> dict[str, Any]:
    """`pass` is the position in an unfinished pass, and `between` what the next one starts from.

    After the last batch, and before the loop has asked for another, both are set.
    """
    randomness = Randomness(loader)
    state = {
        "version": _VERSION,
        "settings": _settings(loader, randomness),
        "started": current is not None,
        "between": randomness.capture(),
        "sampler": randomness.sampler_state(),
        "pass": None,
    }
    if current is not None and not current.finished:
        inside, sampler = current.save(), current.sampler_state()
        at_end = sampler is None and inside["batches"] == [_length(loader)]
        state |= {"pass": inside, "sampler": sampler, "between": state["between"] if at_end else None}
    return copy.deepcopy(state)


def _length(loader: Any) -> int | None:
    try:
        return len(loader._index_sampler)
    except (TypeError, NotImplementedError):
        return None


def load(loader: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """Checks `state`, sets the epochs and generators from it, and returns a copy for the next pass to go on from."""
    if not isinstance(state, Mapping) or "version" not in state or any(key not in state for key in _KEYS):
        raise StateError("this is not a state from feedline.torch.DataLoader.state_dict()")
    if state["version"] != _VERSION:
        raise StateError(f"the state has version {state['version']!r}, and this feedline reads {_VERSION}")
    state, randomness = copy.deepcopy(dict(state)), Randomness(loader)
    settings, before = _settings(loader, randomness), randomness.capture()
    with preserve_globals():
        try:
            if state["between"] is not None and any(state["settings"][key] != settings[key] for key in _SHAPE):
                state["pass"] = None  # nothing of it was left, so it need not fit
            _check(state, settings, randomness)
            _apply(state, randomness)
        except (KeyError, TypeError, ValueError, IndexError, OverflowError, RuntimeError) as error:
            randomness.restore(before)
            raise StateError(f"the state is damaged: {type(error).__name__}: {error}") from error
        except StateError:
            randomness.restore(before)
            raise
    return state


def _check(state: dict[str, Any], settings: dict[str, Any], randomness: Randomness) -> None:
    inside, fixed = state["pass"], ["dataset"]
    if inside is not None:
        fixed.append("samples")
        counts = [inside["seed"], *inside["batches"], *inside["ahead"]]
        counts += [digest for digest in inside["digests"] if digest is not None]
        if not all(type(count) is int and count >= 0 for count in counts):
            raise ValueError(f"{counts} are not all counts")
        stream = state["settings"]["dataset"] == "iterable"
        readers = max(1, state["settings"]["num_workers"]) if stream else 1
        if not len(inside["batches"]) == len(inside["digests"]) == readers:
            raise ValueError(f"it should hold {readers} positions")
        if stream:
            fixed.append("num_workers")
        # A sampler's own state counts samples. Any other position counts batches, which must then be the same ones.
        if inside["ahead"] or (state["sampler"] is None and any(inside["batches"])):
            fixed += ["batch_size", "ranks"]
    for key in fixed:
        if state["settings"][key] != settings[key]:
            raise StateError(
                f"the state was saved with {key}={state['settings'][key]!r}, and this loader has "
                f"{key}={settings[key]!r}; restore that setting, or start without the state"
            )
    snapshot = state["between"] if inside is None else inside["opened"]
    if not randomness.fits(snapshot) or (state["sampler"] is not None and randomness.stateful is None):
        raise StateError(
            "the state was saved with another kind of sampler or `generator`; build the loader as it was then"
        )


def _apply(state: dict[str, Any], randomness: Randomness) -> None:
    inside = state["pass"]
    if inside is not None and inside["first_draw"] is not None:
        randomness.restore(inside["first_draw"])
    if state["sampler"] is not None and randomness.stateful is not None:
        randomness.stateful.load_state_dict(copy.deepcopy(state["sampler"]))
    randomness.restore(state["between"] if inside is None else inside["opened"])


def is_current(state: Mapping[str, Any], randomness: Randomness) -> bool:
    """Whether the caller still wants the saved pass, and has not gone on to another epoch with `set_epoch`."""
    inside = state["pass"]
    snapshots = [] if inside is None else [inside["opened"], inside["first_draw"]]
    return any(snapshot and snapshot["epochs"] == randomness.epochs() for snapshot in snapshots)
