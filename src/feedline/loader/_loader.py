"""The public face of the loader."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from feedline._checks import check_int
from feedline.dataset._dataset import Dataset, UnsizedError
from feedline.errors import ConfigError, SampleError
from feedline.loader._iterator import LoaderIterator
from feedline.loader._options import LoaderOptions
from feedline.loader._session import BatchInfo, LoaderSession
from feedline.report._report import Report
from feedline.sources._sequence import from_sequence


class _Sampler(NamedTuple):
    set_epoch: Callable[[int], None]


class Loader:
    """Yields this rank's batches. A step's rows are the same on any topology, and a state resumes on any other."""

    batch_sampler = None  # trainers that find a `sampler` look for this too

    def __init__(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
        global_batch_tokens: int | None = None,
        accumulate: int = 1,
        seed: int = 0,
        tail: str = "keep",
        steps_per_epoch: int | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        with_info: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: Any = None,
        split_by: str | Sequence[str] | Mapping[Any, str | Sequence[str]] | None = None,
        workers: int | None = None,
        backend: str = "auto",
        prefetch: int | None = None,
        timeout: float | None = 600,
        worker_init: Callable[[int], object] | None = None,
        seed_globals: bool | None = None,
        on_error: str = "raise",
        max_errors: int = 100,
        output: str = "numpy",
        device: Any = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "data")}
        self._arguments: Any = arguments | {"dataset": from_sequence(data)}
        self._reconfigure()

    def _reconfigure(self, **changes: Any) -> None:
        """Starts afresh with some arguments changed."""
        self._arguments |= changes
        self._adopt(LoaderSession(LoaderOptions(**self._arguments)))

    def _adopt(self, session: LoaderSession) -> None:
        self._session = session
        self._accumulate, self._with_info = session.options.accumulate, session.options.with_info
        weakref.finalize(self, session.close)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the position and no workers. cloudpickle lets its lambdas reach spawned trainers."""
        import cloudpickle

        return vars(self) | {"_session": cloudpickle.dumps((self._session, self._arguments)), "_arguments": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        import cloudpickle

        vars(self).update(state)
        session, self._arguments = cloudpickle.loads(state["_session"])
        self._adopt(session)

    def __iter__(self) -> LoaderIterator:
        self._session.warn()
        return LoaderIterator(self._session, self)

    def __aiter__(self) -> LoaderIterator:
        return iter(self)

    def __len__(self) -> int:
        """The yields in a whole epoch, which are the same on every rank."""
        self._session.warn()
        steps = self._session.length()
        if steps is None:
            raise UnsizedError("a loader over endless data or a stream has no length; give it steps_per_epoch=")
        return steps * self._accumulate

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        cursor = self._session.cursor
        return f"<feedline.Loader at epoch {cursor.epoch}, step {cursor.step} of {self.dataset._order.recipe()}>"

    @property
    def dataset(self) -> Dataset:
        return self._session.options.dataset

    @property
    def batch_size(self) -> int | None:
        """The most rows in one yield; `None` under a token budget."""
        options = self._session.options
        if options.global_batch_size is None:
            return options.batch_size
        return -(-options.global_batch_size // (options.shard_spec().ranks * options.accumulate))

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._session.cursor.epoch

    @property
    def errors(self) -> list[SampleError]:
        """The most recent failures that `on_error="replace"` covered on this rank."""
        return self._session.errors

    @property
    def sampler(self) -> _Sampler:
        """For code that calls `loader.sampler.set_epoch`."""
        return _Sampler(lambda epoch: self._session.announce_epoch(check_int("epoch", epoch, least=0)))

    def set_epoch(self, epoch: int) -> None:
        """Jumps to the start of an epoch. Naming the current one changes nothing."""
        self._session.set_epoch(check_int("epoch", epoch, least=0))

    def skip(self, steps: int) -> None:
        """Goes past some steps without loading them, into later epochs if need be."""
        self._session.skip(check_int("steps", steps, least=0))

    def batch_at(self, epoch: int, step: int) -> Any:
        """What this rank yields at a step (with `accumulate`, a list of the yields). The position stays as it is."""
        self._session.settle()
        epoch, step = check_int("epoch", epoch, least=0), check_int("step", step, least=0)
        steps = self._session.schedule.length(epoch)
        if steps is not None and step >= steps:
            raise ConfigError(f"step={step} is out of range: an epoch has {steps} steps")
        values = self._session.step_at(epoch, step)
        return values if self._accumulate > 1 else values[0]

    def state_dict(self, *, after: BatchInfo | None = None) -> dict[str, Any]:
        """The position after the last batch received, or after the batch whose info is `after`.

        It is the same on every rank. Inside a step, it is that step's start.
        """
        if after is not None and not hasattr(after, "_resumes_at"):
            raise ConfigError("after= takes the info that a loader with with_info=True yielded beside a batch")
        return self._session.state(getattr(after, "_resumes_at", None))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a state saved on any topology. A `StateError` leaves the loader as it was."""
        self._session.load(state)

    def report(self) -> Report:
        """Where the time has gone so far, and what would help."""
        options = self._session.options
        stages = {node.number: node for node in self.dataset._content.walk()}
        return self._session.recorder.report(stages, workers=options.worker_count(), backend=options.backend)

    def close(self) -> None:
        """Ends the workers. The position is kept, and later use starts new ones."""
        self._session.close()
