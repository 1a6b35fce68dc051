"""Takes and restores the `state_dict` of a sampler and of its iterator."""

import contextlib
import copy
import itertools
import operator
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from types import GeneratorType
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler

from feedline.compat._resumable import ResumableSampler
from feedline.dataset._iterators import onward
from feedline.dataset._value_digest import digest
from feedline.errors import StateError
from feedline.torch._pass_start import LONG_PASS, START_KEY, PassStart, find_order_parts, make_undo
from feedline.torch._randomness import Randomness, Snapshot
from feedline.torch._values import has_state, is_same

ITERATOR_KEY = "sampler_iterator"
OTHER_SAMPLER = "the state was saved with another kind of sampler or `generator`; build the loader as it was then"
_END = object()


class SamplerState(NamedTuple):
    """Unless it holds a position, a resume loads it and draws the pass again, which shows whether that repeats.

    An origin may still be that of the pass before, since a generator begins lazily. So a second try goes without it.
    """

    own: Any = None
    iterator: Any = None
    is_origin: bool = False  # whether the batches of the saved pass follow it
    start: PassStart | None = None  # from which a position is best reached again

    def holds_position(self) -> bool:
        return self.own is not None and not self.is_origin

    def as_entries(self) -> dict[str, Any]:
        """For a stored state. The second key marks an origin."""
        entries = {"sampler": self.own} | ({ITERATOR_KEY: self.iterator} if self.is_origin else {})
        return entries | ({START_KEY: self.start._asdict()} if self.start else {})


def get_sampler_state(entries: Mapping[str, Any]) -> SamplerState:
    start = PassStart(**entries[START_KEY]) if START_KEY in entries else None
    return SamplerState(entries["sampler"], entries.get(ITERATOR_KEY), ITERATOR_KEY in entries, start)


def drop_foreign_iterator(entries: dict[str, Any]) -> None:
    """For another rank's state, whose iterator may hold that rank's indices."""
    if ITERATOR_KEY in entries:
        entries[ITERATOR_KEY] = None


def _copy_state(part: Any) -> Any:
    if isinstance(part, ResumableSampler):
        return part.state_dict()
    try:
        return copy.deepcopy(part.state_dict())
    except Exception:  # torch never calls it, so its failure must not stop a pass
        return None


class SamplerKeeper:
    """Opens the passes of `source`: the loader's outermost sampler, or the one inside a plain `BatchSampler`.

    Any other wrapper may read ahead, which would put its sampler's state past the batch that it has given.
    """

    def __init__(self, randomness: Randomness) -> None:
        self.randomness = randomness
        self._outermost = outermost = randomness.samplers[0]
        self.source = outermost.sampler if type(outermost) is BatchSampler else outermost
        self.has_own = has_state(self.source)
        self._iterator: Any = None  # the newest, if it has a state apart from the sampler's
        self._before: Any = None  # the sampler's own state just before `iter`
        self._origin = SamplerState()  # of the newest pass
        self._replays = False  # whether the origin stands for every batch
        self._early: list[Any] | None = None  # the own states after its first two, until they are compared
        self._newest: Any = None  # the own state as drawing has left it
        self._seeks = isinstance(self.source, ResumableSampler) or hasattr(self.source, "_restores_its_pass")
        self._start: PassStart | None = None  # of the newest pass, while it is of use
        self._order_parts: list[Any] = []  # of the own state early in that pass
        self._undrawn: Snapshot | None = None  # the generators before its first batch, until that has come

    def take_own(self) -> Any:
        return _copy_state(self.source) if self.has_own else None

    def take(self) -> SamplerState:
        """Between passes."""
        iterator = None if self._iterator is None else _copy_state(self._iterator)
        return SamplerState(self.take_own(), iterator, is_origin=iterator is not None)

    def take_after_batch(self, keys: Any) -> SamplerState:
        """For what the outermost sampler has just given."""
        return self.take_after_items((keys,) if self.source is self._outermost else keys)

    def take_after_items(self, items: Sequence[Any]) -> SamplerState:
        own = self._newest = self.take_own()
        if self._replays:
            return self._origin
        if self._early is not None:
            self._early.append(own)
            if len(self._early) == 2:
                early, self._early = self._early, None
                if own is not None and is_same(*early):  # such as an epoch or a seed alone
                    self._replays = self._origin.is_origin
                    self._warn_if_taken_for_position()
        if self._replays:
            return self._origin
        if self._start is None or own is None:
            return SamplerState(own)
        start = self._start = PassStart(self._start.own, self._start.items + len(items), digest(items[-1]))
        if self._undrawn is not None:
            # A first batch keeps its start in any case: it cannot yet show that the state holds a position.
            self._keep_if_shuffled(start, own, self._undrawn)
        elif start.items - len(items) < LONG_PASS <= start.items and not is_same(
            find_order_parts(own), self._order_parts
        ):
            self._start = None  # its state follows its draws, so loading that does as well, and much sooner
        return SamplerState(own, start=start)

    def _keep_if_shuffled(self, start: PassStart, own: Any, undrawn: Snapshot) -> None:
        """Keeps it if the order may come from a generator. A pass without a length may be too long to draw again."""
        self._order_parts, self._undrawn = find_order_parts(own), None
        has_generator = self._order_parts or isinstance(getattr(self.source, "generator", None), torch.Generator)
        is_shuffled = has_generator or self.randomness.capture() != undrawn
        self._start = start if is_shuffled and isinstance(self.source, Sized) else None

    def retrace(
        self, state: SamplerState, first_draw: Snapshot, opened: Snapshot | None = None
    ) -> Iterator[Any] | None:
        """The source's items after a position, if drawing its pass again leads to the very state that was saved.

        `opened` is for an outermost sampler, which torch opens some time before the first draw.
        """
        if (start := state.start) is None:
            return None
        undo = make_undo(self.source)
        randomness, at_iter = self.randomness, opened if opened and self.source is self._outermost else first_draw
        with contextlib.suppress(Exception):  # a sampler need not load the state that it had before its first pass
            self.load_own(SamplerState(start.own))
            randomness.restore(at_iter)
            self._before = start.own
            items = self._go_on(iter(self.source), SamplerState())
            if at_iter is not first_draw:
                randomness.restore(first_draw)
            last = next(itertools.islice(items, start.items - 1, None))
            if start.digest in (None, digest(last)):
                self._keep_if_shuffled(start, state.own, first_draw)
                self._early = [state.own]
                if start.digest is None or is_same(self.take_own(), state.own):  # another rank's may name that rank
                    return items
                if next(items, _END) is _END and is_same(self.take_own(), state.own):  # a short batch had read on
                    return iter(())
        undo()
        return None

    def _warn_if_taken_for_position(self) -> None:
        if self._origin.holds_position():
            warnings.warn(
                f"the state of {type(self.source).__name__} does not change from batch to batch, so the resumed pass "
                "may repeat samples; add its position to its state_dict",
                stacklevel=2,
            )

    def note_end(self) -> None:
        self._newest = self.take_own()

    def warn_if_changed(self) -> None:
        """A saved pass has the sampler's state as of a draw, which lacks what the caller has done to it since."""
        if self._newest is None or is_same(own := self.take_own(), self._newest):
            return
        if is_same(own, self.take_own()):  # or it cannot be compared
            warnings.warn(
                f"the state of {type(self.source).__name__} has changed since it gave its last batch, and a resume "
                "will lack that change, so it may repeat samples; let the sampler count its position in __iter__, or "
                "save between passes",
                stacklevel=5,
            )

    def warn_if_epoch_went_back(self, wanted: list[int]) -> None:
        """Follows the first draw after a load."""
        if self.randomness.epochs() < wanted:
            warnings.warn(
                f"the state of {type(self.source).__name__} undid set_epoch as the pass began, so this pass has the "
                "saved epoch's order; let its load_state_dict set the epoch at once",
                stacklevel=2,
            )

    def has_other_epoch(self, state: SamplerState, *, ended: bool) -> bool:
        """Whether `set_epoch` has changed a loaded state, in a sampler whose epoch only its state shows.

        It may clear a position even for the same epoch. So until the pass has `ended`, only an "epoch" entry counts.
        """
        if not hasattr(self.source, "set_epoch") or hasattr(self.source, "epoch"):
            return False
        own = self.take_own()
        self.load_own(state)  # it may not show a loaded state as it was saved
        states = [own, self.take_own()]
        if all(isinstance(one, Mapping) and "epoch" in one for one in states):
            states = [one["epoch"] for one in states]
        elif not (state.is_origin or ended):
            return False
        if is_same(*states):
            return False
        self.load_own(SamplerState(own))
        return True

    def load_at(
        self, state: SamplerState, opened: Snapshot, first_draw: Snapshot | None, *, ended: bool
    ) -> list[bool] | None:
        """Loads a state into its pass. Says which generators it holds, and are not to be set back to `first_draw`.

        A sampler that shuffles anew and skips to its position needs them set back even so. It shows itself by
        bringing them to where its state has them, with its first index. If it has an index left after the last
        batch, its state stands at the start of the next pass, and the result is None.
        """
        randomness = self.randomness

        def load() -> list[str]:
            randomness.restore(opened)
            self.load_own(state)
            return randomness.generators()

        loaded = load()
        held = list(map(operator.ne, loaded, opened["generators"]))
        if not any(held) or first_draw is None or not state.holds_position():
            return held

        def is_back() -> bool:
            return all(itertools.compress(map(operator.eq, randomness.generators(), loaded), held))

        randomness.restore(first_draw)
        trials = [is_back() for _ in itertools.islice(SamplerKeeper(randomness).open(state), 2)]
        shuffles_anew = is_back() and all(trials)
        if shuffles_anew and ended and trials:
            self.load_own(state)
            return None
        load()
        return [False] * len(held) if shuffles_anew else held

    def load_own(self, state: SamplerState) -> None:
        if state.own is not None:
            self.source.load_state_dict(copy.deepcopy(state.own))

    def note_origin(self) -> Snapshot:
        """Comes just before `iter` of the outermost sampler, which may change its state and draw from generators."""
        self._before = self.take_own()
        return self.randomness.capture()

    def open(self, state: SamplerState) -> Iterator[Any]:
        """The source's items after `state`, whose own part is loaded already."""
        self._before = self.take_own()
        self._note_undrawn()
        return self._go_on(iter(self.source), state)

    def _note_undrawn(self) -> None:
        self._undrawn = self.randomness.capture() if self.has_own and not self._seeks else None

    def batch(self, items: Iterator[Any]) -> Iterator[Any]:
        """What the outermost sampler makes of the source's items."""
        outermost = self._outermost
        if outermost is not self.source:
            items = iter(BatchSampler(items, outermost.batch_size, outermost.drop_last))
        return items

    def batches(self, opened: Iterator[Any], state: SamplerState) -> Iterator[Any]:
        """Takes the place of `opened`, an unread iterator of the outermost sampler. Nothing is done before a `next`."""

        def begin() -> Iterator[Iterable[Any]]:
            if self._outermost is self.source:
                self._note_undrawn()
                yield self._go_on(opened, state)
            else:
                yield self.batch(self.open(state))

        return itertools.chain.from_iterable(begin())

    def _go_on(self, iterator: Any, state: SamplerState) -> Iterator[Any]:
        self._iterator = iterator if iterator is not self.source and has_state(iterator) else None
        if iterator is self.source:
            self.load_own(state)  # its `__iter__` may have rewound it
        if state.iterator is not None:
            if self._iterator is None:
                raise StateError(OTHER_SAMPLER)
            iterator.load_state_dict(copy.deepcopy(state.iterator))
        own = self._before if state.own is None else state.own
        opened = None if self._iterator is None or state.holds_position() else _copy_state(iterator)
        self._origin = SamplerState(own, opened, not state.holds_position() and (own is not None or opened is not None))
        self._replays = state.is_origin or opened is not None or not self.has_own
        self._early = []
        is_new = state.own is None and own is not None
        self._start = PassStart(own) if is_new and not self._seeks else None
        return iterator if isinstance(iterator, GeneratorType) else onward(iterator)

    def leave(self, state: SamplerState, passed: int = 0, *, ended: bool = True) -> None:
        """Gives up a saved pass. Later ones may need what it did to the sampler, as to a generator."""
        if not state.is_origin:
            return
        now, own = self.randomness.capture(), self.take_own()
        deque(itertools.islice(self.batches(iter(self._outermost), state), passed + ended), maxlen=0)
        if not passed:
            self.load_own(SamplerState(own))  # or a sampler that counts its passes would count this one
        self.randomness.restore(now)
