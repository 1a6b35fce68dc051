"""Recent tasks and steps in the Trace Event Format, which Perfetto opens."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from feedline.report._stage_names import OTHER, StageName
from feedline.report._trace import Trace

# When the batch before came, and when this one was asked for and came; and how many tasks were ready.
YieldTimes = tuple[float | None, float, float, int]


def make_events(
    yields: Iterable[YieldTimes], traces: Iterable[Trace], names: Mapping[int, StageName]
) -> tuple[dict[str, Any], ...]:
    """Track 0 is the trainer, and track i + 1 is worker i."""
    events: list[dict[str, Any]] = []
    free: dict[int, int] = defaultdict(int)  # where each track's last span ended

    def add(track: int, name: object, begin: int, end: int, **args: int) -> None:
        span = {"ph": "X", "pid": 1, "tid": track, "name": str(name), "ts": begin, "dur": end - begin, "args": args}
        events.append(span)

    def add_next(track: int, name: str, start: float, stop: float, **args: int) -> tuple[int, int]:
        """Perfetto drops spans that overlap, as rounding or a clock that is set makes them."""
        begin = max(round(start * 1e6), free[track])
        free[track] = end = max(round(stop * 1e6), begin)
        add(track, name, begin, end, **args)
        return begin, end

    to_wall = time.time() - time.perf_counter()
    for last, asked, got, ready in yields:
        if last is not None:
            add_next(0, "training step", last + to_wall, asked + to_wall)
        begin, _ = add_next(0, "wait", asked + to_wall, got + to_wall)
        events.append({"ph": "C", "pid": 1, "name": "queue", "ts": begin, "args": {"ready": ready}})
    for trace in sorted(traces, key=lambda trace: trace.ended):
        kind = "slice" if trace.rows and not trace.yields else "batch"
        begin, end = add_next(trace.worker + 1, kind, trace.started, trace.ended, rows=trace.rows)
        # Stages take turns sample by sample; the trace shows each one's total for the batch, end to end.
        for stage, seconds in trace.stages.items():
            stop = min(begin + round(seconds * 1e6), end)
            add(trace.worker + 1, names.get(stage, OTHER), begin, stop)
            begin = stop
    for track in sorted({event["tid"] for event in events if "tid" in event}):
        name = f"worker {track - 1}" if track else "trainer"
        events.append({"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": name}})
    return tuple(events)
