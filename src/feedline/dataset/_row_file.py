"""A file of encoded rows in the cache's folder, which each process of a machine maps."""

import contextlib
import os
import secrets
import weakref
from collections.abc import Callable, Container, Mapping
from typing import Any, cast

import numpy as np

from feedline.dataset._row_format import VERSION, decode_row
from feedline.dataset._row_job import Field
from feedline.errors import SourceError
from feedline.plan._types import Ids
from feedline.storage import _entry
from feedline.storage._store import Draft, NoRoom, Store

KIND = f"samples{VERSION}"

_LARGEST_COPY = 1 << 23  # bytes

# Fills a draft through `_entry.write`: `data` has the rows end to end, row i is `offsets[i]` to `offsets[i + 1]` of it,
# and `lengths` has all rows' lengths in each of `fields` in turn.
Write = Callable[[Draft], None]


class ScratchFile:
    """A draft that is never published, so no other run can find it and nothing evicts it.

    It goes when this object or its process does. After a kill, the next process to write to the cache sweeps it.
    """

    def __init__(self, store: Store) -> None:
        draft = store.draft(f"{secrets.token_hex(16)}.{KIND}")
        draft.give_up_claim()  # which nobody could be waiting for
        self.path = str(draft.path)
        self.write, self.tell, self.fileno = draft.write, draft.tell, draft.fileno
        self.close = weakref.finalize(self, draft.close)

    def publish(self, *, durable: bool = False) -> None:
        """Lets it stand in for a `Draft`."""


class RowFile:
    """The entry `name`, which is written under its lock if it is missing or damaged; without a name, a scratch file.

    It pickles as its path, or by value if it is small. `values` is `None` in a process that cannot reach the path.
    """

    def __init__(self, store: Store, name: str | None, write: Write) -> None:
        self._store, self._name = store, name
        self._scratch: ScratchFile | None = None
        self.values: Mapping[str, Any] | None = self._open(write)

    def _open(self, write: Write) -> dict[str, Any]:
        if self._name is None:
            scratch = ScratchFile(self._store)
            try:
                write(cast(Draft, scratch))
            except BaseException:
                scratch.close()
                raise
            self._scratch, self.path = scratch, scratch.path
        else:
            for path in self._store.paths(self._name):
                if (found := _entry.read(path)) is not None:
                    self.path = path
                    return found
            self.path = self._store.path(self._name)
            with self._store.draft(self._name) as draft:
                if (found := _entry.read(self.path)) is not None:
                    return found
                write(draft)
        if (found := _entry.read(self.path, checked=False)) is None:
            raise SourceError(f"the rows that cache() wrote to {self.path} were deleted at once; run it again")
        return found

    def read(self, ids: Ids, wanted: Container[Any] | None) -> list[Any]:
        assert self.values is not None
        data, offsets = self.values["data"].data, self.values["offsets"]
        spans = zip(offsets[ids].tolist(), offsets[ids + 1].tolist(), strict=True)
        return [decode_row(data[start:stop], wanted) for start, stop in spans]

    def lengths(self) -> dict[Field, Ids]:
        assert self.values is not None
        fields, count = self.values["fields"], len(self.values["offsets"]) - 1
        return dict(zip(fields, self.values["lengths"].reshape(len(fields), count), strict=True))

    def discard(self) -> None:
        if self._name is not None:
            self._store.remove(self._name)

    def __getstate__(self) -> dict[str, Any]:
        values = self.values
        if values is not None and sum(v.nbytes for v in values.values() if isinstance(v, np.ndarray)) > _LARGEST_COPY:
            if not os.path.exists(self.path):
                # It was evicted, but lives on in this process's mapping.
                with contextlib.suppress(NoRoom):
                    self.values = self._open(lambda draft: _entry.write(draft, self.values or {}, lambda: None))
            values = None
        return vars(self) | {"values": values, "_scratch": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Maps the file at once, so that workers which are forked later have it even if it is evicted meanwhile."""
        vars(self).update(state)
        self.values = self.values or _entry.read(self.path)
