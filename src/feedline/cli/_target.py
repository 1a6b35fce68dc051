"""Opens the dataset that a command line names, in whichever format its files have."""

import argparse
import collections
import contextlib
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Iterator
from typing import Any

import feedline as fl
from feedline.cli._text import format_count
from feedline.errors import ConfigError, SampleError, SourceError
from feedline.sources import _hf
from feedline.sources._registry import BY_SUFFIX, FORMATS, format_of
from feedline.storage._file import File, Missing
from feedline.storage._media import ListedUrl, MediaKind, locate_media
from feedline.storage._paths import check_options, in_full, is_folder, resolve
from feedline.storage._urls import child, is_url, plain_path, redact
from feedline.storage._walk import walk
from feedline.storage._zip import Archives

_FORMATS = FORMATS | {_hf.FORMAT.name: _hf.FORMAT}
_OPTIONS = {option.name: option for found in _FORMATS.values() for option in found.options}
_FIRST_SAMPLES = 16


def _formats_with(option: str) -> list[str]:
    return [found.name for found in _FORMATS.values() if any(own.name == option for own in found.options)]


def add_dataset_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a file, folder, zip archive, glob, brace pattern or URL"
    )
    group = parser.add_argument_group("reading")
    group.add_argument("--format", choices=list(_FORMATS), help="default: from the names of the files")
    group.add_argument("--storage-options", type=_json_object, metavar="JSON", help="options for fsspec")
    group.add_argument("--path-field", metavar="NAME", help="the field of a manifest that names each sample's file")
    group.add_argument("--root", metavar="DIR", help="where the relative paths of --path-field start")
    for name, option in _OPTIONS.items():
        group.add_argument(f"--{name}", type=option.parse, help=f"{', '.join(_formats_with(name))}: {option.help}")


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):  # argparse's own message would repeat the text, and any secret in it
        raise argparse.ArgumentTypeError("""it must be a JSON object, such as '{"anon": true}'""")
    return value


def guess_media_kind(path: str) -> str | None:
    """`"images"`, `"videos"` or `"audio"`, if the suffix of a path or URL says so."""
    found = format_of(path.partition("?")[0] if is_url(path) else path)
    return found.name if found and found.file_per_sample else None


def first_samples(dataset: "fl.Dataset") -> list[Any]:
    """Those of the first few that can be read. They stand for the rest in what their fields hold."""
    samples = []
    for index in range(min(len(dataset), _FIRST_SAMPLES)):
        with contextlib.suppress(SampleError, SourceError):
            samples.append(dataset[index])
    return samples


@dataclasses.dataclass
class Tally:
    files: int = 0
    size: int = 0


class Target:
    """What the arguments of `add_dataset_arguments` point at. Making one lists the files, and opens none."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._paths: list[str] = args.paths
        self._options = args.storage_options
        self._folder = _as_folder(self._paths[0], check_options(self._options)) if len(self._paths) == 1 else None
        self.tallies: dict[str, Tally] = collections.defaultdict(Tally)
        self.format: str = args.format or ("hf" if self._saved_by_hugging_face() else self._guess())
        # The fields that are known to hold media, with their kinds. For a manifest, `open` finds out.
        self.media = {self.format.removesuffix("s"): self.format} if self.is_media else {}
        self._settings = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
        for name in self._settings:
            if self.format not in (owners := _formats_with(name)):
                raise ConfigError(
                    f"--{name} is for --format {' or '.join(owners)}, and these files are read as {self.format}"
                )
        if args.root and not args.path_field:
            raise ConfigError("--root needs --path-field, the field whose paths start there")
        if args.format and args.format != "hf":
            self._count()

    def _saved_by_hugging_face(self) -> bool:
        def has(name: str) -> bool:
            if self._folder is None or is_url(self._folder):
                return False
            try:
                return bool(resolve(child(self._folder, name), (), None))
            except Missing:
                return False

        return has("dataset_dict.json") or (has("state.json") and has("dataset_info.json"))

    def _listing(self) -> Iterator[tuple[str, int]]:
        if self._folder is None:
            files = resolve(self._paths, tuple(BY_SUFFIX), self._options, compressed=True)
            yield from ((file.name, file.size) for file in files)
            return
        for folder in walk(self._folder, check_options(self._options), lambda name: format_of(name) is not None):
            yield from zip(folder.names, folder.sizes.tolist(), strict=True)

    def _count(self) -> None:
        for name, size in self._listing():
            # A pattern that names a file means it, whatever it is called.
            if found := _FORMATS[self._args.format] if self._args.format and self._folder is None else format_of(name):
                self.tallies[found.name].files += 1
                self.tallies[found.name].size += size

    def _guess(self) -> str:
        """The format with the most bytes, since a dataset often lies beside its labels or metadata."""
        self._count()
        if not self.tallies:
            shown = ", ".join(map(redact, self._paths))
            raise SourceError(f"no file of {shown} has a suffix that feedline knows; name the files and give --format")
        # A manifest, a table or videos are the dataset, however large the sound files beside them.
        return max(self.tallies, key=lambda name: (name != "audio", self.tallies[name].size))

    def files(self) -> list[File]:
        reader = _FORMATS[self.format]
        files = reader.find_files(self._paths, self._options)
        files = files if self._args.format or reader.finder else [f for f in files if format_of(f.name) is reader]
        if reader.table_source:  # a table's log may disown files that were listed
            self.tallies[self.format] = Tally(len(files), sum(file.size for file in files))
        return files

    @property
    def is_media(self) -> bool:
        """Whether each file is a sample."""
        return _FORMATS[self.format].file_per_sample

    def open(self, files: list[File] | None = None) -> "fl.Dataset":
        """The whole dataset, as a program would open it, or the part of it in `files`."""
        read, settings = _FORMATS[self.format].read, self._settings
        if self.format == "hf":
            if len(self._paths) > 1:
                raise ConfigError(f"a Hugging Face dataset has one name, not {len(self._paths)}")
            dataset = read(self._paths[0], storage_options=self._options, **settings)
        elif not self.is_media:
            dataset = read(files or self.files(), storage_options=self._options, **settings)
        elif self._folder is not None:
            dataset = read(self._folder, storage_options=self._options)
        else:
            dataset = self._loose_media()
        return self._following_paths(dataset) if self._args.path_field else dataset

    def open_with_sidecars(self, sidecars: dict[str, str]) -> "fl.Dataset | None":
        """For a folder of images, the samples of `open` with sidecars that they may well lack."""
        if self.format != "images" or self._folder is None:
            return None
        with warnings.catch_warnings(action="ignore"):  # `open` has given those that matter
            return fl.read_images(self._folder, sidecars=sidecars, storage_options=self._options)

    def _loose_media(self) -> "fl.Dataset":
        if self.format != "images":
            [field] = self.media
            return fl.from_sequence([{field: ListedUrl.of(file), "path": file.name} for file in self.files()])
        rows = fl.from_sequence([{"image": file.url, "path": file.name} for file in self.files()])
        return rows.map(fl.ReadFile(storage_options=self._options), field="image")

    def _following_paths(self, manifest: "fl.Dataset") -> "fl.Dataset":
        """Adds `"video"` or `"audio"`, a whole path, or `"image"`, the bytes, as a training script would."""
        field, root = self._args.path_field, plain_path(self._args.root or ".")
        rows = first_samples(manifest)
        paths = [row[field] for row in rows if isinstance(row.get(field), str)]
        if rows and not paths:
            raise ConfigError(f"--path-field {field} is not a field of text; the fields are {', '.join(rows[0])}")
        kinds = set(map(guess_media_kind, paths))
        if "videos" in kinds or kinds == {"audio"}:
            kind: MediaKind = "video" if "videos" in kinds else "audio"
            self.media = {kind: "videos" if kind == "video" else kind}
            return manifest.map(functools.partial(_media_at, kind, root, self._options), field=field, out=kind)
        self.media = {"image": "images"}
        return manifest.map(fl.ReadFile(root, storage_options=self._options), field=field, out="image")

    def left_out(self) -> list[str]:
        """A line for each other format among the files."""
        # `--format` chooses among a folder's files, but is forced on those that are named.
        advice = "give --format {} for those" if self._folder else "name those by themselves, and give --format {}"
        return [
            f"{format_count(tally.files, name.removesuffix('s') + ' file')}; {advice.format(name)}"
            for name, tally in self.tallies.items()
            if name != self.format
        ]


def _media_at(kind: MediaKind, root: str, storage_options: dict[str, Any] | None, path: str) -> str:
    path = path if is_url(path) or os.path.isabs(path) else child(root, path)
    path = in_full(path, Archives(storage_options or {}))
    return ListedUrl.of(locate_media(path, storage_options, kind)) if is_url(path) else path


def _as_folder(given: str, options: dict[str, Any]) -> str | None:
    archives = Archives(options)
    path = in_full(plain_path(given), archives)
    if not is_url(path) or archives.find(path):
        return path if is_folder(path, options) else None
    place = path.partition("?")[0]
    named_like_one = not set(place) & set("*{") and (place.endswith("/") or "." not in place.rpartition("/")[2])
    return path if named_like_one else None
