"""The stored form of a DataLoader's position.

Version 1 is nested JSON. Version 2 may add `datasets`, the states of the dataset and its iterators,
`sampler_iterator` and `sampler_start`, and packs it all into `pass`. Its other keys are those that version 1 has
between passes, and are not read: torch.distributed.checkpoint loads only the keys of a fresh loader's state, so these
must be the same in any state, of either version.
"""

import copy
import json
import traceback
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from feedline.errors import StateError
from feedline.loader._loader import Loader
from feedline.topology._detect import detect
from feedline.torch._dataset_state import (
    ReaderState,
    freeze,
    load_between_passes,
    same_values,
    thaw,
    try_values,
)
from feedline.torch._hugging_face import has_shuffle_buffer, has_state_ahead_of_rows, is_hugging_face_stream
from feedline.torch._pass_start import START_KEY, fit_start
from feedline.torch._progress import PassProgress
from feedline.torch._randomness import Randomness, decode_globals
from feedline.torch._sampler_state import (
    ITERATOR_KEY,
    OTHER_SAMPLER,
    SamplerKeeper,
    drop_foreign_iterator,
    get_sampler_state,
)
from feedline.torch._values import from_json, has_state, to_json
from feedline.workers._generators import preserve_globals

_DAMAGE = (KeyError, TypeError, ValueError, IndexError, OverflowError, RuntimeError, AttributeError)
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


def _between_passes(loader: Any, *, started: bool) -> dict[str, Any]:
    randomness = Randomness(loader)
    return {
        "version": 1,
        "settings": _settings(loader, randomness),
        "started": started,
        "between": randomness.capture(),
        "sampler": SamplerKeeper(randomness).take_own(),
        "pass": None,
    }


def capture(loader: Any, current: PassProgress | None) -> dict[str, Any]:
    """`pass` is the position in an unfinished pass, and `between` what the next one starts from.

    After the last batch, and before the loop has asked for another, both are set. `stored` gives the caller's form.
    """
    state = _between_passes(loader, started=current is not None)
    if current is not None and not current.finished:
        inside, sampler = current.save(), current.sampler_state()
        at_end = not sampler.holds_position() and has_ended(loader, inside)
        if not at_end:
            current.warn_if_sampler_changed()
        if sampler.start:  # the next pass goes on from these, if `set_epoch` gives this one up
            inside["generators"] = state["between"]["generators"]
        state |= {"pass": inside, **sampler.as_entries(), "between": state["between"] if at_end else None}
    elif current is not None:
        state |= current.sampler_state()._replace(own=state["sampler"]).as_entries()
    readers = current.reader_states() if current is not None else []
    every = loader.snapshot_every_n_steps
    if every and (every != "auto" or has_state(loader.dataset) or any(readers)):
        state["datasets"] = _save_datasets(loader, state, readers)
    return state


def has_ended(loader: Any, inside: Mapping[str, Any]) -> bool:
    """Whether a saved pass has given as many batches as its sampler's length."""
    return bool(inside["batches"] == [length(loader._index_sampler)])


def _is_for_distributed_checkpoint() -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return any(module.startswith("torch.distributed.checkpoint") for module in modules)


def _save_datasets(loader: Any, state: dict[str, Any], readers: list[ReaderState | None]) -> dict[str, Any]:
    """`own` is the state of the dataset in this process, from which a pass starts unless the workers persist."""
    if error := next((reader.error for reader in readers if reader and reader.error), None):
        warnings.warn(
            f"the state of the dataset could not be taken ({error}), so a resume will replay a stream, and will not "
            "restore a map-style dataset; mend its state_dict, or pass snapshot_every_n_steps=None",
            stacklevel=4,
        )
    stream = state["settings"]["dataset"] == "iterable"
    if state["pass"] is None:
        ended = not stream or all(reader and reader.stage == "end" for reader in readers)
        carried = loader.persistent_workers and ended and not is_hugging_face_stream(loader.dataset)
        readers = [reader and reader.for_next_pass() for reader in readers] if carried else []
    wanted = state["between"] is not None or not (stream or loader.num_workers)
    wanted = wanted and not is_hugging_face_stream(loader.dataset)
    return {"own": try_values(loader.dataset) if wanted else None, "readers": readers if any(readers) else []}


def stored(loader: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The form that the caller gets. `pass` is a tuple so that torch.distributed.checkpoint leaves it whole."""
    if "datasets" in state:
        own, readers = state["datasets"]["own"], state["datasets"]["readers"]
        readers = [reader and reader._asdict() | {"values": thaw(reader.values)} for reader in readers]
        state = state | {"datasets": {"own": thaw(own), "readers": readers}}
    elif state.keys().isdisjoint((ITERATOR_KEY, START_KEY)) and (
        state["pass"] is None or not _is_for_distributed_checkpoint()
    ):
        return copy.deepcopy(state)
    objects: list[Any] = []
    text = json.dumps(to_json(state | {"version": 2}, objects))
    return _between_passes(loader, started=state["started"]) | {"version": 2, "pass": (text, copy.deepcopy(objects))}


def _parse(state: Any) -> dict[str, Any]:
    if isinstance(state, Mapping) and "_iterator_finished" in state:
        raise StateError(
            "this is a state of torchdata's StatefulDataLoader, which feedline cannot go on from; finish that epoch "
            "with torchdata, and start the next one without the loader's state"
        )
    version = state.get("version") if isinstance(state, Mapping) else None
    if version not in (None, 1, 2):
        raise StateError(f"the state has version {version!r}, and this feedline reads 1 and 2")
    if version is None or any(key not in state for key in (_KEYS if version == 1 else ["pass"])):
        raise StateError("this is not a state from feedline.torch.DataLoader.state_dict()")
    if version == 1:
        return copy.deepcopy(dict(state))
    try:
        text, objects = state["pass"]
        content = from_json(json.loads(text), copy.deepcopy(objects))
        parsed = {key: content[key] for key in ("version", *_KEYS)} | get_sampler_state(content).as_entries()
        if "datasets" in content:
            own, readers = content["datasets"]["own"], content["datasets"]["readers"]
            readers = [reader and _parse_reader(reader) for reader in readers]
            parsed["datasets"] = {"own": freeze(own), "readers": readers}
        return parsed
    except _DAMAGE as error:
        raise _damaged(error) from error


def is_inside_pass(state: Mapping[str, Any]) -> bool:
    return _parse(state)["pass"] is not None


def _parse_reader(fields: dict[str, Any]) -> ReaderState:
    reader = ReaderState(**fields)._replace(values=freeze(fields["values"]))
    if reader.stage not in ("start", "inside", "end") or type(reader.batches) is not int:
        raise ValueError(f"a reader has stage={reader.stage!r} and batches={reader.batches!r}")
    if reader.generators is not None:
        decode_globals(reader.generators)
    return reader


def _damaged(error: Exception) -> StateError:
    return StateError(f"the state is damaged: {type(error).__name__}: {error}")


def length(part: Any) -> int | None:
    try:
        return len(part)
    except (TypeError, NotImplementedError):
        return None


def load(loader: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """Checks `state`, sets the epochs and generators from it, and returns a copy for the next pass to go on from."""
    state, randomness = _parse(state), Randomness(loader)
    settings, before = _settings(loader, randomness), randomness.capture()
    with preserve_globals():
        try:
            if state["between"] is not None and any(state["settings"][key] != settings[key] for key in _SHAPE):
                state["pass"] = None  # nothing of it was left, so it need not fit
            if _suits_every_rank(loader, state):
                state["settings"] |= {key: settings[key] for key in ("rank", "ranks")}
            if state["settings"]["rank"] != settings["rank"]:
                drop_foreign_iterator(state)
            fit_start(state, *([one["rank"], one["ranks"]] for one in (state["settings"], settings)))
            _check(state, settings, randomness)
            if "datasets" in state:
                state["datasets"] = _fit_datasets(loader, state, settings)
            _apply(state, randomness)
        except _DAMAGE as error:
            randomness.restore(before)
            raise _damaged(error) from error
        except StateError:
            randomness.restore(before)
            raise
    if (own := state.get("datasets", {}).get("own")) is not None:
        # Now, and not when the pass starts, so that the caller's `set_epoch` has the last word.
        unseen = load_between_passes(loader.dataset, own)
        if not loader.num_workers and state["pass"] is None:
            state["datasets"]["readers"] = [ReaderState(unseen)]
    return state


def _suits_every_rank(loader: Any, state: dict[str, Any]) -> bool:
    """A stream that wraps a `fl.Loader` has that loader's state, which loads on any topology."""
    parts = getattr(loader.dataset, "__dict__", {}).values()
    if "datasets" not in state or not loader.snapshot_every_n_steps or not any(isinstance(p, Loader) for p in parts):
        return False
    snapshots = [reader and reader.batches for reader in state["datasets"]["readers"]]
    return state["pass"] is None or bool(snapshots == state["pass"]["batches"])


def _fit_datasets(loader: Any, state: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The datasets' states that this loader takes up, with one for each of its readers or else none."""
    own, readers, saved = state["datasets"]["own"], state["datasets"]["readers"], state["settings"]
    held = [own, *(reader.values for reader in readers if reader)]
    if not loader.snapshot_every_n_steps:
        return {"own": None, "readers": []}
    if not has_state(loader.dataset) and any("dataset" in thaw(values) for values in held):
        raise StateError(
            f"the state holds a dataset's own state, and {type(loader.dataset).__name__} has no load_state_dict; "
            "build the dataset as it was then, or pass snapshot_every_n_steps=None to leave that part out"
        )
    if saved["dataset"] == "iterable" and any(held) and saved["rank"] != settings["rank"]:
        warnings.warn(
            f"the stream's state was saved by rank {saved['rank']}, and this is rank {settings['rank']}, which will "
            "replay its own stream instead; save a state on each rank",
            stacklevel=4,
        )
        return {"own": None, "readers": []}
    if saved["num_workers"] != loader.num_workers and readers:
        first = readers[0]
        alike = all(reader and not reader.keys and same_values(reader.values, first.values) for reader in readers)
        if saved["dataset"] == "iterable" or not alike:
            raise StateError(
                f"the state holds a dataset's state for each of num_workers={saved['num_workers']}, and this loader "
                f"has num_workers={loader.num_workers}; restore that setting, or pass snapshot_every_n_steps=None "
                "to leave the dataset's state out"
            )
        if loader.num_workers:
            return {"own": own, "readers": [first] * loader.num_workers}
        return {"own": first.values, "readers": []}
    is_inside = any(reader and reader.stage == "inside" for reader in readers)
    if is_inside and has_state_ahead_of_rows(loader.dataset):
        warnings.warn(
            "before datasets 5.0.1, the state of a stream with `map` or `filter` can pass over rows, so this one is "
            "replayed instead; upgrade datasets to resume at once",
            stacklevel=4,
        )
        return {"own": None, "readers": []}
    if is_inside and has_shuffle_buffer(loader.dataset):
        warnings.warn(
            "a Hugging Face stream's state leaves out its shuffle buffer, so the resumed pass omits the rows that "
            "were in it, as under torchdata; pass snapshot_every_n_steps=None to replay the stream exactly instead",
            stacklevel=4,
        )
    if len(readers) not in (0, max(1, loader.num_workers)):
        raise ValueError(f"it holds the states of {len(readers)} readers")
    return {"own": own, "readers": readers}


def reader_states(loader: Any, state: Mapping[str, Any] | None, randomness: Randomness) -> list[ReaderState | None]:
    """What each reader starts from after `state` was loaded, or nothing if they go on as they are."""
    if state is None or "datasets" not in state:
        return []
    readers, snapshot = state["datasets"]["readers"], state["between"] or state["pass"]["opened"]
    # The workers' states would undo the caller's `set_epoch`.
    if loader.num_workers and not is_current(state, randomness) and randomness.dataset_epoch_differs(snapshot):
        readers = []
    return list(readers) or [None] * max(1, loader.num_workers)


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
        if inside["ahead"] or (not get_sampler_state(state).holds_position() and any(inside["batches"])):
            fixed += ["batch_size", "ranks"]
    for key in fixed:
        if state["settings"][key] != settings[key]:
            raise StateError(
                f"the state was saved with {key}={state['settings'][key]!r}, and this loader has "
                f"{key}={settings[key]!r}; restore that setting, or start without the state"
            )
    snapshot = state["between"] if inside is None else inside["opened"]
    if not randomness.fits(snapshot) or (state["sampler"] is not None and not SamplerKeeper(randomness).has_own):
        raise StateError(OTHER_SAMPLER)


def _apply(state: dict[str, Any], randomness: Randomness) -> None:
    inside = state["pass"]
    if inside is not None and inside["first_draw"] is not None:
        randomness.restore(inside["first_draw"])
    SamplerKeeper(randomness).load_own(get_sampler_state(state))
    randomness.restore(state["between"] if inside is None else inside["opened"])
    if inside is not None and "generators" in inside:
        randomness.set_generators(inside["generators"])


def is_current(state: Mapping[str, Any], randomness: Randomness) -> bool:
    """Whether the caller still wants the saved pass, and has not gone on to another epoch with `set_epoch`."""
    inside = state["pass"]
    snapshots = [] if inside is None else [inside["opened"], inside["first_draw"]]
    return any(snapshot and snapshot["epochs"] == randomness.epochs() for snapshot in snapshots)
