"""`sizes`: finds where each sample's picture is stored, and keeps what the headers there say."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.dataset._content import Content
from feedline.dataset._dataset import Dataset
from feedline.dataset._joined import Concatenated, Zipped
from feedline.dataset._lengths import Measured, resolve_ids
from feedline.dataset._map import MapEach, MapMany
from feedline.dataset._order import Stored, pass_of
from feedline.dataset._read import Read
from feedline.dataset._request import Request
from feedline.dataset._runner import StageRunner
from feedline.dataset._scan_cache import cached_scan
from feedline.dataset._scan_job import run_scan
from feedline.dataset._stream import Stream
from feedline.dataset._subset import Subset
from feedline.errors import ConfigError, SampleError
from feedline.image import _arguments as check
from feedline.image._batch import Size
from feedline.image._decode import Decode
from feedline.image._file_parts import measure_parts
from feedline.image._headers import measure_image
from feedline.image._inputs import is_image_list
from feedline.image._joint import Joint
from feedline.image._named_files import NamedFiles, PathReader, PlainPaths, get_path
from feedline.image._size_job import NAMES_A_FILE, SizeJob, SizeStage, fetch_values
from feedline.plan._types import Ids
from feedline.workers._context import current
from feedline.workers._generators import preserve_globals
from feedline.workers.serialization._pillow_plugins import plugin_suffixes

_RULES = 1  # by which sizes are found; it is part of their cache key
_NAMED = 3  # unreadable pictures in a warning
_PATHS_AT_ONCE = 1024


def sizes(ds: Dataset | Sequence[Any], *, field: str | int | None = "image", orient: bool = True) -> NDArray[np.int64]:
    """The upright height and width of each sample's picture, from its headers, as an (n, 2) array.

    The rows are in stored order, as `group_by` takes them, and are cached for that version of the files. The field
    holds a path, a URL, or anything that `Decode` takes; if a `Decode` or `Joint` is mapped over it, the sizes are
    those of its input. An unreadable picture gets (0, 0), and a warning.

    Inside a function of your own, `ds` may be a list of pictures, such as those of one conversation.
    """
    orient = check.switch("orient", orient)
    if not isinstance(ds, Dataset):
        return _measure_list(ds, orient)
    if isinstance(ds._order, Stream):
        raise ConfigError("sizes needs random access, which a stream lacks; read the files without stream=True")
    if not isinstance(field, str | int | None):
        raise ConfigError(f"field={field!r} must name one field, or be None if each sample is a picture")
    found, causes = np.zeros((ds._content.size, 2), np.int64), list[str]()
    every = np.arange(len(found))
    for place, rows in _trace(_Pictures(ds._content, every, field, orient), every) if len(found) else ():
        ids, inverse = np.unique(place.ids, return_inverse=True)
        found[rows] = _measure(place._replace(ids=ids), causes)[inverse]
    if count := int((found[:, 0] == 0).sum()):
        examples = "".join(f"\n  {cause}" for cause in causes)
        if count == len(found):
            raise ConfigError(f"none of the {count:,} samples has a readable picture in field={field!r}:{examples}")
        warnings.warn(
            f"{count:,} of {len(found):,} pictures cannot be read, and get the size (0, 0); leave them out with "
            f'ds.select(sizes[:, 0] > 0), or pass on_error="replace" to the loader. Among them:{examples}',
            stacklevel=2,
        )
    return found


class _Pictures(NamedTuple):
    """Where some pictures are. With a `reader`, the field holds their paths; with `is_input`, what a decoder takes."""

    content: Content
    ids: Ids
    field: Any
    orient: bool
    reader: PathReader | None = None
    is_input: bool = False


def _trace(place: _Pictures, rows: Ids) -> Iterator[tuple[_Pictures, Ids]]:
    """The nodes that store or make the field, each with its entries of `rows`."""
    if isinstance(place.content, Subset | Concatenated):
        for holder, ids, own in resolve_ids(place.content, place.ids, rows):
            yield from _trace(place._replace(content=holder, ids=ids), own)
    elif (below := _look_below(place)) is not None:
        yield from _trace(below, rows)
    elif place.content.is_random:
        raise ConfigError(
            f"field={place.field!r} comes out of a random transform, so its sizes may change every pass; "
            "call sizes on the dataset as it is before that transform"
        )
    else:
        yield place, rows


def _look_below(place: _Pictures) -> _Pictures | None:
    """The same pictures one node further down, unless this node may change them."""
    node, field = place.content, place.field
    if isinstance(node, Zipped):
        name, _, inner = (field, "", "") if field in node.names else str(field).partition(".")
        if name not in node.names:
            return None
        return place._replace(content=node.children[node.names.index(name)], field=inner or None)
    if not isinstance(node, Measured | MapEach | MapMany):
        return None
    below = place._replace(content=node.children[0])
    if isinstance(node, Measured):
        return below
    # A subclass of `Joint`, `Decode` or `ReadFile` may do more to the picture, so it is run.
    if type(node.fn) is Joint and node.out is None:
        if field not in (node.fn._image, *node.fn._images, *node.fn._masks):
            return below
        return _look_below_decoder(below, node.fn._decode)
    if node.out == field and type(node.fn) is Decode:
        return _look_below_decoder(below._replace(field=node.field), node.fn)
    if node.out == field and "_find_" in vars(type(node.fn)) and place.reader is None:
        return below._replace(field=node.field, reader=node.fn)
    names_others = isinstance(node.out, str) and isinstance(field, str)
    return below if names_others and node.out not in (field, field.partition(".")[0]) else None


def _look_below_decoder(below: _Pictures, decode: Decode) -> _Pictures | None:
    """Only below the last one, since an earlier one's results are what that one chooses its bucket by."""
    return None if below.is_input else below._replace(orient=below.orient and decode._decoder_.orient, is_input=True)


def _measure(place: _Pictures, causes: list[str]) -> Ids:
    """For sorted ids without repeats. It adds to `causes` why the first few unreadable pictures are so."""
    node, ids, field, orient, reader, _ = place
    content = node if len(ids) == node.size else Subset(node, ids)
    if reader is not None:
        found = np.full((len(ids), 2), NAMES_A_FILE)
    elif isinstance(node, Read) and node._hooks._version_(node.source) is not None:
        cache_key = repr((_RULES, field, orient, sorted(plugin_suffixes())))
        found = np.array(cached_scan(SizeJob(content, field, orient), "auto", cache_key))
    else:  # nothing would show that these samples have changed
        job = SizeJob(content, field, orient)
        found = np.concatenate(list(run_scan(job, "auto", job.chunks)))
    unreadable = np.flatnonzero(found[:, 0] == 0)[: _NAMED - len(causes)]
    causes += map(str, _read_values(SizeStage(content, field, orient), None, unreadable))
    if len(rows := np.flatnonzero(found[:, 0] == NAMES_A_FILE[0])):
        paths = list(_read_values(content, field, rows))
        files = Read(NamedFiles(paths if reader else list(map(get_path, paths)), reader or PlainPaths()))
        found[rows] = _measure(_Pictures(files, np.arange(len(rows)), "image", orient), causes)
    return found


def _read_values(content: Content, field: Any, ids: Ids) -> Iterator[Any]:
    for start in range(0, len(ids), _PATHS_AT_ONCE):
        some, keys, passes, _ = Stored(content).draw(ids[start : start + _PATHS_AT_ONCE], pass_of(0, 0))
        with preserve_globals():
            runner = StageRunner(seeded=content.needs_seeds)
            values = list(fetch_values(content, field, Request(some, keys, passes, some), runner))
        yield from values


def _measure_list(pictures: Any, orient: bool) -> Ids:
    is_array_of_paths = isinstance(pictures, np.ndarray) and pictures.ndim == 1 and pictures.dtype.kind in "UT"
    if not (is_image_list(pictures) or is_array_of_paths):
        raise ConfigError(f"sizes takes a dataset or a list of pictures, not {pictures!r:.60}")
    found = np.zeros((len(pictures), 2), np.int64)
    for row, picture in enumerate(pictures):
        try:
            path = get_path(picture)
            found[row] = measure_image(picture, orient) if path is None else _measure_path(path, orient)
        except SampleError as error:
            current().warn(
                "unreadable size", f"some pictures cannot be read, and get the size (0, 0), as here: {error}"
            )
    return found


def _measure_path(path: Any, orient: bool) -> Size:
    parts = NamedFiles([path], reader := PlainPaths())._file_parts_(np.zeros(1, np.int64), "image")
    return measure_parts(parts, orient)[0] or measure_image({"bytes": reader.read(path), "path": path}, orient)
