"""Asks `datasets` which files make up a split, and what its card says about them."""

import tempfile
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline._optional import require
from feedline.errors import ConfigError
from feedline.sources._huggingface._layout import are_parts, data_paths, folder_configs, left_out
from feedline.sources._tables._source import format_names, warn_caller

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


class FileTree(NamedTuple):
    """A dataset's files, on the Hub or in a folder."""

    name: str  # as `datasets` is given it
    root: str  # with which `datasets` starts its paths
    paths: list[str]  # relative to that
    has_configs: bool  # whether a card lists them
    shown: str  # in warnings, since `name` may be a stand-in

    def data_paths(self, builder: Any) -> list[str]:
        taken = (path.removeprefix(f"{self.root}/") for paths in _files_of(builder).values() for path in paths)
        return data_paths({*self.paths, *taken}, builder.name)


class _NoConfig(ConfigError):
    """Its text is the list of the configs that there are."""


def no_split(name: str, split: str, available: Any) -> ConfigError:
    advice = "; take parts with select(), and join splits with fl.concat" if set(split) & set("[+") else ""
    return ConfigError(f"{name} has no split {split!r}; it has {format_names(map(str, available))}{advice}")


def find_via_builder(tree: FileTree, split: str, config: str | None, **arguments: Any) -> Split:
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
        raise no_split(name, split, files)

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
