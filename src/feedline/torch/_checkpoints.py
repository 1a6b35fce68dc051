"""Prepared loaders in Accelerate's checkpoints.

Each process writes a JSON file for each loader and waits for no other, since programs also call `save_state` on the
main process alone. The first process's file says where the run stood; the others count only if they agree with it.
"""

import functools
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from feedline.errors import StateError
from feedline.torch._prepared import PreparedLoader, check_prepared_state
from feedline.torch._values import from_json, to_json

_PLACE = ("processes", "epoch", "batches")


class LoaderCheckpoints:
    """Joins an accelerator's `save_state` and `load_state`."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._step: int | None = None
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)
        accelerator.load_state = functools.partial(self._load_state, accelerator.load_state)

    def _list_loaders(self) -> list[PreparedLoader]:
        return [loader for loader in self._accelerator._dataloaders if isinstance(loader, PreparedLoader)]

    def _save(self, models: Any, weights: Any, folder: str) -> None:
        accelerator, loaders = self._accelerator, self._list_loaders()
        rewinds = any(loader._feed.is_inside_step() for loader in loaders)
        accumulation = [0 if rewinds else accelerator.step, accelerator.gradient_accumulation_steps]
        for number, loader in enumerate(loaders):
            path = Path(folder, f"feedline_loader_{number}_{accelerator.process_index}.json")
            _write(path, loader.state_dict() | {"accumulation": accumulation})

    def _load_state(self, load: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Accelerate restores its count of accumulated batches only on processes that the saved run had too, and
        whatever the accumulation is now. The processes would then step their optimizers at different batches."""
        self._step = None
        result = load(*arguments, **options)
        if self._step is not None:
            self._accelerator.step = self._step
        return result

    def _load(self, models: Any, folder: str) -> None:
        for number, loader in enumerate(self._list_loaders()):
            found = {
                path.stem.rpartition("_")[2]: path for path in Path(folder).glob(f"feedline_loader_{number}_*.json")
            }
            paths = {int(process): path for process, path in found.items() if process.isdecimal()}
            if not paths:
                warnings.warn(
                    f"{folder} holds no state for prepared loader {number}, which stays where it is; to go on inside "
                    "an epoch, use its set_epoch and accelerator.skip_first_batches",
                    stacklevel=4,
                )
                continue
            try:
                self._restore(loader, paths)
            except StateError as error:
                raise StateError(
                    f"prepared loader {number} cannot go on from {folder}: {error}. Loaders are matched in the order "
                    "in which they were prepared; one that is prepared after load_state starts afresh"
                ) from error

    def _restore(self, loader: PreparedLoader, paths: dict[int, Path]) -> None:
        accelerator, first = self._accelerator, _read(paths[min(paths)])
        if 0 not in paths and len({_read(path)["processes"] for path in paths.values()}) > 1:
            raise StateError(
                "its files are from runs on different numbers of processes, and the main process's file, which would "
                "tell the newer, is not here; copy that in, or delete the older run's"
            )

        def read_agreeing(*processes: int) -> list[Any]:
            states = (_read(paths[process]) for process in processes if process in paths)
            return [state["loader"] for state in states if all(state[key] == first[key] for key in _PLACE)]

        own = read_agreeing(accelerator.process_index) if first["processes"] == accelerator.num_processes else []
        chosen = loader._feed.choose_state(first["loader"], own[0] if own else None, lambda: read_agreeing(*paths))
        loader.load_state_dict(first | {"loader": chosen})
        step, steps = first["accumulation"]
        self._step = step if steps == accelerator.gradient_accumulation_steps else 0


def _write(path: Path, state: dict[str, Any]) -> None:
    objects: list[Any] = []
    text = json.dumps(state | {"loader": to_json(state["loader"], objects)})
    if objects:
        raise StateError(
            f"the state of the dataset or sampler holds a {type(objects[0]).__name__}, which only a pickle could "
            "store; have its state_dict() return numbers, text, bytes, arrays and CPU tensors, in plain dicts, lists, "
            "tuples and sets, or leave a dataset's state out with snapshot_every_n_steps=None"
        )
    draft = path.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(path)


def _read(path: Path) -> Any:
    try:
        check_prepared_state(state := json.loads(path.read_text()))
        state["loader"] = from_json(state["loader"], ())
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise StateError(f"{path.name} is damaged: {type(error).__name__}: {error}") from error
    counts = state.get("accumulation")
    if not isinstance(counts, list) or list(map(type, counts)) != [int, int]:
        raise StateError(f"the state is damaged: it has accumulation={counts!r}")
    return state
