"""`compat.DistributedDataLoaderFromGenerator` on one of 8 ranks: what it reads, and what that saves.

Paddle's original feeds only a static graph and yields nothing to time. The peer is its way of loading, with no Paddle
overhead: read and stack the whole global batch, then keep one piece.
"""

import numpy as np
from PIL import Image

from benchmarks.harness import Options, compare, throughput
from benchmarks.photos import photo_paths
from feedline.compat import DistributedDataLoaderFromGenerator

RANKS, BATCH, ROWS = 8, 64, 1024


class Counted:
    """Photos decoded by Pillow, or with no paths a blank for each."""

    def __init__(self, paths=None):
        self.paths, self.reads = paths, 0

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.reads += 1
        if self.paths is None:
            return np.zeros(1), index
        with Image.open(self.paths[index % len(self.paths)]) as image:
            return np.asarray(image.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)), index


def ours(data: Counted, rank: int):
    cuts = {"data_parallel_world_size": [RANKS] * 2, "data_parallel_rank": [rank] * 2}
    return DistributedDataLoaderFromGenerator(data, batch_size=BATCH, **cuts)


def whole_batches(data: Counted, rank: int):
    for start in range(0, ROWS, BATCH):
        fields = zip(*(data[index] for index in range(start, start + BATCH)), strict=True)
        yield [np.split(np.stack(field), RANKS)[rank] for field in fields]


def side(options: Options, whole: bool) -> dict[str, float]:
    data = Counted(photo_paths(options))
    loader = ours(data, 3)

    def counts():
        while True:
            yield from (len(labels) for _, labels in (whole_batches(data, 3) if whole else loader))

    return throughput(counts(), options.seconds)


def run(options: Options) -> None:
    title = f"DistributedDataLoaderFromGenerator, one of {RANKS} ranks"
    sides = {"feedline.compat": (side, {"whole": False}), "whole global batch, then cut": (side, {"whole": True})}
    if not compare(title, options, sides, unit="kept rows/s"):
        return
    reads = []
    for rank in range(RANKS):
        data = Counted()
        kept = [labels.tolist() for _, labels in ours(data, rank)]
        assert kept == [labels.tolist() for _, labels in whole_batches(Counted(), rank)]
        reads.append(data.reads)
    print(f"  samples read on each rank, of {ROWS}: {reads}")
