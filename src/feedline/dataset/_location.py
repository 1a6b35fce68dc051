"""Where a sample is stored."""

from typing import Any


class Location(dict[str, Any]):
    """One record of `Loader.locate`. It is a dict, so that it can be logged as JSON, whose keys are attributes too."""

    source: str | None  # its name in a mix; in a mix of mixes, the names from the outside in, joined by slashes
    file: Any  # a path or URL without credentials, a stream's shard, or `None`
    row: int  # from 0, within the file, or else within the source
    start: int | None  # the sample's tokens `start:stop` are in the packed row
    stop: int | None

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def make_location(file: Any, row: int, tokens: range | None = None) -> Location:
    start, stop = (None, None) if tokens is None else (tokens.start, tokens.stop)
    return Location(source=None, file=file, row=int(row), start=start, stop=stop)
