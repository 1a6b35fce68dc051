"""Compares rates that lie close together. The sides take turns of under a second, so a machine's drift hits all alike.

A side waits for its turn under SIGSTOP, and counts what it has given in a file that the comparison reads.
"""

import contextlib
import mmap
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from benchmarks.harness import CORES, Options, Side, isolated

_TURN = 0.4  # seconds
_PID, _COUNT, _DONE = range(3)


def _open_counter(path: str) -> np.ndarray:
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.int64)


def count_in_turns(counts: Iterable[int], counter: str, *, warm_up: float) -> dict[str, float]:
    """What a side returns, in place of `throughput`."""
    words, ready = _open_counter(counter), None
    for count in counts:
        words[_COUNT] += count
        if time.perf_counter() >= (ready := ready or time.perf_counter() + warm_up):
            words[_PID] = os.getpid()
        if words[_DONE]:
            break
    return {}


def _send(pid: int, number: int) -> None:
    process = psutil.Process(pid)
    for one in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            one.send_signal(number)


def compare_in_turns(
    title: str, options: Options, sides: dict[str, tuple[Callable[..., dict[str, float]], dict[str, object]]], unit: str
) -> None:
    """Each side gets `rounds` times `seconds` in all. Its function takes `counter`, for `count_in_turns`."""
    if not options.wants(title):
        return
    counters = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(sides)) as pool:
        try:
            for number, (function, arguments) in enumerate(sides.values()):
                np.zeros(3, np.int64).tofile(path := f"{folder}/{number}")
                counters.append(words := _open_counter(path))
                running = pool.submit(isolated, Side(function, arguments | {"counter": path}), options)
                while not words[_PID]:
                    with contextlib.suppress(TimeoutError):
                        raise SystemExit(f"a side ended early: {running.result(0.05)}")
                _send(int(words[_PID]), signal.SIGSTOP)
            before, seconds = np.array([words[_COUNT] for words in counters]), np.zeros(len(sides))
            for _ in range(round(options.rounds * options.seconds / _TURN)):
                for number, words in enumerate(counters):
                    _send(int(words[_PID]), signal.SIGCONT)
                    seconds[number] -= time.perf_counter()
                    time.sleep(_TURN)
                    _send(int(words[_PID]), signal.SIGSTOP)
                    seconds[number] += time.perf_counter()
            rates = (np.array([words[_COUNT] for words in counters]) - before) / seconds
        finally:
            for words in counters:
                words[_DONE] = 1
                if words[_PID]:
                    _send(int(words[_PID]), signal.SIGCONT)
    print(f"\n{title} ({CORES} cores, {seconds[0]:.0f} s each in turns)")
    for name, rate in zip(sides, rates, strict=True):
        print(f"  {name:<44}  {rate:>14,.1f} {unit}  {rates[0] / rate:>6.2f}x", flush=True)
