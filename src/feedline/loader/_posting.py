"""Shares bookmarks between ranks, so that any one rank's state has those of all lanes."""

import os
import queue
import threading
import warnings
from collections.abc import Iterable

from feedline.schedule._bookmarks import Bookmarks
from feedline.topology._store import KeyValueStore, find_store
from feedline.workers._tasks import CLOSE_SECONDS

_INTERVAL = 0.25  # seconds
_POSTS_A_SECOND = 500  # of all ranks together


def collect_posts(topic: str) -> list[bytes]:
    """Bookmarks only save time, so a store that fails must not cost the checkpoint."""
    try:
        store = find_store()
        return [] if store is None else store.collect(topic)
    except Exception as error:
        warnings.warn(
            f"the other ranks' bookmarks could not be read ({error}), so a resume from this state alone will be slower",
            stacklevel=1,
        )
        return []


class Poster:
    """A thread that posts what has changed, until it is closed."""

    def __init__(self, store: KeyValueStore, streams: Iterable[Bookmarks]) -> None:
        self._store, self._pid = store, os.getpid()
        self._streams = {bookmarks.topic: bookmarks for bookmarks in streams}
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="feedline-bookmarks", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        posted, is_open = dict.fromkeys(self._streams, 0), True
        while is_open:
            try:
                self._stop.get(timeout=max(_INTERVAL, len(posted) * self._store.ranks / _POSTS_A_SECOND))
                is_open = False
            except queue.Empty:
                pass
            try:
                for topic, bookmarks in self._streams.items():
                    if (changes := bookmarks.changes) != posted[topic] and find_store() is not None:
                        self._store.post(topic, bookmarks.to_post())
                        posted[topic] = changes
            except Exception:  # the job is ending, and its store with it
                return

    def close(self) -> None:
        self._stop.put(None)
        if os.getpid() == self._pid and self._thread is not threading.current_thread():
            self._thread.join(CLOSE_SECONDS)
