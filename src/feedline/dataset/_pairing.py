"""Pairs the samples of `fl.zip` by name, and notices image folders that should have been."""

import collections
import os
import warnings
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

import numpy as np

from feedline.dataset._content import Content
from feedline.dataset._dataset import Dataset
from feedline.dataset._map import MapEach, MapMany
from feedline.dataset._protocols import declares
from feedline.dataset._read import Read
from feedline.dataset._stems import differing_affixes, last_parts, stem_of, without_affixes, without_suffix
from feedline.dataset._subset import Subset
from feedline.errors import ConfigError
from feedline.storage._urls import is_url, redact

_COMPARED = 4096  # positions at most, so that zipping large folders stays quick


def pair_by_stem(datasets: Mapping[str, Dataset], field: str) -> dict[str, Content]:
    """Each dataset's samples, in the order that their partners have in the first."""
    paths = {name: _read_paths(name, dataset, field) for name, dataset in datasets.items()}
    keys = _unique_keys(paths, field)
    shared = set.intersection(*map(set, keys.values()))
    if any(len(own) > len(shared) for own in keys.values()):
        raise ConfigError(_explain_unpaired(paths, keys, shared, field))
    order, contents = next(iter(keys.values())), {}
    for name, own in keys.items():
        contents[name] = datasets[name]._content
        if own != order:
            place = {key: index for index, key in enumerate(own)}
            contents[name] = Subset(contents[name], np.array([place[key] for key in order], np.int64))
    return contents


def _read_paths(name: str, dataset: Dataset, field: str) -> list[str]:
    if stage := _whole_sample_stage(dataset._content, field):
        raise ConfigError(
            f"fl.zip(on={field!r}) would have to read all of {name} to pair it, since its {stage.label} takes whole "
            f"samples and may change {field!r}; give that map a field=, or apply it after fl.zip"
        )
    try:
        values = dataset.column(field)
    except ConfigError as error:
        raise ConfigError(f"fl.zip(on={field!r}) cannot pair {name}: {error}") from None
    for index, value in enumerate(values):
        if not isinstance(value, str | os.PathLike | int | np.integer):
            raise ConfigError(
                f"fl.zip(on={field!r}) pairs by paths, names or whole numbers, and {dataset._content.describe(index)} "
                f"of {name} has {value!r:.60} there; name another field, or leave that sample out"
            )
    return list(map(str, values))


def _whole_sample_stage(content: Content, field: str) -> Content | None:
    """A transform that must be run to get `field`, and that needs every other field too."""
    if isinstance(content, MapEach | MapMany) and (content.out == field or not isinstance(content.out, str)):
        if not isinstance(content.field, str):
            return content
        field = content.field
    return next(filter(None, (_whole_sample_stage(child, field) for child in content.children)), None)


def _unique_keys(paths: Mapping[str, list[str]], field: str) -> dict[str, list[str]]:
    """The stems, with as few of their folders as it takes to tell apart the samples of every dataset."""
    first = set(next(iter(paths.values())))
    if all(len(own) == len(first) and set(own) == first for own in paths.values()):
        return dict(paths)  # keys such as `2020.a` and `2020.b` only look as if they shared a stem
    whole = {name: list(map(without_suffix, own)) for name, own in paths.items()}
    for name, own in whole.items():
        if repeated := [key for key, count in collections.Counter(own).items() if count > 1]:
            twins = [path for path, key in zip(paths[name], own, strict=True) if key == repeated[0]]
            others = f", as do the samples of {len(repeated) - 1:,} more stems" * (len(repeated) > 1)
            raise ConfigError(
                f"fl.zip(on={field!r}) cannot tell which partner is whose: in {name}, {_some(twins)} share a folder "
                f"and a stem{others}; rename all but one, or leave them out with {name}.select(...)"
            )
    depth = 1
    while True:
        keys = {name: [last_parts(path, depth) for path in own] for name, own in whole.items()}
        if all(len(set(own)) == len(own) for own in keys.values()):
            return keys
        depth += 1


def _explain_unpaired(
    paths: Mapping[str, list[str]], keys: Mapping[str, list[str]], shared: set[str], field: str
) -> str:
    found = []
    for name, own in paths.items():
        if alone := [path for path, key in zip(own, keys[name], strict=True) if key not in shared]:
            found.append(f"{len(alone):,} of {len(own):,} samples of {name} ({_some(alone)})")
    message = f"fl.zip(on={field!r}) found no partner for {' and for '.join(found)}. "
    if renamings := _renamings(paths, field):
        return f"{message}The names differ by a constant part; take it off first: {' and '.join(renamings)}"
    if any("/" in key for own in keys.values() for key in own):
        message += "Some stems occur in several folders, so the folders must agree too. "
    return f"{message}Add the missing partners, or leave these samples out with select(...)"


def _renamings(paths: Mapping[str, list[str]], field: str) -> list[str]:
    """Code that takes off each dataset's own prefix and suffix, if more stems agree after it has run."""
    stems = {name: list(map(stem_of, own)) for name, own in paths.items()}
    code, renamed = [], []
    for (name, own), (prefix, suffix) in zip(paths.items(), differing_affixes(list(stems.values())), strict=True):
        calls = ""
        if prefix:
            slash = "/" * all("/" in path for path in own)
            own = [path.replace(slash + prefix, slash, 1) for path in own]
            calls += f".replace({slash + prefix!r}, {slash!r}, 1)"
        if suffix and all(f"{suffix}." in path for path in own):
            own = [path.replace(f"{suffix}.", ".") for path in own]
            calls += f".replace({suffix + '.'!r}, '.')"
        elif suffix:
            own = [path.removesuffix(suffix) for path in own]
            calls += f".removesuffix({suffix!r})"
        renamed.append(set(map(stem_of, own)))
        if calls:
            code.append(f"{name}.map(lambda path: path{calls}, field={field!r})")
    agreeing = set.intersection(*renamed)
    helps = len(agreeing) > len(set.intersection(*map(set, stems.values())))
    return code if helps and all(any(map(str.isalnum, stem)) and stem[0] != "." for stem in agreeing) else []


def _some(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - 3:,} more" * (len(paths) > 3)
    return ", ".join(repr(redact(path)) for path in paths[:3]) + more


def warn_of_mismatched_stems(contents: Mapping[str, Content]) -> None:
    """For contents of one size that are zipped by position. Nothing is read, and no transform is run."""
    folders = {name: content for name, content in contents.items() if _is_file_per_sample(content)}
    if len(folders) < 2:
        return
    size = next(iter(folders.values())).size
    ids = np.linspace(0, size - 1, min(size, _COMPARED)).round().astype(np.int64).tolist()
    (first, files), *others = ((name, [_file_name(content, i) for i in ids]) for name, content in folders.items())
    expected = without_affixes(list(map(stem_of, files)))
    for name, own in others:
        for at, core in enumerate(without_affixes(list(map(stem_of, own)))):
            if core != expected[at] and stem_of(own[at]) != stem_of(files[at]):
                warnings.warn(
                    f"fl.zip pairs by position, and at position {ids[at]:,} {files[at]!r} of {first} meets {own[at]!r} "
                    f'of {name}; to pair by name, write fl.zip(on="path", ...), or ignore this warning if the images '
                    "are not meant to match",
                    stacklevel=3,
                )
                return


def _is_file_per_sample(content: Content) -> bool:
    leaves = (node for node in content.walk() if not node.children)
    return all(isinstance(node, Read) and declares(node.source, "_file_per_sample_") for node in leaves)


def _file_name(content: Content, sample: int) -> str:
    file = next(content.locate(sample, None)).file
    return last_parts(unquote(file) if is_url(file) else file, 1)
