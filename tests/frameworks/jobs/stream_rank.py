"""A rank that streams packed rows under torch or JAX. Rank 0 alone saves, or all resume from its state."""

import json
import sys
import time
from pathlib import Path

import feedline as fl

seen = []


def make_loader(folder, **options):
    def tokenise(row):
        seen.append(row["id"])
        return {"tokens": [row["id"]] * len(row["text"])}

    rows = fl.read_jsonl(folder / "data", stream=True).map(tokenise).shuffle(lanes=8).pack(256)
    return fl.Loader(rows, global_batch_size=24, workers=0, **options)


def main(folder, steps, rank, barrier):
    path = folder / "state.json"
    with make_loader(folder) as loader:
        if resumes := path.exists():
            loader.load_state_dict(json.loads(path.read_text()))
        batches = iter(loader)
        rows = [next(batches)["tokens"].tolist() for _ in range(steps)]
        barrier()
        deadline = time.monotonic() + 30
        while rank == 0 and not resumes and time.monotonic() < deadline:  # until the last bookmarks have been posted
            path.write_text(json.dumps(state := loader.state_dict()))
            counts = [bookmark[1] for bookmark in state["bookmarks"][0][2]]
            if len(counts) == 8 and min(counts) > 256 * (3 * steps - 16):
                break
            time.sleep(0.05)
        barrier()
    (folder / f"rank{rank}.json").write_text(json.dumps({"rows": rows, "tokenised": len(seen)}))


if __name__ == "__main__":
    if sys.argv[3:]:
        import jax
        from jax._src.distributed import global_state

        address, host, names = sys.argv[3], int(sys.argv[4]), iter("ab")
        jax.config.update("jax_cpu_collectives_implementation", None)  # they would listen on the host's own address
        jax.distributed.initialize(
            address, 2, host, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
        main(
            Path(sys.argv[1]), int(sys.argv[2]), host, lambda: global_state.client.wait_at_barrier(next(names), 60_000)
        )
    else:
        import torch.distributed as dist
        from farewell import leave_group

        dist.init_process_group("gloo")
        main(Path(sys.argv[1]), int(sys.argv[2]), dist.get_rank(), dist.barrier)
        leave_group()
