"""Builds the environment that an example's header names, from links to the distributions that are installed here."""

import ast
import contextlib
import importlib.metadata
import re
import shlex
import sys
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement


def read_requirements(example):
    """What the `pip install` lines of the example's docstring ask for. "." is feedline."""
    lines = re.findall(r"^ *pip install (.*)", ast.get_docstring(ast.parse(example.read_text())), re.MULTILINE)
    words = [word for line in lines for word in shlex.split(line, comments=True) if not word.startswith("-")]
    return [Requirement(re.sub(r"^\.", "feedline", word)) for word in words]


def _find_distributions(requirements):
    found, pending = {}, list(requirements)
    while pending:
        wanted = pending.pop()
        for extra in {"", *wanted.extras}:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                if (wanted.name, extra) not in found:
                    found[wanted.name, extra] = distribution = importlib.metadata.distribution(wanted.name)
                    needs = map(Requirement, distribution.requires or ())
                    pending += [one for one in needs if not one.marker or one.marker.evaluate({"extra": extra})]
    return found.values()


@contextlib.contextmanager
def environment_of(example, folder):
    """Within it, `sys.executable` is a Python that has only what the header installs."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    entries = {
        file.parts[0]: distribution.locate_file(file.parts[0])
        for distribution in _find_distributions(read_requirements(example))
        for file in distribution.files
    }
    for name in entries.keys() - {"..", "__pycache__"}:
        (packages / name).symlink_to(entries[name])
    own, sys.executable = sys.executable, str(folder / "bin" / "python")
    try:
        yield
    finally:
        sys.executable = own
