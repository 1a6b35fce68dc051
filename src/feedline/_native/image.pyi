import enum
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

LIBJPEG_VERSION: int
VECTOR_KERNELS: str  # "AVX2", "NEON" or ""
LIBDEFLATE_VERSION: str
MOST_PNG_NOTE_BYTES: int
COMMON_VALUES: int  # of noise: they get 15 draws in 16
RARE_VALUES: int

class BadImage(Exception): ...

class Crop(enum.Enum):
    none = 0
    center = 1
    random_resized = 2
    random = 3
    pad = 4

class Interpolation(enum.Enum):
    nearest = 0
    bilinear = 1
    bicubic = 2
    lanczos = 3
    area = 4
    random = 5

class OperationKind(enum.Enum):
    color_jitter = 0
    grayscale = 1
    solarize = 2
    gaussian_blur = 3
    affine = 4
    rand_augment = 5
    trivial_augment = 6
    erase = 7

class CropRule:
    def __init__(
        self,
        size: tuple[int, int],
        crop: Crop,
        scale: tuple[float, float],
        ratio: tuple[float, float],
        cover: tuple[int, int],
        flip: bool,
        views: int,
        resize: tuple[int, int],
        fit: tuple[int, int, int],
        turns: bool,
        pads: bool,
        multiple: int,
        buckets: Sequence[tuple[int, int]],
    ) -> None: ...

class Operation:
    def __init__(
        self,
        kind: OperationKind,
        chance: float,
        ranges: Sequence[tuple[float, float]],
        count: int = 0,
        deviation: float = 0.0,
        increasing: bool = False,
        fill: Sequence[int] = (0, 0, 0),
        values: bytes = b"",
    ) -> None: ...

class Recipe:
    def __init__(
        self,
        rule: CropRule,
        interpolation: Interpolation,
        channels: int,
        planar: bool,
        element: int,
        gain: list[float],
        bias: list[float],
        halves: list[int],
        vector: bool,
        draft: bool,
        fill: Sequence[int],
        operations: list[Operation],
        salt: int,
    ) -> None: ...
    def result_size(self, image: tuple[int, int], key: int, /) -> tuple[int, int]: ...

class Placement:
    size: tuple[int, int]
    flipped: bool
    turns: int
    window: list[int]
    has_blanks: bool
    def __init__(self, recipe: Recipe, image: tuple[int, int], key: int, /) -> None: ...
    def move_boxes(self, boxes: NDArray[Any]) -> None: ...
    def move_points(self, points: NDArray[Any]) -> None: ...
    def find_sources(self, out: NDArray[Any]) -> None: ...

def to_result_sizes(fit: tuple[int, int, int], buckets: Sequence[tuple[int, int]], sizes: NDArray[Any]) -> None: ...
def render(recipe: Recipe, pictures: list[NDArray[Any]], orientation: int, key: int, out: NDArray[Any]) -> None: ...
def jpeg_size(file: Any, orient: bool, max_pixels: int) -> tuple[int, int] | None: ...
def jpeg_is_whole(file: Any) -> bool | None: ...
def entry_keys(files: list[Any]) -> list[int]: ...
def decode(
    recipes: list[Recipe],
    files: list[Any],
    keys: list[int],
    outs: Sequence[Sequence[NDArray[Any]]],
    entries: Sequence[bytes | None],
    wants_entries: bool,
    orient: bool,
    max_pixels: int,
    few_bytes: int,
) -> tuple[tuple[int, str] | None, list[int], dict[int, bytes]]:
    """Returns the row and cause of the first failure, the rows that are left to Pillow, and new entries by row."""

def build_entries(files: list[Any], entries: Sequence[bytes | None]) -> tuple[int, dict[int, bytes]]:
    """Returns how many of the entries are sound, and new ones by row."""

def png_sizes(recipe: Recipe, files: list[Any], orient: bool, max_pixels: int) -> list[tuple[int, int] | None]: ...
def png_ids(recipe: Recipe, file: Any, orient: bool, max_pixels: int) -> NDArray[Any] | None: ...
def decode_pngs(
    recipes: list[Recipe],
    files: list[Any],
    keys: list[int],
    outs: Sequence[Sequence[NDArray[Any]]],
    orient: bool,
    max_pixels: int,
) -> list[tuple[slice, float, bool, bool, bool] | None]:
    """Returns the fields of `_png.Cautions` for each file, or None for one that is left to Pillow."""
