"""Finds a split by a dataset's name: in a folder, on the Hub, or offline in the Hub's cache."""

import functools
import os
import re
import shutil
from collections.abc import Iterable
from typing import Any

from feedline._optional import require
from feedline._retry import retry_on_hub
from feedline.errors import ConfigError, FeedlineError, SourceError
from feedline.sources._huggingface._builder import FileTree, Split, find_via_builder
from feedline.sources._huggingface._folder import (
    DESCRIPTIONS,
    add_empty_files,
    find_via_mirror,
    local_split,
    move_paths,
    naming_failures,
    open_mirror,
    paths_in,
)
from feedline.sources._tables._source import warn_caller
from feedline.storage._paths import in_full, is_folder
from feedline.storage._urls import is_url, plain_path, redact
from feedline.storage._zip import Archives

_BUILDERS = ("parquet", "arrow", "json", "csv", "text", "webdataset", "imagefolder", "audiofolder", "videofolder")
_CARDS = (*DESCRIPTIONS, ".huggingface.yaml")
_SURELY_ALL_NAMES = 1000  # a larger repository's description may leave some files out
_SHARD_NUMBER = re.compile(r"(?<!\d)(\d{1,6})-of-(\d{1,6})(?!\d)[^/]*$")


def find_split(
    name: Any,
    split: Any,
    config: str | None,
    revision: str | None,
    options: dict[str, Any],
    *,
    download: bool = False,
    cache_dir: str | None = None,
) -> Split:
    """With `download`, a Hub dataset's files are first fetched into the Hub's own cache, or into `cache_dir`."""
    split, given = str(split), os.fspath(name) if isinstance(name, os.PathLike) else name
    if (
        not isinstance(given, str)
        or not given
        or (is_url(given) and not given.startswith(("hf://datasets/", "file://")))
    ):
        shown = redact(given) if isinstance(given, str) else given
        raise ConfigError(f'name={shown!r} must be a local folder or a Hub dataset such as "user/dataset"')
    if not given.startswith("hf://") and (os.path.exists(folder := plain_path(given, "name")) or is_folder(folder, {})):
        return local_split(in_full(folder, Archives({})), split, config, revision)
    repository = given.removeprefix("hf://datasets/")
    if repository in _BUILDERS:
        raise ConfigError(
            f"{given!r} names a format, not a dataset; give a folder, or use one of the fl.read_* functions"
        )
    if repository.count("/") > 1 or repository.startswith(("/", ".", "~")) or isinstance(name, os.PathLike):
        raise SourceError(f"the folder {given} does not exist")

    require("huggingface_hub", "read_hf", extra="hf")
    from feedline.storage._hub_cache import is_offline

    if is_offline() or os.environ.get("HF_DATASETS_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        return _downloaded_split(repository, split, config, revision, cache_dir)
    token = options.get("token")
    try:
        found = retry_on_hub(lambda: _hub_split(repository, split, config, revision, token, download, cache_dir))
    except FeedlineError:
        raise
    except Exception as error:  # the libraries raise those of their HTTP client too
        raise SourceError(_hub_failure(repository, revision, error)) from error
    found.storage_options = {} if download else options
    return found


def _hub_split(
    repository: str, split: str, config: str | None, revision: str | None, token: Any, download: bool, cache: str | None
) -> Split:
    api = require("huggingface_hub", "read_hf", extra="hf").HfApi(token=token)
    # Every file then comes from one commit, even if the branch moves during training.
    info = api.dataset_info(repository, revision=revision, timeout=60)
    root, names = f"hf://datasets/{info.id}@{info.sha}", [file.rfilename for file in info.siblings or ()]
    fetch = functools.partial(api.hf_hub_download, info.id, repo_type="dataset", revision=info.sha)
    if not 0 < len(names) < _SURELY_ALL_NAMES:
        entries = api.list_repo_tree(info.id, recursive=True, revision=info.sha, repo_type="dataset")
        names = [entry.path for entry in entries if hasattr(entry, "blob_id")]
    cards = {name: fetch(name, cache_dir=cache if download else None) for name in _CARDS if name in names}
    has_configs = ".huggingface.yaml" in names or bool(info.card_data and info.card_data.get("configs"))
    tree = FileTree(info.id, root, names, has_configs, info.id)
    if f"{info.id.rpartition('/')[2]}.py" in names or any(name.lower().endswith(".zip") for name in names):
        # `datasets` must see these for itself.
        found = find_via_builder(tree, split, config, revision=info.sha, token=token)
    else:
        # Left to itself it would ask the Hub many times, and take some refusals for the lack of a file.
        with open_mirror(info.id) as mirror:
            add_empty_files(mirror, names)
            for name, path in cards.items():
                shutil.copyfile(path, f"{mirror}/{name}")
            found = move_paths(find_via_builder(tree._replace(name=mirror, root=mirror), split, config), mirror, root)
    if download:
        found.paths = [fetch(path.removeprefix(f"{root}/"), cache_dir=cache) for path in dict.fromkeys(found.paths)]
    return found


def _downloaded_split(
    repository: str, split: str, config: str | None, revision: str | None, cache_dir: str | None
) -> Split:
    """The Hub's cache may hold any part of a dataset, and a part of a split must not pass for the whole."""
    from feedline.storage._hub import HubRevision
    from feedline.storage._hub_cache import find_snapshot, lacks_files, listed_files, may_lack_files

    root = HubRevision("dataset", repository, revision or "main")
    folder = str(snapshot := find_snapshot(root, cache_dir))
    listed, present = listed_files(root, snapshot), set(paths_in(folder))
    absent = sorted(name for name in listed or _all_shards(present) if not (snapshot / name).exists())
    if cards := [name for name in absent if name in _CARDS]:
        raise lacks_files(root, cards)
    with naming_failures(folder):
        found = find_via_mirror(folder, split, config, absent)
    if lacking := sorted({path.removeprefix(f"{folder}/") for path in found.paths}.intersection(absent)):
        raise lacks_files(root, lacking)
    if listed is None:
        warn_caller(may_lack_files(root))
    return found


def _all_shards(names: Iterable[str]) -> set[str]:
    """Those that names such as `train-00001-of-00004.parquet` imply, counted from 0 unless the last says otherwise."""
    series: dict[tuple[str, int, int], dict[int, str]] = {}
    for name in names:
        if match := _SHARD_NUMBER.search(name):
            key = name[: match.start()], len(match[1]), int(match[2])  # each name may end with a hash of its own
            series.setdefault(key, {})[int(match[1])] = name
    return {
        shards.get(number) or f"{stem}{number:0{width}}{next(iter(shards.values()))[len(stem) + width :]}"
        for (stem, width, count), shards in series.items()
        for number in (range(1, count + 1) if count in shards else range(count))
    }


def _hub_failure(repository: str, revision: str | None, error: Exception) -> str:
    login = "log in with `hf auth login`, or set HF_TOKEN"
    known = {
        "GatedRepoError": f"the Hub dataset {repository!r} is gated; accept its terms on its page, and {login}",
        "RevisionNotFoundError": f"the Hub dataset {repository!r} has no revision {revision!r}",
        "RepositoryNotFoundError": f"{repository!r} is neither a folder nor a Hub dataset; if it is private, {login}",
        "HFValidationError": f"{repository!r} is neither a folder nor the name of a Hub dataset",
    }
    cause = " ".join(str(error).split())
    return known.get(type(error).__name__) or f"cannot open the Hub dataset {repository!r}: {cause}"
