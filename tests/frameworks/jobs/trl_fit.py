"""Trains with TRL's SFTTrainer at one global batch size, from the start or from another job's third step."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

import feedline as fl
from tests.frameworks.jobs.farewell import leave_group
from tests.frameworks.jobs.tiny_chat import LENGTH, chats, make_tokenizer, make_trainer, packed, weights

COUNT = 49


def train(root, name, data, ranks, resume, **options):
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4 // ranks} | options
    trainer = make_trainer(root / str(ranks) / name, data, save_strategy="steps", save_steps=3, **options)
    trainer.train(resume_from_checkpoint=str(root / "2" / name / "checkpoint-3") if resume else None)
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    logged = {"loss": [step["loss"] for step in steps]}
    seen, batches = [], trainer.batches
    for batch in batches:
        trainer.batches = [batch]
        seen.append(trainer.seen())
    return {"seen": seen, "weights": weights(trainer.model)} | logged


def run(root, ranks, resume):
    stream = fl.read_jsonl(root / "chats.jsonl", stream=True).map(fl.text.Chat(make_tokenizer()))
    joined = {"global_batch_size": 4, "accumulate": 4 // ranks, "collate": fl.varlen_collate(), "workers": 0}
    runs = {
        "packed": (packed(COUNT).shuffle(), {}),
        "unpacked": (chats(21).shuffle(), {}),
        "loader": (fl.Loader(packed(COUNT).shuffle(), **joined), {}),
        "stream": (stream.pack(LENGTH, mode="best_fit").shuffle(), {"max_steps": 5, "padding_free": True}),
    }
    return {name: train(root, name, data, ranks, resume, **options) for name, (data, options) in runs.items()}


def evaluate(root):
    """Three conversations in steps of two, so that the second rank has none in the last."""
    sets = {"dataset": chats(3), "loader": fl.Loader(chats(3), 1, collate=fl.varlen_collate(), workers=0)}
    trainer = make_trainer(root / "scratch", chats(3), extra={"eval_dataset": sets}, per_device_eval_batch_size=1)
    return trainer.evaluate() | {"seen": trainer.seen()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    report = run(folder, int(os.environ["WORLD_SIZE"]), resume=False) | {"evaluation": evaluate(folder)}
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(report))
    leave_group()
