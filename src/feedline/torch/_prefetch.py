"""Keeps `prefetch_factor` batches under way on each worker, and hands them over in torch's order."""

from collections import deque
from typing import Any

from feedline.torch._fetch import Loaded
from feedline.torch._iterator import Batches
from feedline.torch._progress import Draw
from feedline.torch._worker import Begin
from feedline.torch._worker_group import Crew, Order


class _WorkerBatches(Batches):
    _crew: Crew | None = None

    def _hire(self, loader: Any, skips: list[int], *, resumed: bool) -> Crew:
        """Starts the workers unless they have persisted, and opens the pass on each."""
        if loader.prefetch_factor <= 0:
            # The kind of error that torch raises.
            raise AssertionError(f"prefetch_factor={loader.prefetch_factor} loads nothing; use at least 1")
        # A resumed pass needs workers with its own seed.
        if resumed or (self._crew is not None and not self._crew.sound):
            self._shutdown_workers()
        if self._crew is None:
            pinning = {"pin": self._pin_memory, "pin_device": self._pin_memory_device}
            self._crew = Crew(loader, self._recipe, self._base_seed, **pinning)
        self._in_order = getattr(loader, "in_order", True)
        self._orders: deque[Order] = deque()
        self._openings = [self._crew.give(worker, Begin(self._shared_seed, skip)) for worker, skip in enumerate(skips)]
        return self._crew

    def _fill(self) -> tuple[int, int]:
        return sum([order.future.done() for order in self._orders]), len(self._orders)

    def _end(self) -> None:
        if self._crew is not None and not self._persistent_workers:
            try:
                for opening in self._openings:  # a worker that had no batch may still be in `worker_init_fn`
                    self._crew.wait([opening])
            finally:
                self._shutdown_workers()

    def _shutdown_workers(self) -> None:
        """Trainers call this on torch's iterator, by this name."""
        if self._crew is not None:
            self._crew.close()
            self._crew = None

    def _working(self) -> Crew:
        if self._crew is None:
            raise RuntimeError("this iterator's workers have been shut down; start a new loop over the DataLoader")
        return self._crew


class IndexBatches(_WorkerBatches):
    """Deals a sampler's batches to the workers in turn."""

    def _begin(self, loader: Any, *, resumed: bool) -> None:
        self._hire(loader, [0] * self._num_workers, resumed=resumed)
        self._draws: deque[Draw] = deque()
        for slot in range(loader.prefetch_factor * self._num_workers):
            self._give(slot % self._num_workers)

    def _give(self, worker: int) -> None:
        if (draw := self._draw()) is not None:
            # A copy, since a sampler may fill one list again and again.
            self._orders.append(self._working().give(worker, list(draw[1]) if type(draw[1]) is list else draw[1]))
            self._draws.append(draw)

    def _receive(self) -> Loaded | None:
        orders = self._orders
        if not orders:
            self._end()
            return None
        crew = self._working()
        index = crew.wait([orders[0]] if self._in_order else orders, orders)
        self._give(orders[index].worker)
        self._owed = self._draws[index]
        del self._draws[index]
        loaded: Loaded = crew.result(_pop(orders, index))
        return loaded


class StreamBatches(_WorkerBatches):
    """Takes a batch from each worker's copy of an `IterableDataset` in turn."""

    def _begin(self, loader: Any, *, resumed: bool) -> None:
        taken = self._stream.batches
        crew = self._hire(loader, taken, resumed=resumed)
        # Whoever has given the fewest batches is next in turn.
        turns = sorted(range(self._num_workers), key=taken.__getitem__)
        self._orders.extend(crew.give(worker, None) for _ in range(loader.prefetch_factor) for worker in turns)

    def _stream_goes_on(self) -> bool:
        crew = self._working()
        for opening in self._openings:
            # No timeout here: the replay takes as long as the saved part did.
            self._check_replay(opening.worker, crew.result(opening))
        for order in list(self._orders)[: self._num_workers]:
            crew.wait([order], self._orders)
            if order.future.exception() is not None or order.future.result() is not None:
                return True
        self._end()
        return False

    def _receive(self) -> Loaded | None:
        while orders := self._orders:
            crew = self._working()
            index = crew.wait([orders[0]] if self._in_order else orders, orders)
            # Two of a worker's batches may finish between two looks, and the earlier must go first.
            worker = orders[index].worker
            index = next(at for at, order in enumerate(orders) if order.worker == worker)
            orders.append(crew.give(worker, None))
            self._owed = worker
            loaded: Loaded | None = crew.result(_pop(orders, index))
            if loaded is not None:
                if loaded.digest is not None:
                    self._stream.digests[worker] = loaded.digest
                return loaded
            self._owed = None
            self._orders = deque(order for order in orders if order.worker != worker)
        self._end()
        return None


def _pop(orders: deque[Order], index: int) -> Order:
    order = orders[index]
    del orders[index]
    return order
