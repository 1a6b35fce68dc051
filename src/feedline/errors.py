"""The errors that feedline raises."""

__all__ = ["ConfigError", "FeedlineError", "NotReady", "SampleError", "SourceError", "StateError", "WorkerError"]


class FeedlineError(Exception):
    """The base of every feedline error."""


class ConfigError(FeedlineError, ValueError):
    """The arguments, or the order of operations, cannot work."""


class SourceError(FeedlineError):
    """Files are missing, unreachable or malformed as a whole. `on_error="replace"` never covers it."""


class SampleError(FeedlineError):
    """One sample failed to parse, decode or transform.

    Where a loader raises it, `id` is the sample's index in the dataset (as in `info.ids`) and `stage` names the step
    that failed.
    """

    id: int | None = None
    stage: str | None = None


class WorkerError(FeedlineError):
    """A worker could not start, died again and again on one sample, or ran past the timeout."""


class StateError(FeedlineError):
    """A saved state is damaged, or belongs to other data or settings."""


class NotReady(FeedlineError):
    """`poll()` found the next batch still loading."""
