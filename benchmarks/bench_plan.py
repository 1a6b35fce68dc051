"""Simulates the plan on large clusters: planning time, memory, and bytes read over bytes stored.

No data is read. It drives the loader's own planner, which is private, so that workers stay out of the figures.
"""

import time
import tracemalloc

import numpy as np

import feedline as fl
from benchmarks.harness import Options
from feedline.loader._planner import Planner

ROWS = 64  # for each rank and step
SAMPLED_RANKS = 24


class Virtual:
    def __init__(self, size, blocks):
        self.size, self.block_sizes = size, np.full(blocks, size // blocks)

    def __len__(self):
        return self.size

    def read(self, ids):
        return ids


def _planner(data, rank, ranks):
    session = fl.Loader(data, ROWS, rank=rank, world_size=ranks)._session
    shard_spec = session.settle()
    return Planner(session.schedule, shard_spec, session.cursor, 0)


def _cost(make, ranks, steps):
    """Milliseconds for a pass's first step, the median for later steps, and peak megabytes."""
    tracemalloc.start()
    _planner(make(), ranks // 3, ranks).plan(1)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    planner, times = _planner(make(), ranks // 3, ranks), []
    for _ in range(steps):
        start = time.perf_counter()
        planner.plan(1)
        times.append((time.perf_counter() - start) * 1e3)
    return f"{times[0]:>10.2f} {np.median(times[1:]):>9.3f} {peak:>8.1f}"


def _read_ratio(ranks, lanes):
    """Whole blocks that ranks touch in one pass, over the blocks stored, scaled up from a sample of the ranks.

    A lane has 32 blocks, and a block has 16 rows for each rank that reads it.
    """
    blocks, block_rows = lanes * 32, 16 * -(-ranks // lanes)
    data = fl.Dataset(Virtual(blocks * block_rows, blocks)).shuffle(lanes=lanes)
    steps = -(-len(data) // (ROWS * ranks))
    chosen = np.random.default_rng(0).permutation(ranks)[: max(SAMPLED_RANKS, min(ranks, 64))].tolist()
    touched = [len(np.unique(_planner(data, rank, ranks).plan(steps).task.rows.ids // block_rows)) for rank in chosen]
    return np.mean(touched) * ranks / blocks


def run(options: Options) -> None:
    print(f"\nplanning, {ROWS} rows a rank")
    print(f"  {'order':<14}{'samples':>8}{'ranks':>7}{'first ms':>11}{'step ms':>10}{'peak MB':>9}")
    for size, blocks in ((10**9, 10**5), (10**12, 10**6)):
        for ranks in (8, 1024, 16384):

            def laned(size=size, blocks=blocks, ranks=ranks):
                return fl.Dataset(Virtual(size, blocks)).shuffle(lanes=max(64, ranks))

            def full(size=size):
                return fl.from_sequence(range(size)).shuffle()

            def mixed(part):
                return lambda: fl.mix({"a": part(), "b": part(), "c": part()}, weights={"a": 6, "b": 3, "c": 1})

            orders = {"lanes=0": full, "lanes": laned, "mix, lanes=0": mixed(full), "mix, lanes": mixed(laned)}
            for name, make in orders.items():
                print(f"  {name:<14}{size:>8.0e}{ranks:>7} {_cost(make, ranks, 50)}", flush=True)
    print(f"\nbytes read over bytes stored\n  {'ranks':>7}{'lanes':>8}{'ratio':>8}")
    shapes = [(ranks, 64) for ranks in (2, 3, 6, 8, 12, 24, 32, 48, 64, 256)]
    for ranks, lanes in [*shapes, (48, 512), (1024, 1024), (1536, 16384), (16384, 1024), (16384, 16384)]:
        print(f"  {ranks:>7}{lanes:>8}{_read_ratio(ranks, lanes):>8.2f}", flush=True)
