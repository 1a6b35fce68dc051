"""The loader: its options, its position, and the tasks that it keeps in flight."""

import sys

from feedline.collation import _pad
from feedline.report import _report
from feedline.schedule import _base

# Users' checkpoints may hold a pickled `pad_collate()`, report or batch info, which names these modules.
sys.modules.update({f"{__name__}._pad": _pad, f"{__name__}._report": _report, f"{__name__}._schedule": _base})
