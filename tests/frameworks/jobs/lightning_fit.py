"""Fits with Lightning's own DDP launcher, then resumes from checkpoints taken at every kind of moment."""

import json
import sys
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

import feedline as fl

TRAIN_ROWS, VAL_ROWS, BATCH = 20, 13, 4


def rows(count):
    return fl.from_arrays(id=np.arange(count))


def train_loader(endless=False):
    if endless:
        data = rows(TRAIN_ROWS).shuffle().repeat()
        return fl.Loader(data, global_batch_size=BATCH, steps_per_epoch=3, output="torch", workers=1)
    return fl.Loader(rows(TRAIN_ROWS).shuffle(), global_batch_size=BATCH, output="torch", workers=1)


class Recorder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.seen = []
        self.validations = []

    def on_train_start(self):
        self.default_workers = fl.Loader(range(8), BATCH, rank=0, world_size=1).report().workers

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)

    def training_step(self, batch):
        self.seen.append(batch["id"].tolist())
        return self.layer(batch["id"].float()[:, None]).mean()

    def on_validation_epoch_start(self):
        self.validations.append([])

    def validation_step(self, item):
        batch, info = item
        self.validations[-1].append(batch["id"][info.valid].tolist())


def fit(folder, *, resume=None, save=None, validate=True, endless=False, **options):
    train = train_loader(endless)
    val = fl.Loader(rows(VAL_ROWS), global_batch_size=BATCH, tail="pad", with_info=True, output="torch", workers=1)
    length = len(train)  # As scripts do for a scheduler: on rank 0, before any process group exists.
    model = Recorder()
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=save is not None,
        callbacks=[] if save is None else [ModelCheckpoint(folder, "{step}", save_top_k=-1, **save)],
        **({"max_epochs": 3} | options),
    )
    trainer.fit(model, train, val if validate else None, ckpt_path=resume and folder / f"step={resume}.ckpt")
    return {"seen": model.seen, "validations": model.validations, "length": length, "workers": model.default_workers}


class TensorParallel(Recorder):
    def __init__(self, with_mesh):
        super().__init__()
        self.with_mesh = with_mesh

    def configure_model(self):
        pass

    def train_dataloader(self):
        options = {"mesh": self.trainer.strategy.device_mesh, "split_by": "data_parallel"} if self.with_mesh else {}
        return fl.Loader(rows(8), global_batch_size=BATCH, output="torch", workers=0, **options)


def fit_tensor_parallel(with_mesh):
    model, strategy = TensorParallel(with_mesh), ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    try:
        L.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, barebones=True).fit(model)
    except fl.ConfigError as error:
        return str(error)
    return model.seen


BY_STEPS = {"max_epochs": -1, "max_steps": 15}
# Name: what `ModelCheckpoint` is told, further arguments of `fit`, and the steps to resume from.
RUNS = {
    "every_step": ({"every_n_train_steps": 1}, {}, [2, 5, 7]),
    "epoch_end": ({}, {}, [5]),
    "no_validation": ({"every_n_train_steps": 1}, {"validate": False}, [5, 6]),
    "validation_end": ({"save_on_train_epoch_end": False}, {}, [5]),
    "mid_epoch_validation": ({"save_on_train_epoch_end": False}, {"val_check_interval": 2}, [4, 7]),
    "max_steps": ({"every_n_train_steps": 1}, BY_STEPS, [5, 7]),
    "max_steps_epoch_end": ({}, BY_STEPS, [5]),
    "endless_max_steps": ({}, BY_STEPS | {"endless": True}, [3]),
    "endless_max_steps_no_validation": ({}, BY_STEPS | {"endless": True, "validate": False}, [3]),
    "accumulated": ({"every_n_train_steps": 1}, {"accumulate_grad_batches": 2}, [1, 3, 4]),
    "limited": ({"every_n_train_steps": 1}, {"limit_train_batches": 3}, [2, 3, 4]),
    "endless": ({"every_n_train_steps": 1}, {"endless": True}, [3, 4]),
}

if __name__ == "__main__":
    from farewell import leave_group

    root, report = Path(sys.argv[1]), {}
    for name, (save, options, steps) in RUNS.items():
        report[name] = fit(root / name, save=save, **options)
        report[name]["resumed"] = {step: fit(root / name, resume=step, **options) for step in steps}
    report["tensor_parallel"] = [fit_tensor_parallel(with_mesh) for with_mesh in (False, True)]
    (root / f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(report))
    leave_group()
