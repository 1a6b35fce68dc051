"""Fine-tunes a chat model with TRL's SFTTrainer, on packed conversations with a loss on the answers alone.

    pip install ".[torch,text]" trl
    torchrun --nproc-per-node 2 examples/trl_chat.py HuggingFaceTB/SmolLM2-135M-Instruct CHATS.jsonl CHECKPOINTS

Each line of CHATS.jsonl is {"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}.
Run it again, on any number of processes, to go on from the last checkpoint.
"""

import argparse
from pathlib import Path

import torch
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

import feedline as fl
from feedline.torch import TrainerMixin


class FeedlineTrainer(TrainerMixin, SFTTrainer):
    pass


parser = argparse.ArgumentParser()
parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
parser.add_argument("chats")
parser.add_argument("checkpoints", type=Path)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--length", type=int, default=1024, help="tokens in a packed row")
parser.add_argument("--batch", type=int, default=4, help="rows per step, on all processes together")
args = parser.parse_args()
args.checkpoints.mkdir(parents=True, exist_ok=True)

chats = fl.read_jsonl(args.chats).map(fl.text.Chat(args.model)).measure(lambda chat: len(chat["tokens"]))
parts = chats.split({"train": 0.9, "val": 0.1})
rows = parts["train"].pack(args.length, mode="best_fit", overlong="truncate").shuffle()

on_gpu = torch.cuda.is_available()
trainer = FeedlineTrainer(
    args.model,
    SFTConfig(args.checkpoints, max_steps=args.steps, save_steps=10, use_cpu=not on_gpu, bf16=on_gpu, report_to="none"),
    train_dataset=fl.Loader(rows, global_batch_size=args.batch, collate=fl.varlen_collate()),
    eval_dataset=parts["val"],  # A dataset gets its loader from the SFTConfig.
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.checkpoints))
loss = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(f"step {trainer.state.global_step}: validation loss {loss:.3f}")
