"""One rank of a job that trains for an epoch through timm's factories, with each `--epoch-repeats`."""

import json
import sys
from pathlib import Path

import torch

from tests.compat.apart.real_timm import loader_of, ours, rows_in, theirs

folder, output = sys.argv[1:]
torch.distributed.init_process_group("gloo")
report = {}
for repeats in (0.0, 2.0, 1.5):
    options = {"is_training": True, "batch_size": 6, "repeats": repeats}
    loading = {"is_training": True, "num_workers": 2, "distributed": True}
    dataset, original = ours(folder, **options), theirs(folder, num_samples=48, root=output, **options)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(12, 3))
    optimizer, initial, batches = torch.optim.SGD(model.parameters(), 0.01), model.module.weight.tolist(), []
    dataset.set_epoch(0)
    for images, labels in loader_of(dataset, 6, **loading):
        torch.nn.functional.cross_entropy(model(images.flatten(1)), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        batches.append(rows_in(images))
    report[repeats] = {
        "batches": batches,
        "timms_length": len(loader_of(original, 6, **loading)),
        "initial": initial,
        "weights": model.module.weight.tolist(),
    }
Path(output, f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(report))
torch.distributed.destroy_process_group()
