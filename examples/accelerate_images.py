"""Trains an image classifier with Accelerate, and validates on each image exactly once.

    pip install ".[torch]" accelerate
    torchrun --nproc-per-node 2 examples/accelerate_images.py PHOTOS CHECKPOINT

PHOTOS has a folder per class. Run it again, on any number of processes, and it goes on from the folder CHECKPOINT.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch import nn

import feedline as fl
from feedline.torch import prepare

parser = argparse.ArgumentParser()
parser.add_argument("photos")
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batch", type=int, default=12, help="images per step, on all processes together")
args = parser.parse_args()

# With split_batches, the scheduler advances once for each step, whatever the number of processes.
splitting = DataLoaderConfiguration(split_batches=True)
accelerator = Accelerator(cpu=not torch.cuda.is_available(), dataloader_config=splitting)

photos = fl.read_images(args.photos)
parts = photos.split({"train": 0.8, "val": 0.2})
augment = fl.image.Decode(64, crop="random_resized", flip=True, normalize="imagenet")
center = fl.image.Decode(64, crop="center", normalize="imagenet")
train = fl.Loader(parts["train"].shuffle().map(augment, field="image"), global_batch_size=args.batch, tail="drop")
val = fl.Loader(parts["val"].map(center, field="image"), global_batch_size=args.batch)
train, val = prepare(accelerator, train), prepare(accelerator, val)

model = nn.Sequential(
    nn.Conv2d(3, 16, 5, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, len(photos.classes))
)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=len(train))
model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
if args.checkpoint.exists():
    accelerator.load_state(args.checkpoint)

for epoch in range(train.epoch, args.epochs):
    for step, batch in enumerate(train, 1):
        optimizer.zero_grad()
        accelerator.backward(nn.functional.cross_entropy(model(batch["image"]), batch["label"]))
        optimizer.step()
        scheduler.step()
        if step % 100 == 0:
            accelerator.save_state(args.checkpoint)

    with torch.no_grad():
        hits = [accelerator.gather_for_metrics(model(batch["image"]).argmax(1) == batch["label"]) for batch in val]
    correct = torch.cat(hits)
    accelerator.print(f"epoch {epoch}: {correct.sum()} of {len(correct)} correct")
    accelerator.save_state(args.checkpoint)

accelerator.wait_for_everyone()
accelerator.end_training()
