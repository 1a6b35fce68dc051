"""timm's reader of streamed Hugging Face datasets. Importing this imports neither timm nor torch."""

import ctypes
import io
import itertools
import math
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from feedline._checks import check_amount, check_int, check_optional_int
from feedline.compat._timm_targets import TargetRule
from feedline.dataset._dataset import Dataset
from feedline.errors import ConfigError, FeedlineError, SampleError, SourceError
from feedline.plan._keys import fold, fold_each
from feedline.plan._mesh import slice_evenly
from feedline.plan._permutation import permute, permute_each
from feedline.plan._types import Ids
from feedline.sources._hf import HfSource
from feedline.sources._huggingface._hub import find_split
from feedline.sources._tables._source import format_names
from feedline.topology._detect import detect

__all__ = ["ReaderHfids"]

_NAME_COLUMNS = ("file_name", "filename", "id", "image_id")
_DEFAULT_SHUFFLE_SIZE = 4096
_ROWS_PER_READ = 64


class ReaderHfids:
    """Streams `(PIL image, target)`, split by samples over ranks and over the workers of a torch `DataLoader`."""

    def __init__(
        self,
        name: str,
        root: str | None = None,
        split: str = "train",
        is_training: bool = False,
        batch_size: int | None = 1,
        download: bool = False,
        repeats: float = 0,
        seed: int = 42,
        class_map: Mapping[Any, int] | str | os.PathLike[str] | None = None,
        input_key: str | None = "image",
        input_img_mode: str = "RGB",
        target_key: str | None = "label",
        target_img_mode: str = "",
        shuffle_size: int | None = None,
        num_samples: int | None = None,
        trust_remote_code: bool = False,
        *,
        target_format: str | None = None,
    ) -> None:
        self.name, self.root, self.split, self.is_training, self.download = name, root, split, is_training, download
        self.batch_size, self.repeats = check_optional_int("batch_size", batch_size), check_amount("repeats", repeats)
        self.common_seed = check_int("seed", seed, least=-(2**63))
        self.shuffle_size = check_int("shuffle_size", shuffle_size) if shuffle_size else _default_shuffle_size()
        # timm's scripts pass `None` for a key that was not chosen.
        input_key = "image" if input_key is None else input_key
        target_key = "label" if target_key is None else target_key
        self.input_key, self.input_img_mode = input_key, input_img_mode
        self.target_key, self.target_img_mode = target_key, target_img_mode
        self.num_workers = 1
        self._keeps_stored_order = False

        found = find_split(name, split, None, None, {}, download=download, cache_dir=root or None)
        self._source = HfSource(found, raw=True)  # or one missing label would make floats of all
        if input_key not in self._source.names:
            raise ConfigError(f"input_key={input_key!r} is not among the columns, {format_names(self._source.names)}")
        self._targets = TargetRule(self._source, target_key, target_format, class_map, root)
        self.remap_class, self.class_to_idx = bool(class_map), self._targets.class_to_idx
        if not len(self._source):
            raise SourceError(f"the split {split!r} of {name} has no samples")
        self.num_samples = check_int("num_samples", num_samples) if num_samples else len(self._source)

        # Shared memory, so that `set_epoch` reaches workers that are already running.
        self._epoch: Any = multiprocessing.RawValue(ctypes.c_int64, 0)
        self._inherited_topology = (0, 1)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask. Only such a worker can be handed shared memory.
        spawning = multiprocessing.context.get_spawning_popen() is not None
        epoch = self._epoch if spawning else self._epoch.value
        return vars(self) | {"_epoch": epoch, "_inherited_topology": self._topology()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self._epoch, int):
            self._epoch = multiprocessing.RawValue(ctypes.c_int64, self._epoch)

    def set_epoch(self, count: int) -> None:
        self._epoch.value = check_int("epoch", count, least=0)

    def set_loader_cfg(self, num_workers: int | None = None) -> None:
        """Announces the workers, which `len` needs to know in training."""
        if num_workers is not None:
            self.num_workers = max(1, check_int("num_workers", num_workers, least=0))
        world = self._topology()[1]
        if not self.is_training and self._evaluation_batches(0, world) != self._evaluation_batches(world - 1, world):
            warnings.warn(
                f"{len(self._source)} samples give some of the {world} ranks a batch more than others, so an "
                "evaluation that reduces its metrics in each step, as older versions of timm's train.py do, will hang; "
                "reduce them after the loop, or use another batch size or number of workers",
                stacklevel=2,
            )

    def __len__(self) -> int:
        return self._quota(self.num_workers) * self.num_workers if self.is_training else len(self._own_rows())

    def __iter__(self) -> Iterator[tuple[Image.Image, Any]]:
        for ids, coming in itertools.pairwise(itertools.chain(self._reads(), [None])):
            assert ids is not None
            if coming is not None and self._source._is_remote_():
                self._source.read_ahead(coming)
            for index, row in zip(ids.tolist(), self._rows(ids), strict=True):
                try:
                    sample = _image(row[self.input_key], self.input_img_mode), self._target(row)
                except Exception as error:
                    raise self._failure(index, "decoding", error) from error
                yield sample

    def filenames(self, basename: bool = False, absolute: bool = False) -> list[Any]:
        """In stored order: the names of this rank's samples in evaluation, and of all in training."""
        column = next((name for name in _NAME_COLUMNS if name in self._source.names), None)
        if column is None:
            raise ConfigError(f"filenames() needs one of the columns {', '.join(_NAME_COLUMNS)}")
        if not self.is_training:
            self._match_names_to_batches()
        rows = range(len(self._source)) if self.is_training else self._own_rows()
        names = Dataset(self._source).select(slice(rows.start, rows.stop)).column(column) if rows else []
        return names.tolist() if isinstance(names, np.ndarray) else list(names)

    def _match_names_to_batches(self) -> None:
        """timm's scripts pair names with predictions by position, and several workers' batches come interleaved."""
        if self.num_workers == 1:
            self._keeps_stored_order = True
        elif not self._keeps_stored_order:
            warnings.warn(
                f"filenames() is in stored order, and the batches of {self.num_workers} workers are not, so names and "
                "predictions do not line up; use one worker, or call filenames() before making the loader",
                stacklevel=3,
            )

    def _evaluation_rows(self, rows: range, worker: int, workers: int) -> range:
        """A worker's part of its rank's `rows`."""
        if self._keeps_stored_order:
            return range(0) if worker else rows
        return slice_evenly(rows, worker, workers)

    def _evaluation_batches(self, rank: int, world: int) -> int:
        rows, workers = slice_evenly(range(len(self._source)), rank, world), self.num_workers
        parts = (self._evaluation_rows(rows, worker, workers) for worker in range(workers))
        return sum(-(-len(part) // (self.batch_size or 1)) for part in parts)

    def _topology(self) -> tuple[int, int]:
        found = detect()
        return found if found[1] > 1 else self._inherited_topology

    def _own_rows(self) -> range:
        return slice_evenly(range(len(self._source)), *self._topology())

    def _quota(self, workers: int) -> int:
        """What each worker yields in training: its share, rounded up to whole batches."""
        batch = self.batch_size or 1
        share = math.ceil(max(1, self.repeats) * self.num_samples / (self._topology()[1] * workers))
        return -(-share // batch) * batch

    def _reads(self) -> Iterator[Ids]:
        """This worker's ids, some at a time."""
        info = sys.modules["torch"].utils.data.get_worker_info() if "torch" in sys.modules else None
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        if not self.is_training:
            rows = self._evaluation_rows(self._own_rows(), worker, workers)
            for start in rows[::_ROWS_PER_READ]:
                yield np.arange(start, min(start + _ROWS_PER_READ, rows.stop))
            return
        # An epoch is a run of shuffled passes, of which each worker in the job takes one stretch.
        size, quota, epoch = len(self._source), self._quota(workers), self._epoch.value
        first = (self._topology()[0] * workers + worker) * quota
        for number in range(first // size, -(-(first + quota) // size)):
            order = _Shuffle(self._source, self.shuffle_size, fold(self.common_seed, epoch, number))
            positions = range(max(first - number * size, 0), min(first + quota - number * size, size))
            for start in positions[::_ROWS_PER_READ]:
                yield order.ids(np.arange(start, min(start + _ROWS_PER_READ, positions.stop)))

    def _rows(self, ids: Ids) -> Sequence[Any]:
        try:
            return self._source.read(ids, (self.input_key, *self._targets.columns))
        except FeedlineError:
            raise
        except Exception as error:
            if len(ids) == 1:
                raise self._failure(int(ids[0]), "reading", error) from error
        return [self._rows(one)[0] for one in ids.reshape(-1, 1)]

    def _failure(self, index: int, stage: str, cause: Exception) -> SampleError:
        error = SampleError(f"sample {index} ({self._source.describe(index)}) failed in {stage}: {cause}")
        error.id, error.stage = index, stage
        return error

    def _target(self, row: Mapping[str, Any]) -> Any:
        target = self._targets.stored(row)
        if self.target_img_mode or (isinstance(target, dict) and target.keys() == {"bytes", "path"}):
            return _image(target, self.target_img_mode)
        return self._targets.remapped(target)


class _Shuffle:
    """One pass: the blocks in a random order, and then the rows shuffled within each run of `window`."""

    def __init__(self, source: HfSource, window: int, key: int) -> None:
        self._size, self._key = len(source), fold(key, "rows")
        layout = source._layout_()
        sizes = np.array([self._size]) if layout is None else np.asarray(layout.block_sizes, np.int64)
        self._window = self._size if layout is None else min(window, self._size)
        blocks = permute(np.arange(len(sizes)), len(sizes), fold(key, "blocks"))
        self._ends = np.cumsum(sizes[blocks])
        self._shifts = np.cumsum(sizes)[blocks] - self._ends

    def ids(self, positions: Ids) -> Ids:
        windows, places = np.divmod(positions, self._window)
        starts = windows * self._window
        lengths = np.minimum(self._window, self._size - starts)
        rows = starts + permute_each(places, lengths, fold_each(self._key, windows))
        ids: Ids = rows + self._shifts[np.searchsorted(self._ends, rows, side="right")]
        return ids


def _image(cell: Any, mode: str) -> Image.Image:
    """The upright image, as `datasets` decodes it."""
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(data, bytes | bytearray | memoryview):
        image = Image.open(io.BytesIO(data))
        image.decodermaxblock = len(data)  # One call to the decoder, not one for each 64 KB.
    elif isinstance(cell, dict) and cell.get("path"):
        image = Image.open(cell["path"])
    else:
        raise TypeError(f"the cell holds {cell!r:.60}, not an image")
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image.convert(mode) if mode and image.mode != mode else image


def _default_shuffle_size() -> int:
    text = os.environ.get("HFIDS_SHUFFLE_SIZE") or str(_DEFAULT_SHUFFLE_SIZE)
    return check_int("HFIDS_SHUFFLE_SIZE", int(text) if text.strip().isdecimal() else text)
