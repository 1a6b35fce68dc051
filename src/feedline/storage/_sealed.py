"""Cache entries that are plain bytes and their checksum. They come by the thousand, so each costs only one new file.

That file is the writer's claim, which becomes the entry. Where locks fail, two writers may share it and a part of it
may be published. So all writers of an entry must have the same bytes, and readers check its length and checksum.
"""

import os
from collections.abc import Sequence

from feedline._native import files as native
from feedline.storage._claims import Claim
from feedline.storage._store import Draft, Store

SEAL_BYTES = 8


def exists(store: Store, name: str) -> bool:
    return os.access(store.path(name), os.F_OK) or (store.replaces is not None and exists(store.replaces, name))


def read(store: Store, names: Sequence[str], sizes: Sequence[int]) -> list[bytes | None]:
    """`None` for an entry that is missing or damaged."""
    found = native.read_sealed([os.fsencode(store.path(name)) for name in names], sizes)
    if store.replaces and None in found:
        return [own or other for own, other in zip(found, read(store.replaces, names, sizes), strict=True)]
    return found


def publish(store: Store, name: str, claim: Claim, data: bytes) -> None:
    """Closes the claim, even if it raises `NoRoom`."""
    moved = False
    try:
        store.reserve(len(data) + SEAL_BYTES)
        moved = native.publish_sealed(claim.fd, data, os.fsencode(claim.path), os.fsencode(store.path(name)))
    except OSError as error:
        raise store.refusal(error) from None
    finally:
        claim.close(moved=moved)
    if not moved:  # a draft makes room on a full disk, and says why if it cannot
        with Draft(store, name) as draft:
            draft.write(data)
            draft.write(native.checksum(data, 0).to_bytes(SEAL_BYTES, "little"))
            draft.publish()
