"""Two ranks with several streams that look alike, and a preview on rank 0 alone. Rank 0 saves each."""

import itertools
import json
import sys
from pathlib import Path

import feedline as fl


def filtered(folder, divisor):
    return fl.read_jsonl(folder / "train", stream=True).shuffle(lanes=4).filter(lambda row: row["id"] % divisor)


def make_datasets(folder):
    plain = [fl.read_jsonl(folder / name, stream=True).shuffle(lanes=4, window=70_000) for name in ("train", "val")]
    return [*plain, *(filtered(folder, divisor) for divisor in (3, 5))]


if __name__ == "__main__":
    import torch.distributed as dist
    from farewell import leave_group

    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        next(iter(fl.Loader(filtered(folder, 3), 4, workers=0)))
    loaders = [fl.Loader(data, 4, workers=0, collate=list) for data in make_datasets(folder)]
    for loader in loaders:
        with loader:  # closing posts the last bookmarks
            list(itertools.islice(loader, 70))
    dist.barrier()
    if dist.get_rank() == 0:
        (folder / "states.json").write_text(json.dumps([loader.state_dict() for loader in loaders]))
    leave_group()
