"""Trains, resumes and evaluates with Hugging Face's Trainer, and records the rows that reached the model."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from accelerate import ParallelismConfig
from farewell import leave_group
from transformers import Trainer, TrainingArguments

import feedline as fl
from feedline.torch import TrainerMixin

ROWS = 40
read = []


def rows(count):
    return fl.from_arrays(row=np.arange(count), label=np.arange(count) % 2, unused=np.zeros(count))


def note(sample):
    read.append(int(sample["row"]))
    return sample


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))
        self.seen = []

    def forward(self, row, labels):
        if self.training:
            self.seen.append(row.tolist())
            return {"loss": ((self.scale * row / ROWS - labels) ** 2).mean()}
        return {"loss": row.float().mean(), "logits": row.float()[:, None]}


class FeedlineTrainer(TrainerMixin, Trainer):
    pass


class OwnLoaderTrainer(TrainerMixin, Trainer):
    def get_train_dataloader(self):
        return loader()


def loader(batch=8, **options):
    return fl.Loader(rows(ROWS).shuffle().map(note), global_batch_size=batch, workers=0, **options)


def make(folder, data, kind=FeedlineTrainer, metrics=None, **options):
    options = {"num_train_epochs": 2, "save_steps": 1, "per_device_eval_batch_size": 3} | options
    args = TrainingArguments(folder, use_cpu=True, ddp_backend="gloo", report_to="none", disable_tqdm=True, **options)
    return kind(Model(), args, train_dataset=data, compute_metrics=metrics)


def train(folder, data, resume=None, **options):
    read.clear()
    trainer = make(folder, data, **options)
    try:
        trainer.train(resume_from_checkpoint=resume and str(resume))
    except fl.FeedlineError as error:
        return {"error": f"{type(error).__name__}: {error}"}
    finally:
        dist.barrier()
    return {"seen": trainer.model.seen, "scale": trainer.model.scale.item(), "read": list(read)}


def evaluate(folder, data, **options):
    calls = []

    def metrics(prediction, compute_result=True):
        calls.append([prediction.predictions[:, 0].tolist(), prediction.label_ids.tolist(), compute_result])
        return {}

    loss = make(folder, None, metrics=metrics, **options).evaluate(data)["eval_loss"]
    return {"calls": calls, "loss": loss}


def as_peers(folder, axis, data):
    """What a step and an evaluation get when both ranks form one group. The model itself is not cut up."""
    trainer, results = make(folder, data, max_steps=1, save_strategy="no"), []
    state = trainer.accelerator.state
    if axis == "tp":
        trainer.model._tp_size = 2
    else:
        state.parallelism_config = ParallelismConfig(cp_size=2)
    for run in (trainer.train, lambda: trainer.evaluate(data)):
        try:
            run()
            results.append(trainer.model.seen)
        except fl.ConfigError as error:
            results.append(str(error))
    state.parallelism_config = None
    return results


def main(root):
    report, scratch = {}, root / "scratch"
    runs = {
        "loader": (loader, {}, [3, 5, 7]),
        "accumulated": (lambda: loader(accumulate=2), {"gradient_accumulation_steps": 2}, [3]),
        "dataset": (lambda: rows(ROWS).shuffle(), {"per_device_train_batch_size": 4, "data_seed": 0}, [3]),
        "own": (lambda: None, {"kind": OwnLoaderTrainer}, [3]),
        "endless": (lambda: fl.Loader(rows(ROWS).shuffle().repeat(), global_batch_size=8), {"max_steps": 10}, [3]),
    }
    for name, (data, options, steps) in runs.items():
        report[name] = train(root / name, data(), **options)
        checkpoints = {step: root / name / f"checkpoint-{step}" for step in steps}
        report[name]["resumed"] = {step: train(scratch, data(), at, **options) for step, at in checkpoints.items()}

    third = root / "loader" / "checkpoint-3"
    report["smaller_batch"] = train(scratch, loader(4), third, max_steps=17)
    report["other_data"] = train(scratch, fl.Loader(rows(16), global_batch_size=8), third)
    report["misaligned"] = train(scratch, loader(accumulate=2))
    report["plain"] = train(root / "plain", [{"row": i, "label": 0} for i in range(16)], num_train_epochs=1)
    foreign = root / "plain" / "checkpoint-1"
    report["no_state"] = train(scratch, loader(), foreign)
    report["afresh"] = train(scratch, loader(), foreign, ignore_data_skip=True)

    reused = make(scratch, loader(), max_steps=2, save_strategy="no")
    reused.train()
    reused.train()
    report["twice"] = reused.model.seen

    report["evaluations"] = {
        "dataset": evaluate(scratch, rows(13)),
        "uneven": evaluate(scratch, fl.Loader(rows(13), global_batch_size=10)),
        "padded": evaluate(scratch, fl.Loader(rows(13), global_batch_size=8, tail="pad", with_info=True)),
    }
    report["by_batch"] = evaluate(scratch, rows(13), batch_eval_metrics=True)
    report["predicted"] = make(scratch, None).predict(rows(13)).predictions[:, 0].tolist()
    report["peers"] = {
        "tp": as_peers(scratch, "tp", loader()),
        "cp": as_peers(scratch, "cp", loader()),
        "mesh": as_peers(scratch, "tp", loader(mesh=fl.Mesh({"dp": 1, "tp": 2}))),
    }
    (root / f"rank{dist.get_rank()}.json").write_text(json.dumps(report))
    leave_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
