"""Lets users' checkpoints open: the pickle of a `pad_collate()` may name this module."""

from feedline.collation._pad import PadCollate

__all__ = ["PadCollate"]
