"""Warnings that point at the user's own line, however deep in a reader they arise."""

import os
import sys
import warnings


def warn_caller(message: str) -> None:
    """Warns from the nearest frame outside feedline."""
    package = os.path.dirname(os.path.dirname(__file__))
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
