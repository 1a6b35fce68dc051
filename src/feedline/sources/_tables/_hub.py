"""Asks `datasets` and `huggingface_hub` which files make up a split, and what its card says about them."""

import glob
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from feedline._optional import require
from feedline.errors import ConfigError, FeedlineError, SourceError
from feedline.sources._tables._source import format_names
from feedline.storage._urls import is_url, plain_path, redact

_BUILDERS = ("parquet", "arrow", "json", "csv", "text", "webdataset", "imagefolder", "audiofolder", "videofolder")


@dataclass
class Split:
    format: str  # the name of the `datasets` builder
    paths: list[str]
    other_paths: list[list[str]] = field(default_factory=list)  # of each other split
    features: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # the card's arguments for the builder
    storage_options: dict[str, Any] = field(default_factory=dict)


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
    if not given.startswith("hf://") and os.path.exists(folder := plain_path(given, "name")):
        return _local_split(folder, split, config, revision)
    repository = given.removeprefix("hf://datasets/")
    if repository in _BUILDERS:
        raise ConfigError(
            f"{given!r} names a format, not a dataset; give a folder, or use one of the fl.read_* functions"
        )
    if repository.count("/") > 1 or repository.startswith(("/", ".", "~")) or isinstance(name, os.PathLike):
        raise SourceError(f"the folder {given} does not exist")

    hub = require("huggingface_hub", "read_hf", extra="hf")
    token = options.get("token")
    try:
        # Every file then comes from one commit, even if the branch moves during training.
        info = hub.HfApi(token=token).dataset_info(repository, revision=revision, timeout=60)
        found = _find_via_builder(info.id, split, config, revision=info.sha, token=token)
        if download:
            prefix = f"hf://datasets/{info.id}@{info.sha}/"
            local = {
                path: hub.hf_hub_download(
                    info.id,
                    path.removeprefix(prefix),
                    repo_type="dataset",
                    revision=info.sha,
                    token=token,
                    cache_dir=cache_dir,
                )
                for path in found.paths
            }
            found.paths = list(local.values())
    except FeedlineError:
        raise
    except Exception as error:  # the libraries raise those of their HTTP client too
        raise SourceError(_hub_failure(repository, revision, error)) from error
    found.storage_options = {} if download else options
    return found


def _hub_failure(repository: str, revision: str | None, error: Exception) -> str:
    login = "log in with `hf auth login`, or set HF_TOKEN"
    known = {
        "GatedRepoError": f"the Hub dataset {repository!r} is gated; accept its terms on its page, and {login}",
        "RevisionNotFoundError": f"the Hub dataset {repository!r} has no revision {revision!r}",
        "RepositoryNotFoundError": f"{repository!r} is neither a folder nor a Hub dataset; if it is private, {login}",
        "HFValidationError": f"{repository!r} is neither a folder nor the name of a Hub dataset",
        "OfflineModeIsEnabled": (
            f"{repository!r} is not a folder, and HF_HUB_OFFLINE forbids asking the Hub; unset it, or fetch the "
            f"dataset with `hf download {repository} --repo-type dataset --local-dir DIR` and give that folder"
        ),
    }
    cause = " ".join(str(error).split())
    return known.get(type(error).__name__) or f"cannot open the Hub dataset {repository!r}: {cause}"


def _local_split(folder: str, split: str, config: str | None, revision: str | None) -> Split:
    if not os.path.isdir(folder):
        raise ConfigError(
            f"{folder} is a file; give its dataset's folder, or use the fl.read_* function for its format"
        )
    if revision is not None:
        raise ConfigError(f"revision={revision!r} needs a Hub dataset, and {folder} is a local folder")
    try:
        if any(os.path.isfile(os.path.join(folder, marker)) for marker in ("dataset_dict.json", "state.json")):
            if config is not None:
                raise ConfigError(f"config={config!r} was given, but {folder} was saved by save_to_disk and has none")
            return _find_saved(folder, split)
        return (
            _find_via_mirror(folder, split, config)
            if glob.has_magic(os.path.realpath(folder))
            else _find_via_builder(folder, split, config)
        )
    except FeedlineError:
        raise
    except Exception as error:  # a card can be wrong in many ways, each with an exception of its own
        raise SourceError(
            f"cannot open {folder} as a dataset: {' '.join(str(error).split()) or repr(error)}"
        ) from error


def _find_via_mirror(folder: str, split: str, config: str | None) -> Split:
    """`datasets` reads brackets in a folder's path as a pattern, so it is shown a tree of links with a plain name."""
    with tempfile.TemporaryDirectory() as temporary:
        mirror = os.path.join(os.path.realpath(temporary), "dataset")
        shutil.copytree(folder, mirror, copy_function=os.symlink, ignore=shutil.ignore_patterns(".git"))
        try:
            found = _find_via_builder(mirror, split, config)
        except ConfigError as error:
            raise ConfigError(str(error).replace(mirror, folder)) from None
    found.paths = [folder + path.removeprefix(mirror) for path in found.paths]
    return found


def _no_split(name: str, split: str, available: Any) -> ConfigError:
    advice = "; take parts with select(), and join splits with fl.concat" if set(split) & set("[+") else ""
    return ConfigError(f"{name} has no split {split!r}; it has {format_names(map(str, available))}{advice}")


def _find_saved(folder: str, split: str) -> Split:
    """What `save_to_disk` wrote."""

    def load(name: str) -> Any:
        with open(os.path.join(folder, name), encoding="utf-8-sig") as file:
            return json.load(file)

    if os.path.isfile(os.path.join(folder, "dataset_dict.json")):
        if split not in (splits := load("dataset_dict.json")["splits"]):
            raise _no_split(folder, split, splits)
        return _find_saved(os.path.join(folder, split), "train")
    state = load("state.json")
    if split not in ("train", state.get("_split")):
        raise _no_split(folder, split, [state.get("_split") or "train"])
    if state.get("_indices_data_files"):
        raise SourceError(
            f"{folder} keeps its order of rows in a separate file; load and save it with `datasets` again"
        )
    paths = [os.path.join(folder, file["filename"]) for file in state["_data_files"]]
    if not paths:
        raise SourceError(f"{folder} holds no data: the dataset was empty when it was saved")
    return Split("arrow", paths, features=load("dataset_info.json").get("features") or {})


def _find_via_builder(name: str, split: str, config: str | None, **arguments: Any) -> Split:
    datasets = require("datasets", "read_hf", extra="hf")
    # Only version 3 knows this argument, and without it asks whether to run a repository's script.
    if datasets.__version__.startswith("3."):
        arguments["trust_remote_code"] = False
    # An empty cache keeps `datasets` from falling back on an old copy of other files, and from leaving locks behind.
    with tempfile.TemporaryDirectory() as cache:
        try:
            builder = datasets.load_dataset_builder(name, config, cache_dir=cache, **arguments)
        except ValueError as error:
            if "Config name is missing" in str(error):
                choices = str(error).partition("configs:")[2].partition("\n")[0].strip()
                raise ConfigError(f"{name} has several configs; pass one of {choices} as `config=`") from None
            if "BuilderConfig" in str(error) and "not found" in str(error):
                choices = str(error).partition("Available:")[2].strip()
                raise ConfigError(f"{name} has no config {config!r}; it has {choices}") from None
            raise
    files: Mapping[str, Any] = {str(key): list(paths) for key, paths in builder.config.data_files.items()}
    if split not in files:
        raise _no_split(name, split, files)
    features = builder.info.features or getattr(builder.config, "features", None)
    others = [paths for key, paths in files.items() if key != split]
    return Split(builder.name, files[split], others, features.to_dict() if features else {}, dict(vars(builder.config)))
