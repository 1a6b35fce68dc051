"""The saved state: a little JSON with fixed keys, which holds no dict below the top.

Once a resume has changed how steps are cut, `data` also holds a note: `["since", settings, *cursor]`, the present
settings and the step from which they have applied. It ends the first list that describes a plain order, where readers
that know nothing of it pass it by. Before it, a stream of files has the note `["files", names, sizes]`.

Version 2 is for orders whose streams are counted or mixed. It adds `bookmarks`, which differ between ranks and so lie
outside the checksum, and a mix's counts may be lists.

Version 3 is for `group_by` and `batch_tokens`. It has the keys of version 2, its own `detail`, and always the note.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from feedline.errors import StateError
from feedline.schedule._base import LIKE_FORMAT, START, Cursor, Schedule

_FORMAT = "feedline.Loader"
_VERSION = LIKE_FORMAT
_KEYS = ("format", "version", "seed", "epoch", "step", "position", "detail", "data")


def _checksum(state: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps([state[key] for key in _KEYS]).encode()).hexdigest()[:16]


def _first_order(data: list[Any]) -> list[Any]:
    return _first_order(data[2][0][4]) if data[0] == "mix" else data


def _resume(schedule: Schedule, cursor: Cursor, data: list[Any]) -> Schedule:
    order = _first_order(data)
    note = order.pop() if order[-1][:1] == ["since"] else None
    schedule = schedule.restore(cursor, data)
    if note is None:
        return schedule.with_history(cursor, None)
    if note[1] != schedule.settings:
        return schedule.with_since(schedule.anchor)
    return schedule.with_history(cursor, Cursor(*note[2:]))


def save(schedule: Schedule, cursor: Cursor, posts: Callable[[str], list[bytes]] | None = None) -> dict[str, Any]:
    version = schedule.state_format()
    data = schedule.save(cursor)
    if (since := schedule.since_to_save(cursor)) != START or version == LIKE_FORMAT:
        _first_order(data).append(["since", schedule.settings, *since])
    values = (_FORMAT, version, schedule.seed, *cursor[:3], cursor.detail or [], data)
    state: dict[str, Any] = json.loads(json.dumps(dict(zip(_KEYS, values, strict=True))))
    state["checksum"] = _checksum(state)
    if version > 1:
        state["bookmarks"] = json.loads(json.dumps(schedule.save_bookmarks(cursor, posts)))
    return state


def restore(schedule: Schedule, given: Any) -> Schedule:
    """The schedule that goes on from a state, or from those of several ranks, with the next step as its anchor."""
    several = isinstance(given, list | tuple) and bool(given) and all(isinstance(state, Mapping) for state in given)
    states = given if several else [given]
    for state in states:
        _check(state)
    if len(checksums := {state["checksum"] for state in states}) > 1:
        places = sorted({(state["epoch"], state["step"]) for state in states})
        differ = f"were saved at different epochs and steps, {places[:4]}" if places[1:] else "are of different loaders"
        raise StateError(f"the {len(checksums)} kinds of state in the list {differ}; pass those of one checkpoint")
    state = states[0]
    if state["seed"] != schedule.seed:
        raise StateError(f"the state was saved with seed={state['seed']}, but the loader has seed={schedule.seed}")
    if state["detail"] and (state["version"] == LIKE_FORMAT) != (schedule.state_format() == LIKE_FORMAT):
        how = "with" if state["version"] == LIKE_FORMAT else "with global_batch_tokens, and without"
        raise StateError(
            f"the state was saved {how} group_by or batch_tokens, amid rows that were rearranged for that; "
            "resume it in the same way, and change that at the start of a pass"
        )
    with _blaming_the_state():
        entries = [entry for one in states for entry in one.get("bookmarks") or ()]
        detail, data, entries = json.loads(json.dumps([state["detail"], state["data"], entries]))
        cursor = Cursor(state["epoch"], state["step"], state["position"], detail or None)
        return _resume(schedule.with_bookmarks(entries), cursor, data)


@contextlib.contextmanager
def _blaming_the_state() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, LookupError, RecursionError) as error:
        raise StateError(f"the state is damaged or does not fit this loader: {error}") from error


def _check(state: Any) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), str) or state["format"] != _FORMAT:
        found = f"the keys {list(state)[:8]}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
        raise StateError(f"this is not the state of a feedline Loader (got {found}); pass what state_dict() returned")
    version = state.get("version")
    if isinstance(version, int) and version > _VERSION:
        raise StateError(f"the state has format version {version}, and this feedline reads {_VERSION}; upgrade it")
    if missing := [key for key in (*_KEYS, "checksum") if key not in state]:
        raise StateError(f"the state is damaged: it lacks {missing}")
    with _blaming_the_state():
        if state["checksum"] != _checksum(state):
            raise ValueError("its checksum does not match, so it was changed after it was saved")
        place = [state[key] for key in ("epoch", "step", "position")]
        if not all(type(value) is int and 0 <= value < 2**63 for value in place):
            raise ValueError(f"its epoch, step and position are {place}")
