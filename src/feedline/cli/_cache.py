"""`feedline cache`: shows what the cache holds, or empties it."""

import argparse
import collections

from feedline.errors import ConfigError
from feedline.storage._store import SHARED_VARIABLE, Store, local_store, shared_store, size_text

_KINDS = {"piece": "blocks of remote files", "copy": "decompressed or downloaded files"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", choices=["size", "clear"], default="size", help="what to do (default: size)"
    )
    parser.add_argument("--shared", action="store_true", help=f"act on the cluster's indexes in {SHARED_VARIABLE}")


def run(args: argparse.Namespace) -> int:
    store = shared_store() if args.shared else local_store()
    if store is None:
        raise ConfigError(f"--shared needs {SHARED_VARIABLE} to name the folder of shared indexes")
    if args.action == "size":
        _show(store, limit="no limit" if args.shared else f"limit {size_text(store.limit)}")
        return 0
    before = int(store.entries()[1].sum())
    store.clear()
    left = int(store.entries()[1].sum())
    print(f"{store.folder}: freed {size_text(max(before - left, 0))}")
    if left:
        print(f"{size_text(left)} remains: a running job has just written it, or you may not delete it")
    return int(left > 0)


def _show(store: Store, *, limit: str) -> None:
    names, sizes, _ = store.entries()
    print(f"{store.folder}: {size_text(int(sizes.sum()))} in {len(names):,} entries ({limit})")
    totals = collections.Counter[str]()
    for name, size in zip(names, sizes.tolist(), strict=True):
        totals[_KINDS.get(name.partition(".")[2].rstrip("0123456789"), "indexes and other results")] += size
    for kind, size in totals.most_common():
        print(f"  {size_text(size):>10}  {kind}")
