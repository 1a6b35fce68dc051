"""Asks `datasets` and `huggingface_hub` which files make up a split, and what its card says about them."""

import contextlib
import functools
import glob
import json
import os
import pathlib
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline._optional import require
from feedline._retry import retry_on_hub
from feedline.errors import ConfigError, FeedlineError, SourceError
from feedline.sources._huggingface._layout import are_parts, data_paths, folder_configs, is_split_name, left_out
from feedline.sources._tables._source import format_names, warn_caller
from feedline.storage._paths import in_full, is_folder, locate
from feedline.storage._read import read_all
from feedline.storage._urls import is_url, plain_path, redact
from feedline.storage._walk import walk
from feedline.storage._zip import Archives

_BUILDERS = ("parquet", "arrow", "json", "csv", "text", "webdataset", "imagefolder", "audiofolder", "videofolder")
_DESCRIPTIONS = ("README.md", "dataset_infos.json")
_SHARD_NUMBER = re.compile(r"(?<!\d)(\d{1,6})-of-(\d{1,6})(?!\d)[^/]*$")
_MEDIA_SUFFIXES = ("EXTENSIONS", "IMAGE_EXTENSIONS", "AUDIO_EXTENSIONS", "VIDEO_EXTENSIONS", "MESH_EXTENSIONS")


@dataclass
class Split:
    format: str  # the name of the `datasets` builder
    paths: list[str]
    other_paths: list[list[str]] = field(default_factory=list)  # of each other split
    features: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # the card's arguments for the builder
    storage_options: dict[str, Any] = field(default_factory=dict)
    root: str = ""  # the folder whose patterns gave `paths`, if any did
    media: tuple[str, ...] = ()  # the suffixes, without a dot, that the builder takes for images, sounds and such
    shown: list[str] | None = None  # the columns to which `set_format` had cut a saved dataset


class _Tree(NamedTuple):
    """A dataset's files, on the Hub or in a folder."""

    name: str  # as `datasets` is given it
    root: str  # with which `datasets` starts its paths
    paths: list[str]  # relative to that
    has_configs: bool  # whether a card lists them
    shown: str  # in warnings, since `name` may be a stand-in

    def data_paths(self, builder: Any) -> list[str]:
        taken = (path.removeprefix(f"{self.root}/") for paths in _files_of(builder).values() for path in paths)
        return data_paths({*self.paths, *taken}, images=builder.name == "imagefolder")


class _NoConfig(ConfigError):
    """Its text is the list of the configs that there are."""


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
        return _local_split(in_full(folder, Archives({})), split, config, revision)
    repository = given.removeprefix("hf://datasets/")
    if repository in _BUILDERS:
        raise ConfigError(
            f"{given!r} names a format, not a dataset; give a folder, or use one of the fl.read_* functions"
        )
    if repository.count("/") > 1 or repository.startswith(("/", ".", "~")) or isinstance(name, os.PathLike):
        raise SourceError(f"the folder {given} does not exist")

    require("huggingface_hub", "read_hf", extra="hf")
    from feedline.storage._hub_cache import is_offline

    if is_offline():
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
    if "README.md" in names:  # `datasets` then finds it in the cache; it would hide why its own request failed
        fetch("README.md")
    has_configs = ".huggingface.yaml" in names or bool(info.card_data and info.card_data.get("configs"))
    tree = _Tree(info.id, root, names, has_configs, info.id)
    found = _find_via_builder(tree, split, config, revision=info.sha, token=token)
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
    listed, present = listed_files(root, snapshot), set(_paths_in(folder))
    absent = sorted(name for name in listed or _all_shards(present) if not (snapshot / name).exists())
    if cards := [name for name in absent if name in (*_DESCRIPTIONS, ".huggingface.yaml")]:
        raise lacks_files(root, cards)
    with _naming_failures(folder):
        found = _find_via_mirror(folder, split, config, absent)
    if lacking := sorted({path.removeprefix(f"{folder}/") for path in found.paths}.intersection(absent)):
        raise lacks_files(root, lacking)
    if listed is None and not all(map(_SHARD_NUMBER.search, found.paths)):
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


def _local_split(folder: str, split: str, config: str | None, revision: str | None) -> Split:
    if not is_folder(folder, {}):
        raise ConfigError(
            f"{folder} is a file; give its dataset's folder, or use the fl.read_* function for its format"
        )
    if revision is not None:
        raise ConfigError(f"revision={revision!r} needs a Hub dataset, and {folder} is a local folder")
    with _naming_failures(folder):
        # `zip -r set.zip set` puts all below one folder, whose name might be taken for that of a split.
        while not os.path.isdir(folder) and (top := _wrapping_folder(_paths_in(folder))):
            folder = f"{folder}/{top}"
        if "dataset_dict.json" in (names := _paths_in(folder, 1)) or {"state.json", "dataset_info.json"} <= set(names):
            if config is not None:
                raise ConfigError(f"config={config!r} was given, but {folder} was saved by save_to_disk and has none")
            return _find_saved(folder, split)
        if os.path.isdir(folder) and not glob.has_magic(root := os.path.realpath(folder)):
            return _find_via_builder(_local_tree(folder, root, folder), split, config)
        return _find_via_mirror(folder, split, config)


@contextlib.contextmanager
def _naming_failures(folder: str) -> Iterator[None]:
    try:
        yield
    except FeedlineError:
        raise
    except Exception as error:  # a card can be wrong in many ways, each with an exception of its own
        raise SourceError(
            f"cannot open {folder} as a dataset: {' '.join(str(error).split()) or repr(error)}"
        ) from error


def _wrapping_folder(names: list[str]) -> str | None:
    tops = {name.partition("/")[0] if "/" in name else "" for name in names}
    return top if len(tops) == 1 and not is_split_name(top := tops.pop()) else None


def _paths_in(folder: str, depth: int | None = None) -> list[str]:
    return [inner.path + name for inner in walk(folder, {}, lambda name: True, depth) for name in inner.names]


def _local_tree(name: str, root: str, shown: str) -> _Tree:
    hub, card = require("huggingface_hub", "read_hf", extra="hf"), pathlib.Path(root, "README.md")
    # Loading a card that has no metadata logs a complaint.
    has_configs = card.is_file() and b"configs" in card.read_bytes() and hub.DatasetCard.load(card).data.get("configs")
    if has_configs or os.path.isfile(f"{root}/.huggingface.yaml"):
        return _Tree(name, root, [], True, shown)
    paths: list[str] = []
    with contextlib.suppress(SourceError):  # `datasets` passes over a folder that it may not list
        paths = _paths_in(root)
    return _Tree(name, root, paths, False, shown)


def _find_via_mirror(folder: str, split: str, config: str | None, absent: Iterable[str] = ()) -> Split:
    """`datasets` cannot open an archive, and reads brackets in a path as a pattern, so it is shown a stand-in.

    That also has the files that are `absent` from the folder.
    """
    with tempfile.TemporaryDirectory() as temporary:
        mirror = os.path.join(os.path.realpath(temporary), "dataset")
        if os.path.isdir(folder):
            shutil.copytree(folder, mirror, copy_function=os.symlink, ignore=shutil.ignore_patterns(".git"))
        else:
            for name in _paths_in(folder):
                path = pathlib.Path(f"{mirror}/{name}")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(read_all(locate(f"{folder}/{name}")) if name in _DESCRIPTIONS else b"")
        for path in (pathlib.Path(mirror, name) for name in absent if ".." not in name.split("/") and name[0] != "/"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        try:
            found = _find_via_builder(_local_tree(mirror, mirror, folder), split, config)
        except ConfigError as error:
            raise ConfigError(str(error).replace(mirror, folder)) from None
    found.root = folder
    found.paths, *found.other_paths = (
        [folder + path.removeprefix(mirror) if path.startswith(mirror) else path for path in paths]
        for paths in (found.paths, *found.other_paths)
    )
    return found


def _no_split(name: str, split: str, available: Any) -> ConfigError:
    advice = "; take parts with select(), and join splits with fl.concat" if set(split) & set("[+") else ""
    return ConfigError(f"{name} has no split {split!r}; it has {format_names(map(str, available))}{advice}")


def _find_saved(folder: str, split: str) -> Split:
    """What `save_to_disk` wrote."""

    def load(name: str) -> Any:
        return json.loads(read_all(locate(f"{folder}/{name}")))

    if "dataset_dict.json" in _paths_in(folder, 1):
        if split not in (splits := load("dataset_dict.json")["splits"]):
            raise _no_split(folder, split, splits)
        return _find_saved(os.path.join(folder, split), "train")
    state = load("state.json")
    if split not in ("train", state.get("_split")):
        raise _no_split(folder, split, [state.get("_split") or "train"])
    paths, order = (
        [os.path.join(folder, file["filename"]) for file in state.get(key) or ()]
        for key in ("_data_files", "_indices_data_files")
    )
    if order:  # `load_from_disk` ignores it, and so is no remedy
        raise SourceError(
            f"{folder} keeps its order of rows in a separate file; read it with "
            f"fl.read_arrow({paths!r}).select(fl.read_arrow({order!r}).column('indices'))"
        )
    if not paths:
        raise SourceError(f"{folder} holds no data: the dataset was empty when it was saved")
    shown = None if state.get("_output_all_columns") else state.get("_format_columns")
    return Split("arrow", paths, features=load("dataset_info.json").get("features") or {}, shown=shown)


def _find_via_builder(tree: _Tree, split: str, config: str | None, **arguments: Any) -> Split:
    name, folder = tree.name, ""
    try:
        builder = whole = _load_builder(name, config, arguments)
    except _NoConfig as error:
        if tree.has_configs or str(error) != "['default']":
            raise ConfigError(f"{name} has no config {config!r}; it has {error}") from None
        whole = _load_builder(name, None, arguments)
        paths = tree.data_paths(whole)
        folders = folder_configs(paths)
        folder = folders.get(str(config), str(config)) + "/"
        if not any(path.startswith(folder) for path in paths):
            raise ConfigError(f"{name} has no config {config!r}; it has {[*folders, 'default']}") from None
        builder = _load_builder(name, None, arguments | {"data_dir": folder[:-1]})
    files = _files_of(builder)
    if split not in files:
        raise _no_split(name, split, files)

    if not tree.has_configs and builder.config.name == "default":
        paths = [path.removeprefix(folder) for path in tree.data_paths(whole) if path.startswith(folder)]
        if config is None and not are_parts(choices := folder_configs(paths, split)):
            choices = {key: path for key, path in folder_configs(paths).items() if path in choices.values()} or choices
            raise ConfigError(
                f"{name} has a {split!r} split in each of several folders; pass one of {list(choices)} as `config=`, "
                "or config='default' to read them all as one"
            )
        taken = {key: {path.removeprefix(f"{tree.root}/{folder}") for path in own} for key, own in files.items()}
        if missed := left_out(sorted(set(paths).difference(*taken.values())), split, taken[split]):
            warn_caller(
                f"{tree.shown}: `datasets` takes {split!r} to be {len(files[split]):,} {builder.name} files, and "
                f"leaves out {len(missed):,} others, such as {missed[0]!r}; read those with an fl.read_* function, "
                "or if all have one format, list each split's files under `configs` in README.md"
            )
    features = builder.info.features or getattr(builder.config, "features", None) or whole.info.features
    return Split(
        builder.name,
        files[split],
        [paths for key, paths in files.items() if key != split],
        features.to_dict() if features else {},
        dict(vars(builder.config)),
        root=tree.root,
        media=tuple(suffix.lstrip(".") for kind in _MEDIA_SUFFIXES for suffix in getattr(builder, kind, ())),
    )


def _files_of(builder: Any) -> dict[str, list[str]]:
    return {str(key): list(paths) for key, paths in builder.config.data_files.items()}


def _load_builder(name: str, config: str | None, arguments: dict[str, Any]) -> Any:
    datasets = require("datasets", "read_hf", extra="hf")
    # Only version 3 knows this argument, and without it asks whether to run a repository's script.
    if datasets.__version__.startswith("3."):
        arguments = arguments | {"trust_remote_code": False}
    # An empty cache keeps `datasets` from falling back on an old copy of other files, and from leaving locks behind.
    with tempfile.TemporaryDirectory() as cache:
        try:
            return datasets.load_dataset_builder(name, config, cache_dir=cache, **arguments)
        except ValueError as error:
            if "Config name is missing" in str(error):
                choices = str(error).partition("configs:")[2].partition("\n")[0].strip()
                raise ConfigError(f"{name} has several configs; pass one of {choices} as `config=`") from None
            if "BuilderConfig" in str(error) and "not found" in str(error):
                raise _NoConfig(str(error).partition("Available:")[2].strip()) from None
            raise
