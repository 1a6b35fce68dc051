"""Trains a small byte-level language model with Hugging Face's Trainer.

    pip install ".[torch]" transformers accelerate
    torchrun --nproc-per-node 2 examples/trainer_text.py TEXT_FILE CHECKPOINTS

Run it again to go on from the last checkpoint, which holds the loader's place: no batch is skipped over.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import feedline as fl
from feedline.torch import TrainerMixin

LENGTH = 64


class FeedlineTrainer(TrainerMixin, Trainer):
    pass


parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument("checkpoints", type=Path)
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()
args.checkpoints.mkdir(parents=True, exist_ok=True)

tokens = np.fromfile(args.text, np.uint8).astype(np.int64)
rows = tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)
parts = fl.from_arrays(input_ids=rows, labels=rows).split({"train": 0.9, "val": 0.1})

config = GPT2Config(vocab_size=256, n_positions=LENGTH, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
trainer = FeedlineTrainer(
    GPT2LMHeadModel(config),
    TrainingArguments(
        args.checkpoints, max_steps=args.steps, save_steps=10, use_cpu=not torch.cuda.is_available(), report_to="none"
    ),
    train_dataset=fl.Loader(parts["train"].shuffle(), global_batch_size=8, tail="drop"),
    eval_dataset=parts["val"],  # A dataset gets its loader from the training arguments.
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.checkpoints))
loss = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(f"step {trainer.state.global_step}: validation loss {loss:.3f}")
