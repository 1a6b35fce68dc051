"""`group_by` and `batch_tokens` on made-up shapes and durations: padding, balance, and the time to start."""

import time

import numpy as np

import feedline as fl
from benchmarks.harness import Options, compare

RANKS = 8


def _durations(kind, count):
    rng = np.random.default_rng(0)
    return rng.uniform(1, 35, count) if kind == "uniform" else np.clip(rng.lognormal(1.8, 0.7, count), 1, 35)


def waste(options, kind, count, limit):
    """Percentages: of padding, of the limit in use, and of time in which ranks wait for the fullest batch."""
    seconds = _durations(kind, count)
    data = fl.from_sequence(range(count)).measure(seconds).shuffle()
    loader = fl.Loader(data, batch_tokens=limit, count_padding=True, workers=0)
    work = np.array([len(batch) * seconds[batch].max() for batch in loader])
    steps = work[: len(work) // RANKS * RANKS].reshape(-1, RANKS)
    return {
        "padding": 100 * (1 - seconds.sum() / work.sum()),
        "full": 100 * work.mean() / limit,
        "waiting": 100 * (1 - steps.mean() / steps.max(axis=1).mean()),
    }


def start(options, grouped, size):
    count = 10_000_000
    sides = np.random.default_rng(0).integers(4, 44, count)
    data = fl.from_sequence(range(count)).measure(_durations("uniform", count)).shuffle()
    shapes = np.stack([64 * sides, 64 * (48 - sides)], axis=1) if grouped else None
    begun = time.perf_counter()
    loader = fl.Loader(data, **size, group_by=shapes, tail="drop", rank=0, world_size=RANKS, workers=0)
    next(iter(loader))
    first = time.perf_counter()
    len(loader)
    return {"seconds to the first batch": first - begun, "then for len": time.perf_counter() - first}


def run(options: Options) -> None:
    for kind in ("uniform", "log-normal"):
        sides = {
            f"{count:,} clips, {limit} s": (waste, {"kind": kind, "count": count, "limit": limit})
            for count, limit in ((28_000, 100), (28_000, 600), (2600, 600), (500, 600))
        }
        compare(f"waste on {RANKS} ranks, with {kind} durations of 1 to 35 s", options, sides)
    padded = {"batch_tokens": 200, "count_padding": True}
    sides = {
        "40 groups": (start, {"grouped": True, "size": {"batch_size": 32}}),
        "batch_tokens": (start, {"grouped": False, "size": padded}),
        "both": (start, {"grouped": True, "size": padded}),
    }
    compare("starting on 10 million samples", options, sides)
