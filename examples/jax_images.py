"""Trains a linear image classifier with JAX, on batches that arrive sharded over all devices.

    pip install ".[jax]"
    XLA_FLAGS=--xla_force_host_platform_device_count=4 python examples/jax_images.py PHOTOS CHECKPOINT.npz

PHOTOS has a folder per class. Run it again, on any number of devices, to go on from the checkpoint.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline as fl

parser = argparse.ArgumentParser()
parser.add_argument("photos")
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batch", type=int, default=8, help="images per step, on all devices together")
args = parser.parse_args()

photos = fl.read_images(args.photos)
augment = fl.image.Decode(32, crop="random_resized", flip=True, normalize="imagenet", layout="HWC")
by_rows = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
data = photos.shuffle().map(augment, field="image")
loader = fl.Loader(data, global_batch_size=args.batch, tail="drop", output="jax", device=by_rows)

weights = np.zeros((32 * 32 * 3, len(photos.classes)), np.float32)
if args.checkpoint.exists():
    with np.load(args.checkpoint) as saved:
        weights = saved["weights"]
        loader.load_state_dict(json.loads(saved["loader"].item()))


@jax.jit
def step(weights, images, labels):
    def loss(weights):
        scores = jax.nn.log_softmax(images.reshape(len(images), -1) @ weights)
        return -jnp.mean(jnp.sum(scores * jax.nn.one_hot(labels, scores.shape[1]), axis=1))

    value, gradient = jax.value_and_grad(loss)(weights)
    return weights - 1e-4 * gradient, value


for epoch in range(loader.epoch, args.epochs):
    for batch in loader:
        weights, loss = step(weights, batch["image"], batch["label"])
    with args.checkpoint.open("wb") as file:
        np.savez(file, weights=weights, loader=json.dumps(loader.state_dict()))
    print(f"epoch {epoch}: loss {loss:.3f} on {len(batch['image'].sharding.device_set)} devices")
