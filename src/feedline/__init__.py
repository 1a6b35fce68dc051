"""feedline loads training data: the same batches on any topology, resumable anywhere."""

import importlib
from typing import TYPE_CHECKING, Any

from feedline.errors import ConfigError, FeedlineError, NotReady, SampleError, SourceError, StateError, WorkerError

if TYPE_CHECKING:
    from feedline import audio, image, testing, text, video
    from feedline import compat as compat
    from feedline import torch as torch
    from feedline.collation._pad import pad_collate
    from feedline.collation._varlen import varlen_collate
    from feedline.dataset._columns import Columns
    from feedline.dataset._combine import concat, mix, zip
    from feedline.dataset._dataset import Dataset
    from feedline.dataset._protocols import Source, Transform
    from feedline.loader._loader import Loader
    from feedline.plan._mesh import Mesh
    from feedline.sources._arrays import from_arrays
    from feedline.sources._arrow import read_arrow
    from feedline.sources._audio import read_audio
    from feedline.sources._csv import read_csv
    from feedline.sources._hf import read_hf
    from feedline.sources._images import read_images
    from feedline.sources._iterable import from_iterable
    from feedline.sources._jsonl import read_jsonl
    from feedline.sources._parquet import read_parquet
    from feedline.sources._read_file import ReadFile
    from feedline.sources._sequence import from_sequence
    from feedline.sources._tar import read_tar
    from feedline.sources._tokens import read_tokens
    from feedline.sources._videos import read_videos

__version__ = "0.1.0"

__all__ = [
    "Columns",
    "ConfigError",
    "Dataset",
    "FeedlineError",
    "Loader",
    "Mesh",
    "NotReady",
    "ReadFile",
    "SampleError",
    "Source",
    "SourceError",
    "StateError",
    "Transform",
    "WorkerError",
    "audio",
    "concat",
    "from_arrays",
    "from_iterable",
    "from_sequence",
    "image",
    "mix",
    "pad_collate",
    "read_arrow",
    "read_audio",
    "read_csv",
    "read_hf",
    "read_images",
    "read_jsonl",
    "read_parquet",
    "read_tar",
    "read_tokens",
    "read_videos",
    "testing",
    "text",
    "varlen_collate",
    "video",
    "zip",
]

# Names load on first use, so that a program, and each worker process, imports only the formats that it reads.
_HOMES = {
    "Columns": "dataset._columns",
    "Dataset": "dataset._dataset",
    "Loader": "loader._loader",
    "Mesh": "plan._mesh",
    "ReadFile": "sources._read_file",
    "Source": "dataset._protocols",
    "Transform": "dataset._protocols",
    "concat": "dataset._combine",
    "from_arrays": "sources._arrays",
    "from_iterable": "sources._iterable",
    "from_sequence": "sources._sequence",
    "mix": "dataset._combine",
    "pad_collate": "collation._pad",
    "read_arrow": "sources._arrow",
    "read_audio": "sources._audio",
    "read_csv": "sources._csv",
    "read_hf": "sources._hf",
    "read_images": "sources._images",
    "read_jsonl": "sources._jsonl",
    "read_parquet": "sources._parquet",
    "read_tar": "sources._tar",
    "read_tokens": "sources._tokens",
    "read_videos": "sources._videos",
    "varlen_collate": "collation._varlen",
    "zip": "dataset._combine",
}
_SUBMODULES = ("audio", "compat", "image", "testing", "text", "torch", "video")


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"feedline.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'feedline' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"feedline.{_HOMES[name]}"), name)
        return value
