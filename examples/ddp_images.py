"""Trains an image classifier with DDP, and validates on each image exactly once.

    pip install ".[torch]"
    torchrun --nproc-per-node 2 examples/ddp_images.py PHOTOS CHECKPOINT

PHOTOS has a folder per class. Stop it at any time and run it again, on any number of ranks: it goes on from CHECKPOINT.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import feedline as fl

parser = argparse.ArgumentParser()
parser.add_argument("photos")
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batch", type=int, default=12, help="images per step, on all ranks together")
args = parser.parse_args()

dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
device = torch.device("cuda", dist.get_node_local_rank()) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)

photos = fl.read_images(args.photos)
parts = photos.split({"train": 0.8, "val": 0.2})
augment = fl.image.Decode(64, crop="random_resized", flip=True, normalize="imagenet")
center = fl.image.Decode(64, crop="center", normalize="imagenet")
shared = {"global_batch_size": args.batch, "output": "torch", "device": device}
train = fl.Loader(parts["train"].shuffle().map(augment, field="image"), tail="drop", **shared)
val = fl.Loader(parts["val"].map(center, field="image"), tail="pad", with_info=True, **shared)

model = nn.Sequential(
    nn.Conv2d(3, 16, 5, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, len(photos.classes))
).to(device)
optimizer = torch.optim.AdamW(model.parameters())
stateful = {"model": model, "optimizer": optimizer, "loader": train}
if args.checkpoint.exists():
    for name, state in torch.load(args.checkpoint, map_location=device).items():
        stateful[name].load_state_dict(state)
parallel = nn.parallel.DistributedDataParallel(model)


def save():
    if dist.get_rank() == 0:  # The loader's state is the same on every rank.
        partial = args.checkpoint.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in stateful.items()}, partial)
        partial.replace(args.checkpoint)


for epoch in range(train.epoch, args.epochs):
    for step, batch in enumerate(train, 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(parallel(batch["image"]), batch["label"]).backward()
        optimizer.step()
        if step % 100 == 0:
            save()
    save()

    totals = torch.zeros(2, dtype=torch.int64, device=device)
    with torch.no_grad():
        for batch, info in val:
            valid = torch.as_tensor(info.valid, device=device)  # False for the copies that pad the last step.
            correct = model(batch["image"]).argmax(1) == batch["label"]
            totals += torch.stack([correct[valid].sum(), valid.sum()])
    dist.all_reduce(totals)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: {totals[0]} of {totals[1]} correct")

dist.destroy_process_group()
