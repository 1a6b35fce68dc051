"""One of two JAX hosts, with two CPU devices each: loads global arrays, stops, and resumes on another sharding."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline as fl

ROWS = 42


class Rows:
    def __init__(self):
        self.read = []

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.read.append(int(index))
        return {"id": index, "x": np.arange(4) + 10 * index}


def load(sharding, state=None, steps=None):
    rows = Rows()
    loader = fl.Loader(fl.from_sequence(rows).shuffle(), global_batch_size=8, workers=0, output="jax", device=sharding)
    if state:
        loader.load_state_dict(state)
    ids = []
    for batch in loader:
        # Each global row that this host's devices hold, with its id; -1 for the other host's.
        held = np.full(batch["id"].shape, -1)
        for shard in batch["id"].addressable_shards:
            held[shard.index] = shard.data
        for shard in batch["x"].addressable_shards:
            np.testing.assert_array_equal(shard.data, (10 * held[:, None] + np.arange(4))[shard.index])
        ids.append(held.tolist())
        if len(ids) == steps:
            break
    return {"ids": ids, "read": rows.read, "state": loader.state_dict()}


if __name__ == "__main__":
    folder, address, host = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    # Loading needs no collectives, which would listen on the host's own address.
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        address, 2, int(host), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    devices = np.array(jax.devices())
    by_rows = NamedSharding(Mesh(devices, ("data",)), PartitionSpec("data"))
    interleaved = NamedSharding(Mesh(devices[[0, 2, 1, 3]], ("data",)), PartitionSpec("data"))
    grid = NamedSharding(Mesh(devices.reshape(2, 2), ("data", "model")), PartitionSpec("data", "model"))
    report = {"whole": load(by_rows), "interleaved": load(interleaved), "stopped": load(by_rows, steps=2)}
    report["resumed"] = load(grid, report["stopped"]["state"])
    plain = fl.Loader(fl.from_sequence(Rows()).shuffle(), global_batch_size=8, workers=0, output="jax")
    report["by_host"] = [batch["id"].tolist() for batch in plain]
    Path(folder, f"rank{host}.json").write_text(json.dumps(report))
    jax.distributed.shutdown()
