"""The key-value store of an initialised `torch.distributed` or JAX. Nothing here waits for another rank."""

import sys
from typing import Any, Protocol


class KeyValueStore(Protocol):
    ranks: int

    def post(self, topic: str, value: str) -> None:
        """Replaces this rank's value."""

    def collect(self, topic: str) -> list[bytes]:
        """The values of the ranks that have posted."""


class _TorchStore:
    def __init__(self, distributed: Any) -> None:
        self._store = distributed.distributed_c10d._get_default_store()
        self._rank, self.ranks = distributed.get_rank(), distributed.get_world_size()

    def post(self, topic: str, value: str) -> None:
        self._store.set(f"feedline/{topic}/{self._rank}", value)

    def collect(self, topic: str) -> list[bytes]:
        keys = [f"feedline/{topic}/{rank}" for rank in range(self.ranks) if rank != self._rank]
        if not self._store.check(keys):  # a key that is missing would be waited for
            keys = [key for key in keys if self._store.check([key])]
        return list(self._store.multi_get(keys)) if keys else []


class _JaxStore:
    def __init__(self, state: Any) -> None:
        self._client, self._rank, self.ranks = state.client, state.process_id, state.num_processes

    def post(self, topic: str, value: str) -> None:
        self._client.key_value_set(f"feedline/{topic}/{self._rank}", value, allow_overwrite=True)

    def collect(self, topic: str) -> list[bytes]:
        return [value.encode() for _, value in self._client.key_value_dir_get(f"feedline/{topic}/")]


def find_store() -> KeyValueStore | None:
    """It asks only frameworks that the program has imported, and initialises none."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return _TorchStore(distributed) if distributed.get_world_size() > 1 else None
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return _JaxStore(state) if state is not None and state.client is not None else None
