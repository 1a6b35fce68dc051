"""Files of the Hugging Face Hub that its own library has downloaded, for use offline."""

import warnings
from pathlib import Path

from feedline.errors import SourceError
from feedline.storage._file import File, stamp_of
from feedline.storage._hub import COMMIT, HubRevision, split_hub_url
from feedline.storage._transports import Changed, FileStat, Sink, Transport


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def _offline_variable() -> str:
    """The other one sends only `read_hf` to the cache."""
    return "HF_HUB_OFFLINE" if is_offline() else "HF_DATASETS_OFFLINE"


def download_advice(root: HubRevision) -> str:
    revision = "" if root.revision == "main" else f" --revision {root.revision}"
    command = f"hf download {root.name} --repo-type {root.kind}{revision}"
    return f"unset {_offline_variable()}, or run `{command}` where it is unset"


def find_snapshot(root: HubRevision, cache_dir: str | None = None) -> Path:
    """The folder with what has been downloaded of a revision."""
    from huggingface_hub import constants

    cache = Path(cache_dir or constants.HF_HUB_CACHE).expanduser()
    repository = cache / f"{root.kind}s--{root.name.replace('/', '--')}"
    commits = {
        str(p.relative_to(repository / "refs")): p.read_text() for p in repository.glob("refs/**/*") if p.is_file()
    }
    commit = root.revision if COMMIT.fullmatch(root.revision) else commits.get(root.revision)
    unnamed = {path.name for path in repository.glob("snapshots/*")} - set(commits.values())
    if commit is None and root.revision == "main" and len(unnamed) == 1:  # a download by commit records no branch
        commit = unnamed.pop()
        warnings.warn(f"{root.name!r} is read at {commit}, the only commit of it in {cache}", stacklevel=1)
    if commit is None or not (repository / "snapshots" / commit).is_dir():
        raise SourceError(
            f"{cache} has no copy of {root.name!r} at {root.revision}, and {_offline_variable()} forbids asking the "
            f"Hub; {download_advice(root)}"
        )
    return repository / "snapshots" / commit


def listed_files(root: HubRevision, snapshot: Path) -> list[str] | None:
    """All the files of a snapshot's commit, downloaded or not. Newer releases of the library record them."""
    try:
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError
    except ImportError:
        return None
    try:
        where = {"repo_type": root.kind, "revision": snapshot.name, "cache_dir": snapshot.parents[2]}
        return [file.path for file in get_cached_repo_tree(root.name, **where)]
    except CachedRepoTreeNotFoundError:
        return None


def lacks_files(root: HubRevision, absent: list[str]) -> SourceError:
    return SourceError(
        f"the downloaded copy of {root.name!r} lacks {len(absent):,} of the files to read, such as {absent[0]!r}; "
        f"{download_advice(root)}"
    )


def may_lack_files(root: HubRevision) -> str:
    return (
        f"only the files of {root.name!r} that were downloaded are read, and nothing records whether those are all; "
        f"to be sure, {download_advice(root)}"
    )


class OfflineHub(Transport):
    def _place(self, url: str) -> tuple[HubRevision, Path, str]:
        if (place := split_hub_url(url)) is None:
            raise ValueError("it names no repository with its owner, and HF_HUB_OFFLINE forbids asking the Hub")
        return place[0], find_snapshot(place[0]), place[1]

    async def stat(self, url: str, timeout: float) -> FileStat | None:
        _, snapshot, path = self._place(url)
        return None if (snapshot / path).is_dir() else _stat(snapshot / path)

    async def walk(self, url: str, depth: int | None, timeout: float) -> dict[str, FileStat]:
        root, snapshot, folder = self._place(url)
        below = {str(p.relative_to(snapshot / folder)): _stat(p) for p in (snapshot / folder).rglob("*") if p.is_file()}
        if (listed := listed_files(root, snapshot)) is None:
            warnings.warn(may_lack_files(root), stacklevel=1)
        # A file that was not downloaded is then an error only if it is wanted.
        names = [
            *below,
            *(n[len(folder) :].lstrip("/") for n in listed or () if not folder or n.startswith(f"{folder}/")),
        ]
        return {name: below.get(name, FileStat()) for name in names if depth is None or name.count("/") < depth}

    async def read(self, file: File, start: int, stop: int | None, sink: Sink, timeout: float) -> None:
        _, snapshot, path = self._place(file.url)
        with open(snapshot / path, "rb") as stream:
            if stop is not None and _stat(snapshot / path)[:2] != (file.size, file.stamp):
                raise Changed
            stream.seek(start)
            sink(stream.read(-1 if stop is None else stop - start))


def _stat(path: Path) -> FileStat:
    """A snapshot's files are links to blobs, which are named by their contents."""
    return FileStat(path.stat().st_size, stamp_of(path.resolve()))
