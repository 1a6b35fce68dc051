"""The public face of the loader."""

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

from feedline._checks import check_int
from feedline.dataset._dataset import Dataset, UnsizedError
from feedline.dataset._location import Location
from feedline.dataset._order import pass_of
from feedline.dataset._stream_stages import STREAM_IDS
from feedline.errors import ConfigError, SampleError
from feedline.loader._info import BatchInfo
from feedline.loader._iterator import LoaderIterator
from feedline.loader._options import LoaderOptions
from feedline.loader._session import LoaderSession
from feedline.report._report import Report
from feedline.topology._accelerate import warn_if_passed_to_prepare
from feedline.topology._lightning import warn_if_lightning_read_ahead

P = ParamSpec("P")
L = TypeVar("L")


class _Sampler(NamedTuple):
    set_epoch: Callable[[int], None]


def _takes_arguments_of(
    make: Callable[P, LoaderOptions],
) -> Callable[[Callable[[L, LoaderOptions], None]], Callable[Concatenate[L, P], None]]:
    """Gives a constructor that takes options the signature of their class, for callers, `help` and type checkers."""

    def decorate(construct: Callable[[L, LoaderOptions], None]) -> Callable[Concatenate[L, P], None]:
        def init(self: L, /, *args: P.args, **kwargs: P.kwargs) -> None:
            construct(self, make(*args, **kwargs))

        declared = vars(make)["__init__"]
        declared.__qualname__ = construct.__qualname__  # the name that a `TypeError` about the arguments gives
        vars(init)["__signature__"] = inspect.signature(declared)
        return functools.update_wrapper(init, declared, assigned=["__name__", "__qualname__", "__annotations__"])

    return decorate


class Loader:
    """Yields this rank's batches. A step's rows are the same on any topology, and a state resumes on any other."""

    batch_sampler = None  # trainers that find a `sampler` look for this too

    @_takes_arguments_of(LoaderOptions)
    def __init__(self, options: LoaderOptions) -> None:
        self._adopt(LoaderSession(options))

    def _reconfigure(self, **changes: Any) -> None:
        """Starts afresh with some arguments changed."""
        self._adopt(LoaderSession(dataclasses.replace(self._session.options, **changes)))

    def _adopt(self, session: LoaderSession) -> None:
        self._session = session
        self._accumulate, self._with_info = session.options.accumulate, session.options.with_info
        weakref.finalize(self, session.close)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the position and no workers. cloudpickle lets its lambdas reach spawned trainers."""
        import cloudpickle

        return vars(self) | {"_session": cloudpickle.dumps(self._session)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        import cloudpickle

        vars(self).update(state)
        self._adopt(cloudpickle.loads(state["_session"]))

    @property
    def __class__(self) -> type:
        """`accelerator.prepare` passes over a loader, and asks it for nothing but its class."""
        warn_if_passed_to_prepare()
        return type(self)

    @__class__.setter
    def __class__(self, cls: type) -> None:
        vars(object)["__class__"].__set__(self, cls)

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
        dataset: Dataset = self._session.options.data
        return dataset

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

        It is the same on every rank, but for a stream's bookmarks. Inside a step, it is that step's start.
        """
        if after is not None and not hasattr(after, "_resumes_at"):
            raise ConfigError("after= takes the info that a loader with with_info=True yielded beside a batch")
        state = self._session.state(getattr(after, "_resumes_at", None))
        warn_if_lightning_read_ahead(self._runs_ahead_in_lightning, "give the loader steps_per_epoch=")
        return state

    def _runs_ahead_in_lightning(self) -> bool:
        schedule = self._session.schedule
        return schedule.order.size is None and not schedule.steps_per_epoch and self._session.cursor.has_moved

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Goes on from a state saved on any topology. A `StateError` leaves the loader as it was.

        A list of several ranks' states gives a stream the bookmarks of them all.
        """
        self._session.load(state)

    def locate(self, info: BatchInfo) -> list[list[Location]]:
        """Where each row of a batch is stored: a record for each sample that the row is made of.

        A record has `source`, `file` and `row`, and in a packed row `start` and `stop`.
        """
        if not isinstance(info, BatchInfo):
            raise ConfigError("locate takes the info that a loader with with_info=True yielded beside a batch")
        ids, content, order = info.ids.tolist(), self.dataset._content, self.dataset._order
        origins = getattr(info, "_origins", None) or {}
        fronts = [front for front in order.fronts(0, pass_of(0, 0)) if front.stream.has_shards]
        located = []
        for sample in ids:
            front = next((front for front in fronts if 0 <= sample - front.first_id < STREAM_IDS), None)
            if not (0 <= sample < content.size if front is None else sample in origins):
                raise ConfigError("this info names samples that the dataset lacks; ask the loader that yielded it")
            if front is None:
                located.append(list(content.locate(sample, None)))
            else:
                located.append([Location(one, source=front.name) for one in front.stream.locate_all(origins[sample])])
        return located

    def report(self) -> Report:
        """Where the time has gone so far, and what would help."""
        options = self._session.options
        stages = {node.number: node for node in self.dataset._content.walk()}
        return self._session.recorder.report(stages, workers=options.worker_count(), backend=options.chosen_backend)

    def close(self) -> None:
        """Ends the workers. The position is kept, and later use starts new ones."""
        self._session.close()
