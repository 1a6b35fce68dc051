"""Parses the command line and hands over to one module for each command."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from feedline.errors import FeedlineError

# The module `_<command>` has `add_arguments(parser)` and `run(args) -> exit status`.
_COMMANDS = {
    "demo": "kill two ranks mid-epoch, resume on three, and check every pixel",
    "inspect": "show a dataset's format, size, fields and first rows",
    "index": "build a dataset's indexes ahead of training",
    "check": "list every sample that cannot be read",
    "cache": "show the cache's size, or clear it",
    "profile": "run a loader and say what is slow",
    "doctor": "describe the launcher, CPUs, cache, decoders and GPU, with remedies",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="feedline", description="Loads training data for one GPU or a cluster.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:
            module = importlib.import_module(f"feedline.cli._{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(words)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"feedline: warning: {message}", file=sys.stderr)
            return int(args.run(args))
    except FeedlineError as error:
        print(f"feedline: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`; Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
