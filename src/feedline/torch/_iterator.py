"""A DataLoader's iterator: the order in which a pass draws its seeds and indices, and loading without workers."""

import copy
import functools
import time
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe, graph_settings

from feedline.dataset._value_digest import digest
from feedline.plan._keys import fold
from feedline.report._recorder import Recorder
from feedline.torch import _state
from feedline.torch._dataset_state import ReaderState, StateKeeper
from feedline.torch._fetch import Fetcher, FetchResult, FetchSpec
from feedline.torch._internals import BaseDataLoaderIter, pin_memory, profiler_enabled
from feedline.torch._progress import IndexProgress, PassProgress, SamplerBatch, StreamProgress
from feedline.torch._randomness import Randomness, Snapshot, decode_globals
from feedline.torch._sampler_state import SamplerKeeper, SamplerState, get_sampler_state
from feedline.torch._stack import TorchStacker
from feedline.workers._generators import GlobalState, capture_globals, preserve_globals, restore_globals
from feedline.workers._inline import LocalContext


@dataclass
class PassHistory:
    """What a DataLoader knows across passes. It holds no iterator, so an abandoned one ends its workers at once."""

    recorder: Recorder = field(default_factory=Recorder)
    current: PassProgress | None = None
    loaded: dict[str, Any] | None = None  # a state that no pass has taken up yet
    unread: dict[str, Any] | None = None  # one that the newest pass has taken up, until it is asked for a batch


class Batches(BaseDataLoaderIter):  # type: ignore[misc]
    """torch's base draws the seeds. Calling it exactly as torch's own iterators do gives the same shuffles."""

    _indices: IndexProgress
    _stream: StreamProgress
    _progress: PassProgress
    _base_seed: int
    _shared_seed: int | None

    def __init__(self, loader: Any) -> None:
        self._history: PassHistory = loader._pass_history
        self._spec = FetchSpec(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            batched=loader.batch_sampler is not None,
            batch_size=loader.batch_size,
            drop_last=loader.drop_last,
            stream=isinstance(loader.dataset, IterableDataset),
            snapshot_every=loader.snapshot_every_n_steps,
        )
        self._open(loader, first=True)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Starts another pass on persistent workers."""
        self._open(loader, first=False)

    def _begin(self, loader: Any, *, resumed: bool) -> None:
        """Starts to load the pass. Readers go on from `_saved`, and a resumed stream replays what that lacks."""
        raise NotImplementedError

    def _stream_goes_on(self) -> bool:
        """Whether a resumed stream has anything left."""
        raise NotImplementedError

    def _receive(self) -> FetchResult | None:
        """The next batch, or `None` after the last. It sets `_owed` to what `PassProgress.receive` takes for it."""
        raise NotImplementedError

    def _fill(self) -> tuple[int, int]:
        """How many of the batches asked for are ready, and how many there are."""
        return 0, 0

    def _open(self, loader: Any, *, first: bool) -> None:
        history, randomness = self._history, Randomness(loader)
        state, unread, history.unread = history.loaded, history.unread, None
        # The position cannot be kept: Lightning drops such a pass on purpose, after `limit_train_batches`.
        if state is None and unread is not None and _state.is_current(unread, randomness):
            warnings.warn(
                "the loaded position went to an iterator that was dropped unread, so this loop starts a new pass; if "
                "it should finish the saved one, call load_state_dict after the earlier iter(loader)",
                stacklevel=2,
            )
        self._held: SamplerBatch | None = None
        self._owed: Any = None
        self._over = False
        self._saved: list[ReaderState | None] = _state.reader_states(loader, state, randomness)
        history.recorder.pause()
        if state is not None and state["started"]:
            with preserve_globals():
                resumed = self._resume(loader, randomness, state, first=first)
            if resumed and (not self._spec.stream or self._stream_goes_on()):
                history.current, history.loaded, history.unread = self._progress, None, state
                return
            if resumed:
                self._saved = []
            elif state["pass"] is not None:
                self._saved = self._saved if loader.persistent_workers and not self._spec.stream else []
            first = first and not loader.persistent_workers  # the saved run had no seeds left to draw for them
        history.loaded = None
        keeper = SamplerKeeper(randomness)
        # Where the saved pass is given up, these are past its shuffle, which an empty rest of it must not repeat.
        generators = randomness.generators() if state and "generators" in (state["pass"] or ()) else None
        opened = self._draw_seeds(loader, keeper, first=first)
        if self._spec.stream:
            self._progress = self._stream = StreamProgress(
                randomness, self._base_seed, opened, max(1, loader.num_workers)
            )
        else:
            indices = keeper.batches(self._sampler_iter, SamplerState())
            self._progress = self._indices = IndexProgress(keeper, self._base_seed, opened, indices)
            if state is not None and state["sampler"] is not None:
                self._held = self._indices.draw()
                keeper.warn_if_epoch_went_back(opened["epochs"])
                if self._held is None:  # some samplers' states stand at the end of a pass, not the start of the next
                    if generators:
                        randomness.set_generators(generators)
                    self._open(loader, first=not loader.num_workers)
                    return
        history.current = self._progress
        self._begin(loader, resumed=False)

    def _draw_seeds(self, loader: Any, keeper: SamplerKeeper, *, first: bool) -> Snapshot:
        """Returns the randomness from which the pass can be replayed."""
        opened = keeper.note_origin()
        if not first:
            super()._reset(loader)
            return opened
        super().__init__(loader)
        if loader.num_workers:
            # torch opens the sampler a second time, and draws a second DataPipe seed that its workers never see.
            shared_seed = self._shared_seed
            opened = opened if self._spec.stream else keeper.note_origin()
            super()._reset(loader, True)
            self._shared_seed = shared_seed
        return opened

    def _set_up_base(self, loader: Any, randomness: Randomness) -> None:
        """torch's constructor also draws seeds and opens the sampler, which the saved run did not do here."""
        now, empty = randomness.capture(), copy.copy(loader)
        vars(empty)["sampler" if loader.batch_sampler is None else "batch_sampler"] = ()
        super().__init__(empty)
        self._index_sampler = loader._index_sampler
        randomness.restore(now)

    def _resume(self, loader: Any, randomness: Randomness, state: dict[str, Any], *, first: bool) -> bool:
        """Takes up the saved pass, unless no index of it is left or the caller has set another epoch."""
        position, keeper = get_sampler_state(state), SamplerKeeper(randomness)
        ended = state["pass"] is not None and _state.has_ended(loader, state["pass"])
        if not _state.is_current(state, randomness) or keeper.has_other_epoch(position, ended=ended):
            passed = 0 if state["pass"] is None else sum(state["pass"]["batches"])
            keeper.leave(position, passed, ended=state["between"] is not None)
            if first:
                self._set_up_base(loader, randomness)
            return False
        randomness.restore(state["pass"]["opened"])
        self._draw_seeds(loader, keeper, first=True)
        self._checkable = _state.same_rank(loader, randomness, state)
        if self._spec.stream:
            self._progress = self._stream = StreamProgress.resume(randomness, state)
            self._base_seed = self._stream.seed
        else:
            rest = IndexProgress.resume(randomness, state, position, same_rank=self._checkable, ended=ended)
            if rest is None:
                return False
            self._indices, self._held = rest
            self._progress = self._indices
            # The saved seed would make the workers repeat the random draws with which the pass began.
            self._base_seed = fold(self._indices.seed, self._held[0], digest(self._held[1])) >> 2
        self._num_yielded = sum(state["pass"]["batches"])
        self._begin(loader, resumed=True)
        return True

    def _draw(self) -> SamplerBatch | None:
        held, self._held = self._held, None
        return held or self._indices.draw()

    def _check_replay(self, reader: int, found: int | None) -> None:
        saved = (self._saved and self._saved[reader]) or ReaderState()
        expected = saved.next_digest if saved.batches else self._stream.digests[reader]
        if self._checkable and self._stream.batches[reader] > saved.batches and expected not in (None, found):
            warnings.warn(
                "the IterableDataset began differently from the pass that was saved, so unless only its augmentation "
                "is random, the resumed pass repeats or omits samples; seed it from an epoch that set_epoch sets",
                stacklevel=2,
            )

    def _settle(self) -> None:
        owed, self._owed = self._owed, None
        self._progress.receive(owed)

    def __next__(self) -> Any:
        if self._over:
            raise StopIteration
        asked, self._history.unread = time.perf_counter(), None
        ready, queued = self._fill()
        if self._owed is not None:
            self._settle()  # a batch that failed counts only once the caller has chosen to go past it
        if profiler_enabled():
            with torch.autograd.profiler.record_function(self._profile_name):
                loaded = self._receive()
        else:
            loaded = self._receive()
        if loaded is None:
            self._over = self._progress.finished = True
            raise StopIteration
        self._settle()
        self._num_yielded += 1
        promised = self._IterableDataset_len_called
        if promised is not None and self._num_yielded > promised:
            warnings.warn(
                f"Length of IterableDataset {self._dataset} was reported to be {promised}, but it has given "
                f"{self._num_yielded} batches; with workers, each must take its own share (see get_worker_info)",
                stacklevel=2,
            )
        recorder = self._history.recorder
        recorder.task(loaded.trace)
        recorder.batch(asked, time.perf_counter(), ready, queued)
        return loaded.batch


class InlineBatches(Batches):
    """Loads each batch in the caller's thread, when it is asked for."""

    _keeper: StateKeeper | None = None
    _loaded_generators: GlobalState | None = None

    def _begin(self, loader: Any, *, resumed: bool) -> None:
        if loader.timeout:
            # The kind of error that torch raises.
            raise AssertionError(f"timeout={loader.timeout} needs workers; use num_workers > 0, or timeout=0")
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)
        self._context = LocalContext(0)
        keeper = self._keeper = self._keeper or StateKeeper(self._spec.dataset, self._spec.snapshot_every)
        (saved,) = self._saved or [None]
        items = keeper.open(saved, self._spec.batch_size) if self._spec.stream else None
        stacker = TorchStacker(self._context.empty, in_worker=False)
        self._fetcher = Fetcher(self._spec, items, self._context, stacker, watched=False)
        self._peeked: list[FetchResult | Exception] = []
        if keeper.last is not None:
            counts = self._stream.batches
            self._stream.reader_states = functools.partial(_states_now, keeper, self._fetcher, counts, counts[0])
        if resumed and self._spec.stream:
            self._catch_up(keeper, saved)

    def _catch_up(self, keeper: StateKeeper, saved: ReaderState | None) -> None:
        stream, restored = self._stream, saved is not None and saved.stage != "start"
        if stream.first_draw is not None and not keeper.loaded_generators:
            if saved is None:
                stream.randomness.restore(stream.first_draw)
            else:  # the dataset's epoch is its state's to set
                restore_globals(decode_globals(stream.first_draw["globals"]))
        self._check_replay(0, self._fetcher.catch_up(saved, stream.batches[0]))
        if restored:
            self._peek()  # a generator draws its order only now, and must draw the saved one
        if keeper.loaded_generators:
            self._loaded_generators = capture_globals()

    def _stream_goes_on(self) -> bool:
        if self._loaded_generators is not None:
            restore_globals(self._loaded_generators)
        if not self._peeked:
            self._peek()
        return bool(self._peeked)

    def _peek(self) -> None:
        try:
            loaded = self._fetcher.fetch(None)
        except Exception as error:
            self._peeked.append(error)
        else:
            self._peeked += [loaded] if loaded else []

    def _receive(self) -> FetchResult | None:
        if self._spec.stream:
            loaded = self._receive_from_stream()
        elif (draw := self._draw()) is None:
            return None
        else:
            self._owed = draw
            loaded = self._fetcher.fetch(draw[1])
        self._context.buffers.end_task()
        if self._pin_memory and loaded is not None:
            return loaded._replace(batch=pin_memory(loaded.batch, self._pin_memory_device))
        return loaded

    def _receive_from_stream(self) -> FetchResult | None:
        stream = self._stream
        if stream.first_draw is None:
            stream.first_draw = stream.randomness.capture()
        self._owed = 0
        loaded = self._peeked.pop() if self._peeked else self._fetcher.fetch(None)
        if isinstance(loaded, Exception):
            raise loaded
        if loaded is not None and stream.digests[0] is None:
            stream.digests[0] = loaded.digest
            if self._keeper and self._keeper.last:  # learns whether the state moves, before it can come full circle
                self._keeper.snapshot(stream.batches[0] + 1, ended=self._fetcher.ended)
        return loaded


def _states_now(keeper: StateKeeper, fetcher: Fetcher, batches: list[int], first: int) -> list[ReaderState | None]:
    """Without workers nothing is read ahead, but for the first batch of a resumed pass. So no batch pays for a copy."""
    return [keeper.last if batches[0] == first else keeper.snapshot(batches[0], ended=fetcher.ended)]
