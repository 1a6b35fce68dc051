"""Single attempts at operations on the Hugging Face Hub, which allows a user few requests.

Files are looked up many to a request, and read from a commit, which never changes.
"""

import asyncio
import functools
import os
import re
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

from feedline.storage._file import File, stamp_of
from feedline.storage._http import HttpStatus, extent
from feedline.storage._signed import SignedAddresses
from feedline.storage._threads import in_thread
from feedline.storage._transports import Changed, FileStat, Sink, Transport, range_header

COMMIT = re.compile(r"[0-9a-f]{40}")
PATHS_A_REQUEST = 500

_URL = re.compile(
    r"hf://(?!buckets/)(?:(dataset|space|model)s/)?([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?(?:/(.*?))?/*",
    re.DOTALL,
)
_GATHERING_SECONDS = 0.02
_REGATHERING_SECONDS = 0.25  # retries come back at scattered times

_Entries = dict[str, FileStat | None]  # by path; `None` for a folder


class HubRevision(NamedTuple):
    kind: str
    name: str
    revision: str


def split_hub_url(url: str) -> tuple[HubRevision, str] | None:
    """The revision and the path in it, if the URL names a repository with its owner."""
    if match := _URL.fullmatch(url):
        return HubRevision(match[1] or "model", match[2], unquote(match[3] or "main")), match[4] or ""
    return None


class Hub(Transport):
    """A bucket has no commits, and is read as any file system is."""

    def __init__(self, fs: Any, container: int | None = None) -> None:
        super().__init__(fs, container)
        self._roots: set[HubRevision] = set()  # known to exist
        self._questions: dict[HubRevision, tuple[list[str], asyncio.Task[_Entries]]] = {}
        self._holders: dict[tuple[HubRevision, str, int], str] = {}  # a commit that has this version of a branch's file
        self._addresses = SignedAddresses()
        self._locating, self._listing = asyncio.Lock(), threading.Lock()
        self._has_failed = False

    async def stat(self, url: str, timeout: float) -> FileStat | None:
        async with asyncio.timeout(timeout):
            if (place := await self._locate(url)) is None:
                return await super().stat(url, timeout)
            root, path = place
            if not path:
                return None
            if root not in self._questions:
                self._questions[root] = [], asyncio.create_task(self._ask(root))
            paths, answer = self._questions[root]
            paths.append(path)
            if path not in (found := await asyncio.shield(answer)):
                raise FileNotFoundError(url)
            return found[path]

    async def _ask(self, root: HubRevision) -> _Entries:
        """One question for all the paths that are wanted at about the same time."""
        count, paths = 0, self._questions[root][0]
        while count < (count := len(paths)):
            await asyncio.sleep(_REGATHERING_SECONDS if self._has_failed else _GATHERING_SECONDS)
        del self._questions[root]
        self._has_failed = True
        found = await in_thread(lambda: self._look_up(root, paths))
        self._has_failed = False
        return found

    def _look_up(self, root: HubRevision, paths: list[str]) -> _Entries:
        commit = self._commit(root)
        ask = functools.partial(self.fs._api.get_paths_info, root.name, revision=commit, repo_type=root.kind)
        parts = (paths[at : at + PATHS_A_REQUEST] for at in range(0, len(paths), PATHS_A_REQUEST))
        return self._note(root, commit, (entry for part in parts for entry in ask(part)))

    async def walk(self, url: str, depth: int | None, timeout: float) -> dict[str, FileStat]:
        if (place := await self._locate(url)) is None:
            return await super().walk(url, depth, timeout)
        root, folder = place
        listed = await in_thread(lambda: self._list(root, folder, recursive=depth != 1))
        below = {path[len(folder) :].lstrip("/"): found for path, found in listed.items() if found}
        return {name: found for name, found in below.items() if name and (depth is None or name.count("/") < depth)}

    def _list(self, root: HubRevision, folder: str, *, recursive: bool) -> _Entries:
        from huggingface_hub.utils import EntryNotFoundError

        commit = self._commit(root)
        try:
            where = {"revision": commit, "repo_type": root.kind}
            return self._note(
                root, commit, self.fs._api.list_repo_tree(root.name, folder, recursive=recursive, **where)
            )
        except EntryNotFoundError:
            return {}

    def _commit(self, root: HubRevision) -> str:
        if COMMIT.fullmatch(root.revision):
            return root.revision
        return str(self.fs._api.repo_info(root.name, repo_type=root.kind, revision=root.revision, expand=["sha"]).sha)

    def _note(self, root: HubRevision, commit: str, entries: Iterable[Any]) -> _Entries:
        found = {e.path: FileStat(e.size, stamp_of(e.blob_id)) if hasattr(e, "blob_id") else None for e in entries}
        if commit != root.revision:
            self._holders.update({(root, path, file.stamp): commit for path, file in found.items() if file})
        return found

    async def _locate(self, url: str) -> tuple[HubRevision, str] | None:
        """`None` in a bucket. The library asks the Hub whether the repository exists, which a commit shows anyway."""
        place = split_hub_url(url)
        async with self._locating:
            if place and (COMMIT.fullmatch(place[0].revision) or place[0] in self._roots):
                return place
            found = await in_thread(lambda: self.fs.resolve_path(url))
        if not hasattr(found, "revision"):
            return None
        self._roots.add(root := HubRevision(found.repo_type, found.repo_id, found.revision))
        return root, found.path_in_repo.rstrip("/")

    async def read(self, file: File, start: int, stop: int | None, sink: Sink, timeout: float) -> None:
        if (place := await self._locate(file.url)) is None:
            return await super().read(file, start, stop, sink, timeout)
        root, path = place
        if stop is None:
            sink(await self._get(self._url(root, path), None, timeout))
            return None
        if not COMMIT.fullmatch(root.revision):
            key = root, path, file.stamp
            root = root._replace(revision=self._holders.get(key) or await in_thread(lambda: self._find_holder(*key)))
        url = self._url(root, path)
        for span in self._chunks(start, stop):
            # A file that is read at one go would not repay a request for its address.
            get = self._get if span == (0, file.size) else self._get_signed
            sink(self._whole(await get(url, span, timeout), *span))

    async def _read_chunk(self, file: File, path: str, start: int, stop: int) -> Any:
        # Its files would otherwise read several megabytes past each range.
        data = await self._call("cat_file", path, start=start, end=stop, cache_type="none")
        await self._confirm(file, path)
        return data

    def _find_holder(self, root: HubRevision, path: str, stamp: int) -> str:
        """For a file that another process looked up."""
        with self._listing:
            if (root, path, stamp) not in self._holders:
                self._list(root, os.path.dirname(path), recursive=False)
        if (root, path, stamp) not in self._holders:
            raise Changed
        return self._holders[root, path, stamp]

    def _url(self, root: HubRevision, path: str) -> str:
        kind = "" if root.kind == "model" else f"{root.kind}s/"
        return f"{self.fs.endpoint}/{kind}{root.name}/resolve/{quote(root.revision, '')}/{quote(path)}"

    async def _get_signed(self, url: str, span: tuple[int, int], timeout: float) -> bytes:
        def resolve() -> str:
            from huggingface_hub import get_hf_file_metadata

            # Without that header, the library may ask for the file's Xet description, which has no address.
            found = get_hf_file_metadata(url, token=self.fs.token, timeout=timeout, headers={"Accept": "*/*"})
            return urljoin(url, str(found.location))

        return await self._addresses.request(
            url, lambda: in_thread(resolve), lambda address: self._get(address, span, timeout, to_hub=address == url)
        )

    async def _get(self, url: str, span: tuple[int, int] | None, timeout: float, *, to_hub: bool = True) -> bytes:
        """Through the library's session, which has the user's proxies and certificates."""
        from huggingface_hub.utils import build_hf_headers, get_session

        def get() -> bytes:
            headers = build_hf_headers(token=self.fs.token if to_hub else False) | {"Accept-Encoding": "identity"}
            answer = get_session().get(
                url, headers=headers | ({"Range": range_header(*span)} if span else {}), timeout=timeout
            )
            if answer.status_code not in (200, 206):
                raise HttpStatus(answer.status_code, answer.headers.get("x-error-message"), answer.headers)
            if span and extent(answer.status_code, answer.headers)[0] != span[0]:
                raise ValueError("the server did not send the range asked for")
            return bytes(answer.content)

        return await in_thread(get)
