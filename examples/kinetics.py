"""Trains a video classifier from a manifest, and evaluates each video once, on a grid of views.

    pip install ".[torch,video]"
    torchrun --nproc-per-node 2 examples/kinetics.py VIDEOS train.csv val.csv

Each line of a manifest is a path below VIDEOS, a space and a label, as in most copies of Kinetics.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

import feedline as fl

parser = argparse.ArgumentParser()
parser.add_argument("videos")
parser.add_argument("train")
parser.add_argument("val")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batch", type=int, default=4, help="videos per step, on all ranks together")
parser.add_argument("--size", type=int, default=224)
args = parser.parse_args()

dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
device = torch.device("cuda", dist.get_node_local_rank()) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
root = os.path.abspath(args.videos)


def clips(manifest, **settings):
    rows = fl.read_csv(manifest, delimiter=" ", names=["path", "label"])
    clip = fl.video.Clip(16, stride=4, size=args.size, normalize="imagenet", layout="CTHW", **settings)
    return rows.map(lambda path: os.path.join(root, path), field="path", out="video").map(clip, field="video")


# Downloads of Kinetics always hold a few broken files. Each is replaced, so that the ranks stay in step, and marked.
shared = {"global_batch_size": args.batch, "on_error": "replace", "output": "torch", "device": device}
training = clips(args.train, crop="random_resized", flip=True)
train = fl.Loader(training.shuffle(), tail="drop", **shared)
val = fl.Loader(clips(args.val, crop="center", views=(4, 3)), tail="pad", with_info=True, **shared)

classes = int(training.column("label").max()) + 1
layers = [nn.Conv3d(3, 16, (2, 8, 8), (2, 8, 8)), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten()]
model = nn.Sequential(*layers, nn.Linear(16, classes)).to(device)
parallel = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for epoch in range(args.epochs):
    for batch in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(parallel(batch["video"]), batch["label"]).backward()
        optimizer.step()

    totals = torch.zeros(2, dtype=torch.int64, device=device)
    with torch.no_grad():
        for batch, info in val:
            views = batch["video"]  # A video's 12 views are one row, so no rank needs another's scores.
            scores = model(views.flatten(0, 1)).softmax(1).unflatten(0, views.shape[:2]).mean(1)
            valid = torch.as_tensor(info.valid, device=device)  # False for padding and for replacements.
            totals += torch.stack([(scores.argmax(1) == batch["label"])[valid].sum(), valid.sum()])
    dist.all_reduce(totals)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: {totals[0]} of {totals[1]} correct")

dist.destroy_process_group()
