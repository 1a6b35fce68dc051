"""Where a stream's items come from. An origin travels with its item, since no id leads back to it."""

from typing import NamedTuple, TypeAlias


class RecordOrigin(NamedTuple):
    shard: int
    row: int
    file: str | None = None  # `None` for `from_iterable`
    byte: int | None = None
    part: int = 0  # from whose start `row` counts

    def __str__(self) -> str:
        if self.file is None:
            return f"item {self.row} of shard {self.shard} of the stream"
        if self.part and self.byte is not None:
            return f"the row at byte {self.byte:,} of {self.file}"
        within = f"part {self.part} of " if self.part else ""
        return f"row {self.row} of {within}{self.file}" + ("" if self.byte is None else f" (at byte {self.byte:,})")


class PackedOrigin(NamedTuple):
    pieces: list[tuple["Origin", int, int]]  # each document, and where its tokens in the row start and stop

    def __str__(self) -> str:
        return f"a packed row of {self.pieces[0][0]}" + (f" and {len(self.pieces) - 1} more" if self.pieces[1:] else "")


Origin: TypeAlias = RecordOrigin | PackedOrigin
