"""What a DataLoader's worker runs around a `ReaderHfids`. It is a module so that spawned workers can import it."""

import os

from torch.utils.data import IterableDataset, get_worker_info


class Rows(IterableDataset):
    """Each image's row, which its width gives away, and the worker that read it."""

    def __init__(self, reader):
        self.reader = reader

    def __iter__(self):
        return ((image.width - 1, get_worker_info().id) for image, _ in self.reader)


def forget_rank(worker):
    """As where only the trainer's process group knows the rank."""
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
