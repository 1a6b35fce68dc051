"""Lets users' checkpoints open: the pickle of a report may name this module."""

from feedline.report._report import Report, SlowSample, StageTime

__all__ = ["Report", "SlowSample", "StageTime"]
