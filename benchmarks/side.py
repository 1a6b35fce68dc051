"""The process in which one side of a comparison runs."""

import importlib
import json
import sys
from pathlib import Path

from benchmarks.harness import Options

if __name__ == "__main__":
    module, name, options, arguments, result = json.loads(sys.argv[1])
    figures = getattr(importlib.import_module(module), name)(Options(**options), **arguments)
    Path(result).write_text(json.dumps(figures))
