"""What a loader that is prepared for Accelerate draws its batches from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from feedline.trainers._gather import HeldRows


class DataPlace(NamedTuple):
    """Which share of each step is this process's."""

    rank: int
    ranks: int
    peers: int  # neighbouring processes that take the same rows: those of one tensor- or context-parallel group


def find_data_place(accelerator: Any) -> DataPlace:
    mesh = accelerator._prepare_device_mesh()
    sizes = {} if mesh is None else dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True))
    peers = math.prod(sizes.get(axis, 1) for axis in ("tp", "cp"))
    return DataPlace(accelerator.process_index // peers, accelerator.num_processes // peers, peers)


class FedBatch(NamedTuple):
    batch: Any
    rows: HeldRows
    last: bool  # of this process's epoch
    remainder: int  # the real rows on all ranks if the step is padded, and else 0


class AccelerateFeed(ABC):
    """A loader's position must always be that after the last batch which `read` has yielded."""

    loader: Any  # as the caller made it
    batch_size: int | None
    total_batch_size: int | None

    @property
    @abstractmethod
    def epoch(self) -> int:
        """That of the next batch."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def set_epoch(self, epoch: int) -> None:
        """Naming the current epoch changes nothing."""

    @abstractmethod
    def read(self, skip: int) -> Iterator[FedBatch]:
        """The rest of the epoch, less its first `skip` batches."""

    @abstractmethod
    def count_received(self) -> int:
        """The batches of the epoch that the state has passed."""

    @abstractmethod
    def count_resumed(self) -> int:
        """The batches of the epoch that the next loop leaves out by itself."""

    @abstractmethod
    def save(self) -> Any: ...

    @abstractmethod
    def load(self, state: Any, epoch: int, batches: int) -> None: ...

    @abstractmethod
    def choose_state(self, first: Any, own: Any, read_all: Callable[[], list[Any]]) -> Any:
        """What to load from a checkpoint, given the first process's state and this one's, if that is there."""

    def is_inside_step(self) -> bool:
        """Whether the state goes back to the start of a step that the loop has begun."""
        return False

    def suits_scheduler(self) -> bool:
        """Whether a scheduler that is stepped once for each process is likely to be what the caller wants."""
        return True
