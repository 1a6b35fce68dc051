"""`feedline.torch.DataLoader` against torch's own, with the same dataset and arguments."""

import time

from benchmarks.harness import CORES, Options, compare, throughput

SHAPE = (3, 224, 224)  # 602 KB of float32


class Samples:
    """Makes each sample anew, as a dataset that decodes does."""

    def __init__(self, kind: str, length: int) -> None:
        import numpy as np
        import torch

        self.length = length
        self.make = {
            "int": lambda index: index,
            "tiny": lambda index: (torch.full((8,), float(index)), index),
            "large": lambda index: (torch.full(SHAPE, float(index)), index),
            "large array": lambda index: (np.full(SHAPE, index, np.float32), index),
        }[kind]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> object:
        return self.make(index)


def _loader(library: str, kind: str, length: int, **arguments: object):
    import torch

    import feedline.torch

    cls = feedline.torch.DataLoader if library == "feedline" else torch.utils.data.DataLoader
    return cls(Samples(kind, length), shuffle=True, **arguments)


def _rows(loader):
    while True:
        for batch in loader:
            first = batch[0] if isinstance(batch, list) else batch
            first.view(-1)[::1024].sum()  # touches every page, as the copy to a device would
            yield len(first)


def steady(options: Options, library: str, kind: str, workers: int, own_collate: bool = False) -> dict[str, float]:
    from torch.utils.data import default_collate

    collate = (lambda samples: default_collate(samples)) if own_collate else None
    arguments = {"num_workers": workers, "persistent_workers": workers > 0, "collate_fn": collate}
    return throughput(_rows(_loader(library, kind, 1_000_000, batch_size=64, **arguments)), options.seconds)


def short_epochs(options: Options, library: str) -> dict[str, float]:
    loader = _loader(library, "tiny", 640, batch_size=64, num_workers=CORES)
    list(loader)
    epochs, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < options.seconds:
        list(loader)
        epochs += 1
    return {"rate": epochs / elapsed}


def run(options: Options) -> None:
    def both(title: str, side, unit: str = "samples/s", **arguments: object) -> None:
        sides = {library: (side, {"library": library, **arguments}) for library in ("feedline", "torch")}
        compare(f"Drop-in DataLoader: {title}", options, sides, unit=unit)

    both("tiny samples, workers", steady, kind="tiny", workers=CORES)
    both("602 KB samples, workers", steady, kind="large", workers=CORES)
    if options.only:  # further cases, which would make the default run long
        both("more: tiny samples, no workers", steady, kind="tiny", workers=0)
        both("more: integers, no workers", steady, kind="int", workers=0)
        both("more: integers, workers", steady, kind="int", workers=CORES)
        both("more: 602 KB samples, no workers", steady, kind="large", workers=0)
        both("more: 602 KB arrays, workers", steady, kind="large array", workers=CORES)
        both("more: 602 KB samples, own collate_fn", steady, kind="large", workers=CORES, own_collate=True)
        both("more: 10-batch epochs, new workers for each", short_epochs, "epochs/s")
