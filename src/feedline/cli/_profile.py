"""`feedline profile`: runs a user's loader and prints its report."""

import argparse
import contextlib
import importlib.util
import inspect
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from feedline.cli._batch_sheet import BatchSheet
from feedline.cli._sheet import check_sheet_path
from feedline.cli._text import say
from feedline.errors import ConfigError
from feedline.loader._loader import Loader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", metavar="MODULE:FUNCTION", help="a function that returns a Loader; or FILE.py:FUNCTION"
    )
    parser.add_argument("--seconds", type=float, default=10, help="stop this long after the first batch (default: 10)")
    parser.add_argument("--batches", type=int, help="stop after this many batches, if that is sooner")
    parser.add_argument("--step-ms", type=float, default=0, help="sleep this long after each batch, as a training step")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--trace", metavar="FILE", help="save a trace that Perfetto opens")
    parser.add_argument("--sheet", metavar="OUT.png", help="also draw the first rows, with their boxes and masks")


def run(args: argparse.Namespace) -> int:
    for name, value, least in [
        ("seconds", args.seconds, 0),
        ("step-ms", args.step_ms, 0),
        ("batches", args.batches, 1),
    ]:
        if value is not None and not least <= value < math.inf:
            raise ConfigError(f"--{name} is {value}; use a number that is at least {least}")
    if args.trace and (Path(args.trace).is_dir() or not Path(args.trace).parent.is_dir()):
        raise ConfigError(f"cannot write a trace to {args.trace}; name a file in a folder that exists")
    if args.sheet:
        check_sheet_path(args.sheet)
    with _output_to_stderr() if args.json else contextlib.nullcontext(), _arguments_hidden(args.target):
        loader = _find(args.target)()
        if not isinstance(loader, Loader):
            raise ConfigError(f"{args.target} returned a {type(loader).__name__}; it must return a feedline.Loader")
        sheet = BatchSheet(loader) if args.sheet else None
        with loader:
            with contextlib.suppress(KeyboardInterrupt):  # an interrupted run still has something to tell
                _drain(loader, args.seconds, args.batches or math.inf, args.step_ms / 1000, sheet)
            report = loader.report()
    print(json.dumps(report.to_dict(), indent=2) if args.json else report)
    if args.trace:
        try:
            report.save_trace(args.trace)
        except OSError as error:
            raise ConfigError(f"cannot write a trace to {args.trace}: {error.strerror}") from error
    if sheet is not None:
        with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
            for line in sheet.write(args.sheet):
                say(line)
    return 0


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Keeps what the user's code prints, here or in a worker, out of the JSON."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@contextlib.contextmanager
def _arguments_hidden(target: str) -> Iterator[None]:
    """A script that parses its command line then gets its defaults, and not this command's arguments."""
    ours, sys.argv = sys.argv, [target.rpartition(":")[0]]
    try:
        yield
    finally:
        sys.argv = ours


def _find(target: str) -> Callable[[], object]:
    name, _, attribute = target.rpartition(":")
    if not name or not attribute:
        raise ConfigError(f"{target!r} names no function; write MODULE:FUNCTION, as in train:make_loader")
    sys.path.insert(0, os.getcwd())
    found: Any = _import_file(Path(name)) if name.endswith(".py") else _import(name)
    for part in attribute.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise ConfigError(f"{name} has no function {attribute!r}")
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise ConfigError(f"{target} must work without arguments ({error})") from error
    function: Callable[[], object] = found
    return function


def _import(name: str) -> object:
    if name.startswith(".") or os.sep in name:
        raise ConfigError(f"{name!r} is no module's name; write package.module:FUNCTION or path/to/file.py:FUNCTION")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"there is no module {name!r} in {os.getcwd()} or on the import path") from error


def _import_file(path: Path) -> object:
    if not path.is_file():
        raise ConfigError(f"{path} does not exist")
    if "." not in path.stem and path.stem not in sys.modules:
        sys.path.insert(0, str(path.absolute().parent))
        return importlib.import_module(path.stem)
    # `import` would not find train.v2.py, and would find another module for random.py, as workers must too.
    sys.path.append(str(path.absolute().parent))
    spec = importlib.util.spec_from_file_location("__profiled__", path.absolute())
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _drain(loader: Loader, seconds: float, batches: float, step: float, sheet: BatchSheet | None) -> None:
    count, deadline = 0, math.inf
    while True:
        before = count
        for batch in loader:
            if sheet is not None:
                sheet.add(batch)
            count += 1
            deadline = min(deadline, time.monotonic() + seconds)
            if count >= batches or time.monotonic() >= deadline:
                return
            if step:
                time.sleep(step)
        if count == before:
            return
