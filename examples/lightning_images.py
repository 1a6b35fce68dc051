"""Trains an image classifier with Lightning, and validates on each image exactly once.

    pip install ".[torch]" lightning
    python examples/lightning_images.py PHOTOS CHECKPOINTS --devices 2

PHOTOS has a folder per class. Run it again to go on from the last checkpoint, which holds the loader's place.
"""

import argparse

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import feedline as fl


class Classifier(L.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 16, 5, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, classes)
        )

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch["image"]), batch["label"])

    def on_validation_epoch_start(self):
        self.totals = torch.zeros(2, dtype=torch.int64, device=self.device)

    def validation_step(self, item):
        batch, info = item
        valid = torch.as_tensor(info.valid, device=self.device)  # False for the copies that pad the last step.
        correct = self.net(batch["image"]).argmax(1) == batch["label"]
        self.totals += torch.stack([correct[valid].sum(), valid.sum()])

    def on_validation_epoch_end(self):
        correct, seen = self.trainer.strategy.reduce(self.totals, reduce_op="sum").tolist()
        if not self.trainer.sanity_checking:
            self.print(f"epoch {self.current_epoch}: {correct} of {seen} correct")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("photos")
    parser.add_argument("checkpoints")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch", type=int, default=12, help="images per step, on all ranks together")
    args = parser.parse_args()

    photos = fl.read_images(args.photos)
    parts = photos.split({"train": 0.8, "val": 0.2})
    augment = fl.image.Decode(64, crop="random_resized", flip=True, normalize="imagenet")
    center = fl.image.Decode(64, crop="center", normalize="imagenet")
    shared = {"global_batch_size": args.batch, "output": "torch"}
    train = fl.Loader(parts["train"].shuffle().map(augment, field="image"), tail="drop", **shared)
    val = fl.Loader(parts["val"].map(center, field="image"), tail="pad", with_info=True, **shared)

    checkpoints = ModelCheckpoint(args.checkpoints, save_last=True)
    trainer = L.Trainer(devices=args.devices, max_epochs=args.epochs, callbacks=[checkpoints], logger=False)
    trainer.fit(Classifier(len(photos.classes)), train, val, ckpt_path="last")
