"""Checks a loader against feedline's guarantees, in your own tests."""

import collections
import hashlib
import inspect
import json
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline._checks import check_int
from feedline.dataset._tree import get_children, is_tensor
from feedline.errors import ConfigError
from feedline.loader._loader import Loader

__all__ = ["check_loader"]

_TOPOLOGIES = ((1, 2), (2, 0), (3, 0), (4, 0))  # world size, workers
_ENDLESS_STEPS = 12
_BATCHES = 4  # in a step under `batch_tokens`, where `accumulate` makes up for fewer ranks


class _ObservedStep(NamedTuple):
    label: tuple[int, int]  # epoch and step
    rows: list[tuple[int, bool, bytes]]  # id, valid, hash
    real_rows: int
    state: str


def check_loader(make: Callable[..., Loader], *, max_steps: int = 200) -> None:
    """Raises `AssertionError` unless the loader keeps guarantees 1 to 4: same rows, lockstep, each once, resume.

    `make(rank=, world_size=, workers=)` returns a new loader; arguments that it does not take are set for it. The
    checker runs two epochs (up to `max_steps` steps) on several world sizes and worker counts, at the single rank's
    global batch size, and resumes after every step. It compares rows before collation. Under `batch_tokens` it sets
    `accumulate` so that steps are alike, and also resumes with steps of another number of batches.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        _Checker(make, check_int("max_steps", max_steps)).run()


class _Checker:
    def __init__(self, make: Callable[..., Loader], max_steps: int) -> None:
        self._make, self._max_steps = make, max_steps
        parameters = inspect.signature(make).parameters
        open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self._takes = [name for name in ("rank", "world_size", "workers") if open_ended or name in parameters]
        self._batch: int | None = None

    def _loader(self, rank: int, world_size: int, workers: int) -> Loader:
        settings = {"rank": rank, "world_size": world_size, "workers": workers}
        loader = self._make(**{name: settings.pop(name) for name in self._takes})
        if not isinstance(loader, Loader):
            raise ConfigError(f"make returned a {type(loader).__name__}; it must return a fl.Loader")
        options = loader._session.options
        if self._batch is None and (options.batch_size or options.global_batch_size):
            self._batch = options.global_batch_size or (options.batch_size or 1) * options.accumulate
        sizes = {"batch_size": None, "global_batch_size": self._batch}
        if options.batch_tokens is not None:
            sizes["accumulate"] = _BATCHES // world_size
        loader._reconfigure(**settings, **sizes, mesh=None, split_by=None, with_info=True, output="numpy", device=None)
        # Set afterwards, so that the backend is the one that the user's own functions get.
        loader._session.options.collate, loader._session.options.map_batch = list, None
        return loader

    def _run(self, world_size: int, workers: int, count: int | None, state: str | None = None) -> list[_ObservedStep]:
        """Every rank's steps, joined. Without a `count`, it takes two epochs."""
        ranks = []
        for rank in range(world_size):
            with self._loader(rank, world_size, workers) as loader:
                if state is not None:
                    loader.load_state_dict(json.loads(state))
                ranks.append(list(_steps(loader, count, self._max_steps)))
        where = f"on {world_size} ranks"
        lengths = [len(steps) for steps in ranks]
        _expect(len(set(lengths)) == 1, f"lockstep: {where}, the ranks took {lengths} steps")
        joined = []
        for parts in zip(*ranks, strict=True):
            label, state = parts[0].label, parts[0].state
            _expect(all(part.label == label for part in parts), f"lockstep: {where}, ranks differ at {_at(label)}")
            _expect(
                all(_same(part.state, state) for part in parts), f"resume: {where}, states differ after {_at(label)}"
            )
            rows, real = [row for part in parts for row in part.rows], parts[0].real_rows
            if not self._batch:  # under a token budget, the amount of filler depends on the world size
                rows[real:] = [(sample, valid, hashed) for sample, valid, hashed in rows[real:] if valid]
            joined.append(_ObservedStep(label, rows, real, state))
        return joined

    def run(self) -> None:
        expected = self._run(1, 0, None)
        with self._loader(0, 1, 0) as loader:
            _check_each_once(loader, expected, self._max_steps)
            most_ranks = self._batch // loader._accumulate if self._batch else 4
            options = loader._session.options
        topologies = [topology for topology in _TOPOLOGIES if topology[0] <= most_ranks]
        if options.batch_tokens is not None:
            topologies = [topology for topology in topologies if not _BATCHES % topology[0]]
            if options.tail != "drop" and expected and expected[-1].label[0] and not loader._session.schedule.endless:
                self._check_other_steps([step for step in expected if not step.label[0]])
        for world_size, workers in topologies:
            where = f"same rows: with {world_size} ranks and {workers} workers"
            _compare(self._run(world_size, workers, None), expected, where)
        for index, step in enumerate(expected[:-1]):
            world_size = topologies[index % len(topologies)][0]
            # Most resumes are followed for two steps, and a few to the end.
            rest = expected[index + 1 :][: None if index % max(len(expected) // 3, 1) == 0 else 2]
            where = f"resume: after {_at(step.label)}, on {world_size} ranks"
            _compare(self._run(world_size, 0, len(rest), step.state), rest, where)

    def _check_other_steps(self, epoch: list[_ObservedStep]) -> None:
        """On 3 ranks, the second half of a whole epoch makes other steps of the same rows."""
        if half := len(epoch) // 2:
            steps = self._run(3, 0, 2 * len(epoch), epoch[half - 1].state)
            got, expected = (
                sorted(row for step in some for row in step.rows if row[1] and not step.label[0])
                for some in (steps, epoch[half:])
            )
            _expect(got == expected, f"resume: after {_at(epoch[half - 1].label)}, 3 ranks got other rows than 1")


def _steps(loader: Loader, count: int | None, max_steps: int) -> Iterator[_ObservedStep]:
    loader._session.settle()
    schedule, last_epoch = loader._session.schedule, None if count else loader.epoch + 1
    if count is None:
        count = min(max_steps, _ENDLESS_STEPS) if schedule.endless and not schedule.steps_per_epoch else max_steps
    while count and (last_epoch is None or loader.epoch <= last_epoch):
        epoch, rows = loader.epoch, list[tuple[int, bool, bytes]]()
        steps, first, yields = schedule.length(epoch), None, 0
        promised = None if steps is None else len(loader)
        for samples, info in loader:
            first, yields = info.step if first is None else first, yields + 1
            rows += zip(info.ids.tolist(), info.valid.tolist(), map(_hash, samples), strict=True)
            if info.micro + 1 == loader._accumulate:
                yield _ObservedStep((info.epoch, info.step), rows, info.global_rows, json.dumps(loader.state_dict()))
                rows, count = [], count - 1
                if not count:
                    return
        given = yields + (first or 0) * loader._accumulate
        _expect(promised in (None, given), f"lockstep: len(loader) is {promised}, but epoch {epoch} had {given} yields")
        _expect(loader.epoch == epoch + 1, f"lockstep: the loop over epoch {epoch} ended in epoch {loader.epoch}")


def _check_each_once(loader: Loader, steps: list[_ObservedStep], max_steps: int) -> None:
    loader._session.settle()
    options, schedule = loader._session.options, loader._session.schedule
    if options.on_error == "replace" and not all(valid for step in steps for _, valid, _ in step.rows):
        whole_passes = False
    else:
        whole_passes = len(steps) < max_steps and (schedule.endless or options.tail != "drop")
    if schedule.endless and json.loads(steps[-1].state)["detail"]:
        whole_passes = False  # only part of a pool has come, which may hold several passes of a source
    passes: dict[int, list[int]] = collections.defaultdict(list)
    for step in steps:
        passes[0 if schedule.endless else step.label[0]] += [sample for sample, valid, _ in step.rows if valid]
    for number, ids in passes.items():
        counts = collections.Counter(ids)
        for span in schedule.order.even_ids():
            seen = [count for sample, count in counts.items() if sample in span]
            most, least = max(seen, default=0), min(seen) if len(seen) == len(span) and seen else 0
            if schedule.order.once:
                _expect(most <= 1, f"each once: a sample came {most} times in epoch {number}")
                if whole_passes and schedule.order.size is not None:
                    _expect(len(seen) == len(span), f"each once: epoch {number} had {len(seen)} of {len(span)} samples")
            elif whole_passes:
                _expect(most - least <= 1, f"each once: one sample came {most} times while another came {least}")


def _compare(got: list[_ObservedStep], expected: list[_ObservedStep], where: str) -> None:
    for ours, theirs in zip(got, expected, strict=False):
        at = f"{where}, {_at(theirs.label)}"
        _expect(ours.label == theirs.label, f"{at} came as {_at(ours.label)}")
        ids = [[row[0] for row in step.rows] for step in (ours, theirs)]
        _expect(ids[0] == ids[1], f"{at} has the samples {ids[0][:16]} instead of {ids[1][:16]}")
        for row, other in zip(ours.rows, theirs.rows, strict=True):
            _expect(
                row == other,
                f"{at} has other bytes for sample {row[0]}; does a transform keep state or its own generator?",
            )
        _expect(_same(ours.state, theirs.state), f"{at} leaves another state")
    _expect(len(got) == len(expected), f"{where}, there were {len(got)} steps instead of {len(expected)}")


def _same(state: str, other: str) -> bool:
    """Ranks know different bookmarks."""
    return state == other or bool(json.loads(state) | {"bookmarks": 0} == json.loads(other) | {"bookmarks": 0})


def _at(label: tuple[int, int]) -> str:
    return f"step {label[1]} of epoch {label[0]}"


def _expect(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _hash(sample: Any) -> bytes:
    hasher = hashlib.sha256()
    for piece in _pieces(sample):
        hasher.update(len(piece).to_bytes(8, "little") + piece)
    return hasher.digest()


def _pieces(value: Any) -> Iterator[bytes]:
    """A sample's content, without the addresses that a default `repr` holds."""
    if is_tensor(value):
        value = value.detach().cpu()
        value = value.float().numpy() if "bfloat" in str(value.dtype) else value.numpy()
    if isinstance(value, bytes | bytearray | memoryview):
        yield bytes(value)
    elif hasattr(value, "__array_interface__") and not (array := np.asarray(value)).dtype.hasobject:
        yield from (f"{array.dtype}{array.shape}".encode(), array.tobytes())
    elif isinstance(value, list | np.ndarray):
        for item in value.tolist() if isinstance(value, np.ndarray) else value:
            yield from _pieces(item)
        yield b"]"
    elif (children := get_children(value)) is not None:
        for name, child in children.items():
            yield repr(name).encode()
            yield from _pieces(child)
        yield b"}"
    elif isinstance(value, set | frozenset):
        yield from sorted(map(_hash, value))
    elif " at 0x" in repr(value):
        yield from _pieces(getattr(value, "__dict__", None))
    else:
        yield repr(value).encode()
