"""One rank of the resume benchmark. With 0 steps it resumes; otherwise it runs them, and rank 0 saves."""

import json
import os
import sys
import time
import zlib
from pathlib import Path

import torch.distributed as dist

import feedline as fl
from benchmarks.bench_text import packed

if __name__ == "__main__":
    paths, tokenizer, folder, steps = sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4])
    dist.init_process_group("gloo")
    start = time.perf_counter()
    with fl.Loader(packed(paths, tokenizer), global_batch_size=24) as loader:
        opened, batches = time.perf_counter(), iter(loader)
        for _ in range(steps):
            next(batches)
            dist.barrier()  # as the gradients' exchange would
        if not steps:
            loader.load_state_dict(json.loads((folder / "state.json").read_text()))
        elif dist.get_rank() == 0:
            (folder / "state.json").write_text(json.dumps(loader.state_dict()))
        later = [next(batches)]
        times = {"seconds": time.perf_counter() - opened, "open_seconds": opened - start}
        later += [next(batches) for _ in range(10)]
    rows = [[zlib.crc32(row) for row in batch["tokens"]] for batch in later]
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps({"rows": rows, **times}))
    dist.barrier()
    os._exit(0)  # Gloo may deadlock as its group is destroyed
