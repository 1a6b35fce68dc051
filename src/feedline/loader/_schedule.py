"""Lets users' checkpoints open: the pickle of a batch's info may name this module."""

from feedline.schedule._base import Cursor

__all__ = ["Cursor"]
