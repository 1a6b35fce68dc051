"""Runs benchmarks: each `bench_<name>.py` has a `run(options)`, which may return a failure to report at the end."""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

from benchmarks import earlier
from benchmarks.harness import OFFLINE, Options

NAMES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Compares feedline with its peers.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--images", metavar="DIR", help="a folder of JPEG photos (default: generated ones)")
    parser.add_argument("--seconds", type=float, default=4, help="timed seconds for each side and round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", metavar="TEXT", help="only the comparisons whose title holds this text")
    parser.add_argument("--scratch", metavar="DIR", help="keep generated data here between runs")
    parser.add_argument("--against", metavar="COMMIT", help="also run this commit, in crops, png, memory and in_flight")
    parser.add_argument("--tokenizer", metavar="DIR", help="the files of a tokenizer, such as GPT-2's, for text")
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory(prefix="feedline-bench-") as temporary:
        scratch = os.path.abspath(args.scratch or temporary)
        os.makedirs(scratch, exist_ok=True)
        os.environ.update(OFFLINE, FEEDLINE_CACHE=os.path.join(temporary, "cache"))
        images, against = args.images and os.path.abspath(args.images), args.against and earlier.build(args.against)
        tokenizer = args.tokenizer and os.path.abspath(args.tokenizer)
        options = Options(images, args.seconds, args.rounds, scratch, args.only, against, tokenizer)
        results = [importlib.import_module(f"benchmarks.bench_{name}").run(options) for name in args.names or NAMES]
    if failures := [result for result in results if result]:
        raise SystemExit("\n".join(failures))
