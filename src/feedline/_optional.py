"""Imports of optional dependencies."""

import importlib
from typing import Any

from feedline.errors import ConfigError


def require(module: str, purpose: str, *, extra: str | None = None, package: str | None = None) -> Any:
    """Imports `module`, or says how to install it: through feedline's `extra`, or else as `package`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        root = module.partition(".")[0]
        if (error.name or root).partition(".")[0] != root:
            raise
        remedy = f"run `pip install {package or root}`"
        if extra:
            remedy += f', or `pip install ".[{extra}]"` in a clone of feedline'
        raise ConfigError(f"{purpose} needs {root}, which is not installed; {remedy}") from error
