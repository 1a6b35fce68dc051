"""Tests of whether two samples have one distribution. Each gives the largest gap between them, and a p-value."""

import collections
import math
from collections.abc import Hashable, Sequence

import numpy as np
import torch


def kolmogorov_smirnov(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    samples, values = (np.sort(first), np.sort(second)), np.concatenate([first, second])
    below = [np.searchsorted(sample, values, side="right") / len(sample) for sample in samples]
    gap = float(np.abs(below[0] - below[1]).max())
    scaled = gap * math.sqrt(len(first) * len(second) / len(values))
    if scaled < 0.2:  # where the series converges slowly, to one
        return gap, 1.0
    return gap, 2 * sum((-1) ** (k - 1) * math.exp(-2 * (k * scaled) ** 2) for k in range(1, 100))


def chi_square(first: Sequence[Hashable], second: Sequence[Hashable]) -> tuple[float, float]:
    counters = collections.Counter(first), collections.Counter(second)
    counts = np.array([[counter[kind] for kind in counters[0] | counters[1]] for counter in counters], np.float64)
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    halves = torch.tensor([counts.shape[1] - 1, ((counts - expected) ** 2 / expected).sum()]) / 2
    gap = float(np.abs(counts[0] / len(first) - counts[1] / len(second)).max())
    return gap, float(torch.special.gammaincc(*halves)) if gap else 1.0
