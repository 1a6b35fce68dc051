"""Speech of mixed rates and formats to 16 kHz in batches of 300 seconds, and 10-second segments of a long FLAC.

The recordings are generated: mono utterances of 2 to 20 seconds, equal parts FLAC, MP3 and WAV at five rates. Both
sides take durations from a manifest, and give padded tensors with lengths and texts. Lhotse has its cuts in memory,
its bucket bounds worked out ahead, and one DataLoader worker a core. It runs with its default resampler, a short sinc
filter in torch; with its sox resampler, which is as sharp as feedline's, where libsox is installed; and with soxr
itself, for which it has no setting.
"""

import ctypes.util
import itertools
import json
import shutil
import statistics
import time
import warnings
from pathlib import Path

import numpy as np

from benchmarks.harness import CORES, Options
from benchmarks.turns import compare_in_turns, count_in_turns

RATE, BATCH_SECONDS, BUCKETS = 16_000, 300, 30
RATES, SUFFIXES = (16_000, 22_050, 24_000, 44_100, 48_000), ("flac", "mp3", "wav")
FILES, ROWS = 240, 6000
LONG_RATE, LONG_MINUTES, SEGMENT_SECONDS = 44_100, 24, 10


def _voice(rate: int, seconds: int) -> np.ndarray:
    """Syllables of a gliding pitch over room noise. FLAC keeps about 60% of its bytes, as it does of read speech."""
    moments = np.arange(rate * seconds) / rate
    phase = 2 * np.pi * np.cumsum(140 + 50 * np.sin(3 * moments) + 20 * np.sin(11 * moments)) / rate
    tone = sum(np.sin(overtone * phase) / overtone for overtone in range(1, 12)) * np.sin(9 * moments).clip(0)
    return (0.15 * tone + np.random.default_rng(0).normal(0, 0.004, len(tone))).astype(np.float32)


def _corpus(options: Options) -> Path:
    import soundfile

    if (folder := Path(options.scratch, "speech")).exists():
        return folder
    shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
    partial.mkdir(parents=True)
    rng, voices, rows = np.random.default_rng(0), {rate: _voice(rate, 30) for rate in RATES}, []
    for number, (rate, suffix) in zip(range(FILES), itertools.cycle(itertools.product(RATES, SUFFIXES))):
        samples = voices[rate][rng.integers(10 * rate) :][: rng.integers(2 * rate, 20 * rate)]
        soundfile.write(partial / (name := f"{number}.{suffix}"), samples, rate)
        rows.append({"audio_filepath": str(folder / name), "duration": len(samples) / rate, "text": "some words"})
    (partial / "manifest.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) * (ROWS // FILES))
    with soundfile.SoundFile(partial / "long.flac", "w", LONG_RATE, 1) as file:
        for _ in range(2 * LONG_MINUTES):
            file.write(voices[LONG_RATE])
    return partial.rename(folder)


def _count(name: str, batches, counter: str) -> dict[str, float]:
    """`batches` gives the padded samples and their lengths."""
    totals = np.zeros(2)

    def seconds():
        for samples, lengths in batches:
            totals[:] += int(lengths.sum()), samples.numel()
            yield round(int(lengths.sum()) / RATE)

    count_in_turns(seconds(), counter, warm_up=0.5)
    print(f"{name}: {1 - totals[0] / totals[1]:.1%} padding", flush=True)
    return {}


def feedline_side(options: Options, counter: str) -> dict[str, float]:
    import feedline as fl

    rows = fl.read_jsonl(_corpus(options) / "manifest.jsonl").measure("duration").shuffle().repeat()
    speech = rows.map(fl.audio.Decode(RATE), field="audio_filepath", out="audio")
    collate = fl.pad_collate(fields={"audio": -1}, mask="mask")
    settings = {"batch_tokens": BATCH_SECONDS, "count_padding": True, "output": "torch"}
    with fl.Loader(speech, collate=collate, **settings) as loader:
        # NumPy counts a mask faster than torch does.
        batches = ((batch["audio"], np.int64(np.count_nonzero(batch["mask"].numpy()))) for batch in loader)
        return _count("feedline", batches, counter)


class _Utterances:
    """Less work than Lhotse's own speech dataset, which also validates, sorts and describes each batch."""

    def __getitem__(self, cuts):
        from lhotse.dataset.collation import collate_audio

        return *collate_audio(cuts), [cut.supervisions[0].text for cut in cuts]


def _resample_with_soxr(self, samples, *_, **__):
    import soxr

    rates = self.source_sampling_rate, self.target_sampling_rate
    return samples if rates[0] == rates[1] else soxr.resample(samples.T, *rates).T


def lhotse_side(options: Options, counter: str, resampler: str) -> dict[str, float]:
    import lhotse
    import torch
    from lhotse.audio.resampling_backend import set_current_resampling_backend
    from lhotse.dataset.sampling.dynamic_bucketing import DynamicBucketingSampler, estimate_duration_buckets

    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*eagerly read CutSet")
    if resampler == "soxr":
        lhotse.augmentation.Resample.__call__ = _resample_with_soxr
    else:
        set_current_resampling_backend(resampler)
    rows = list(map(json.loads, (_corpus(options) / "manifest.jsonl").read_text().splitlines()))
    recordings = {path: lhotse.Recording.from_file(path) for path in {row["audio_filepath"] for row in rows}}
    cuts = [recordings[row["audio_filepath"]].resample(RATE).to_cut().with_id(str(at)) for at, row in enumerate(rows)]
    for cut, row in zip(cuts, rows, strict=True):
        cut.supervisions = [lhotse.SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text=row["text"])]
    bounds = estimate_duration_buckets(cuts := lhotse.CutSet.from_cuts(cuts), BUCKETS)
    sampler = DynamicBucketingSampler(cuts, max_duration=BATCH_SECONDS, duration_bins=bounds, shuffle=True)
    loader = torch.utils.data.DataLoader(
        _Utterances(), None, sampler=sampler, num_workers=CORES, persistent_workers=True
    )
    batches = (batch[:2] for _ in itertools.count() for batch in loader)
    return _count(f"Lhotse with {resampler}", batches, counter)


def _segments(options: Options) -> None:
    import soundfile

    import feedline as fl

    path, decode = str(_corpus(options) / "long.flac"), fl.audio.Decode()

    def bare(start: int) -> np.ndarray:
        with soundfile.SoundFile(path) as file:
            file.seek(start * LONG_RATE)
            return file.read(SEGMENT_SECONDS * LONG_RATE, "float32")

    sides = {"feedline": lambda start: decode({"path": path, "start": start, "end": start + SEGMENT_SECONDS})[0]}
    sides["soundfile's seek and read"] = bare
    times: dict[str, list[float]] = {name: [] for name in sides}
    for start in np.random.default_rng(0).integers(60 * LONG_MINUTES - SEGMENT_SECONDS, size=100).tolist():
        results = []
        bare(start)  # or the first side would pay for the disk
        for name, side in list(sides.items())[:: 1 if start % 2 else -1]:
            began = time.perf_counter()
            results.append(side(start))
            times[name].append(time.perf_counter() - began)
        assert np.array_equal(*results)
    print(f"\n{SEGMENT_SECONDS} s from a {LONG_MINUTES}-minute FLAC (one thread, median of 100 in turns)")
    medians = {name: statistics.median(own) for name, own in times.items()}
    for name, median in medians.items():
        print(f"  {name:<44}  {median * 1e3:>14.2f} ms  {median / medians['feedline']:>6.2f}x")


def run(options: Options) -> None:
    _corpus(options)
    sides = {
        "feedline": (feedline_side, {}),
        "Lhotse, with its default resampler": (lhotse_side, {"resampler": "default"}),
        "Lhotse, patched to use soxr": (lhotse_side, {"resampler": "soxr"}),
    }
    if ctypes.util.find_library("sox"):
        sides["Lhotse, with its sox resampler"] = (lhotse_side, {"resampler": "sox"})
    compare_in_turns("mixed speech to 16 kHz", options, sides, "audio s/s")
    if options.wants("segments of a long FLAC"):
        _segments(options)
