"""Not timed: holds our augmentation against timm, torchvision, Pillow and OpenCV, and fails on a miss."""

import importlib

from benchmarks.harness import Options, Side, isolated

PARTS = {
    "pixels": "Fidelity of pixels, with fixed parameters",
    "draws": "Fidelity of draws",
    "model": "Fidelity of a pretrained model's predictions",
}


def check(options: Options, part: str) -> dict[str, float]:
    return {"misses": importlib.import_module(f"benchmarks.fidelity.{part}").count_misses(options)}


def run(options: Options) -> str | None:
    misses = 0
    for part, title in PARTS.items():
        if options.wants(title):
            print(f"\n{title}", flush=True)
            misses += isolated(Side(check, {"part": part}), options)["misses"]
    return f"fidelity: {misses} missed" if misses else None
