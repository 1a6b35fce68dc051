"""Prints what a test environment asks for directly, so that pyproject.toml alone states the minimums."""

import argparse
import re
import sys
import tomllib
from pathlib import Path

HERE = Path(__file__).parent
PYPROJECT = tomllib.loads((HERE.parent / "pyproject.toml").read_text())
REQUIRED = [*PYPROJECT["build-system"]["requires"], *PYPROJECT["project"]["dependencies"]]
OPTIONAL = [line for extra in PYPROJECT["project"]["optional-dependencies"].values() for line in extra]


def read(path):
    return [text for line in path.read_text().splitlines() if (text := line.partition("#")[0].strip())]


def name(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def pin(requirement):
    """The version after `==` without its trailing zeros, or `None`."""
    match = re.match(r"[^;]*?==\s*([\w.]+)", requirement)
    return match and re.sub(r"(\.0)+$", "", match[1])


def at_minimum(requirement):
    if ">=" not in requirement.partition(";")[0]:
        sys.exit(f"{requirement!r} in pyproject.toml has no minimum: give it one with '>='.")
    return requirement.replace(">=", "==", 1)


def compose(environment):
    listed = read(HERE / "test.txt")
    if environment == "minimum":
        declared = set(map(name, REQUIRED + OPTIONAL))
        return [*map(at_minimum, REQUIRED + OPTIONAL), *(line for line in listed if name(line) not in declared)]
    if environment == "frameworks":
        listed += read(HERE / "frameworks.txt")
    names = set(map(name, listed))
    return [*REQUIRED, *(line for line in OPTIONAL if name(line) in names), *listed]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", choices=["test", "frameworks", "minimum"])
    parser.add_argument("--check", type=Path, metavar="LOCK", help="fail if LOCK lacks a requirement or pins another")
    arguments = parser.parse_args()
    requirements = compose(arguments.environment)
    if arguments.check:
        # pip would take the newest release of a package that its constraints do not name.
        locked = {(name(line), version) for line in read(arguments.check) for version in (pin(line), None)}
        if stale := [line for line in requirements if (name(line), pin(line)) not in locked]:
            sys.exit(f"{arguments.check} is out of date for {', '.join(stale)}: run 'make lock'.")
    print(*requirements, sep="\n")


if __name__ == "__main__":
    main()
