"""One rank of the demo. It takes a step for each line on its input, and answers with what it received."""

import hashlib
import json
import sys
import warnings
from typing import Any

from feedline.errors import FeedlineError
from feedline.image import Decode
from feedline.loader._loader import Loader
from feedline.sources._images import read_images

MOST_IMAGES = 600  # which keeps the demo short on a folder of any size


def make_loader(folder: str, **topology: Any) -> Loader:
    images = read_images(folder)
    images = images.select(slice(None, None, -(-len(images) // MOST_IMAGES)))
    train = images.shuffle().map(Decode(224, crop="random_resized", flip=True), field="image")
    batch = min(48, max(3, len(images) // 24 * 6))
    return Loader(train, global_batch_size=batch, with_info=True, **topology)


def rows_of(batch: Any) -> list[list[str]]:
    """Each row's path, and a hash of its pixels."""
    pairs = zip(batch["path"], batch["image"], strict=True)
    return [[path, hashlib.sha256(pixels.tobytes()).hexdigest()] for path, pixels in pairs]


def serve(folder: str, state: Any) -> None:
    with make_loader(folder) as loader:  # the rank comes from the environment, as under torchrun
        if state is not None:
            loader.load_state_dict(state)
        for _, (batch, _info) in zip(sys.stdin, loader, strict=False):
            print(json.dumps([rows_of(batch), loader.state_dict()]), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the demo itself has shown them
    try:
        serve(sys.argv[1], json.loads(sys.argv[2]))
    except FeedlineError as error:
        sys.exit(f"feedline: {error}")
