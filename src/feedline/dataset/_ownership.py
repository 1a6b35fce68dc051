"""Makes sure that the arrays which a source, a transform or `map_batch` returns belong to one batch alone.

Such an array becomes a field of the batch, which the trainer may keep or change. If it is the source's own data, or a
buffer that the next call fills again, it must be copied; a fresh one need not be. The reference count tells them apart,
as it does for NumPy's own reuse of temporaries. A stray reference, such as a debugger's, costs only a copy.
"""

import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from feedline.dataset._columns import Columns
from feedline.dataset._tree import is_tensor, map_leaves
from feedline.workers._buffers import Lease

_BOXED = object()


def own_result(call: Callable[[], Any]) -> Any:
    """What `call` returns, with a copy in place of each stacked array that anything else can still reach."""
    result = _own([call()])
    # A batch that is loaded row by row takes many calls, and each may fill the same row of a buffer.
    return copy_arrays(result, is_part_of_buffer) if type(result) is list and len(result) == 1 else result


def is_part_of_buffer(value: Any) -> bool:
    """Whether it is an array or tensor that views some of a larger one, which its maker can fill again."""
    if is_tensor(value):
        return value._base is not None and bool(value._base.numel() > value.numel())
    if not isinstance(value, np.ndarray):
        return False
    whole: Any = value
    while isinstance(base := getattr(whole, "base", None), np.ndarray) or hasattr(base, "base"):  # as `as_strided` has
        whole = base
    if not isinstance(whole, np.ndarray) or isinstance(whole.base, Lease):
        return False
    return whole.flags.writeable and whole.nbytes > value.nbytes


def copy_arrays(tree: Any, which: Callable[[Any], bool]) -> Any:
    """`tree` with copies of the arrays and tensors that `which` picks among its leaves. Containers keep their types."""
    copies: dict[int, tuple[Any, Any]] = {}  # each is kept beside its copy, so that ids stay unique

    def copy(leaf: Any) -> Any:
        if id(leaf) not in copies and which(leaf):
            copies[id(leaf)] = leaf, leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf.clone()
        return copies[id(leaf)][1] if id(leaf) in copies else leaf

    result = map_leaves(copy, tree, whole=_cannot_be_rebuilt)
    return result if copies else tree


def _cannot_be_rebuilt(node: Any) -> bool:
    if isinstance(node, tuple):
        return type(node) is not tuple and not hasattr(node, "_fields")
    return isinstance(node, Mapping) and not isinstance(node, MutableMapping)


def own_mapped_batch(call: Callable[[], Any], batch: Any) -> Any:
    """The same for a tree of arrays that `call` makes from `batch`, whose own memory it may use again."""
    given: list[Any] = []
    map_leaves(lambda leaf: given.append(_owner(leaf)), batch)
    boxes: list[list[Any]] = []

    def put_in_box(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or any(_owner(leaf) is owner for owner in given):
            return leaf
        boxes.append([leaf])
        return _BOXED

    result = map_leaves(put_in_box, call())
    return map_leaves(lambda leaf: _own(boxes.pop(0)) if leaf is _BOXED else leaf, result) if boxes else result


def _owner(value: Any) -> Any:
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
        value = value.base
    return value


def _own(box: list[Any]) -> Any:
    """Values travel in a list of one, since how many references an argument adds differs between Python versions."""
    if isinstance(box[0], Columns):
        count, columns = len(box[0]), dict(box.pop()._by_name)
        return Columns._of({name: _own([columns.pop(name)]) for name in list(columns)}, count)
    if not isinstance(box[0], np.ndarray) or _is_exclusive(box):
        return box[0]
    return box[0].copy() if isinstance(box[0], np.ma.MaskedArray) else np.array(box[0])


def _count_references(box: list[Any]) -> int:
    return sys.getrefcount(box[0])


_ONLY_THE_BOX = _count_references([np.empty(0)])


def _is_exclusive(box: list[Any]) -> bool:
    if type(box[0]) is not np.ndarray or not box[0].flags.writeable or _count_references(box) > _ONLY_THE_BOX:
        return False
    # A view serves only if it is as good as a copy: dense, and not a small part that keeps much memory alive.
    dense, most_bytes = box[0].flags.c_contiguous, 2 * box[0].nbytes
    while not box[0].flags.owndata:
        box = [box[0].base]
        if isinstance(box[0], Lease):  # a batch buffer, which is not lent again while any view of it lives
            return True
        if type(box[0]) is not np.ndarray or _count_references(box) > _ONLY_THE_BOX + 1:  # the box and the view
            return False
        if not dense or box[0].nbytes > most_bytes:
            return False
    return True
