"""Recipes for torchtitan's trainer that record what it is fed. As a script, it runs those for two ranks."""

import itertools
import json
import os
import time
from pathlib import Path

import titan_cpu  # noqa: F401

# isort: split
import torch
import torch.distributed as dist
from farewell import leave_group
from torchtitan.components.tokenizer import HuggingFaceTokenizer
from torchtitan.config.transform import ContextParallelTransform, apply_transforms
from torchtitan.models.common.attention import VarlenInnerAttention
from torchtitan.models.common.attention.cp_attention import UlyssesVarlenInnerAttention
from torchtitan.models.common.linear import Linear
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer
from torchtitan_loader import FeedlineDataLoader, debugmodel

FOLDER = Path(os.environ["CORPUS"]).parent
FIELDS = ("input", "labels", "positions", "padding_mask", "loss_token_counts")


def record(name, value):
    with (FOLDER / f"{name}-{dist.get_rank()}.jsonl").open("a") as file:
        print(json.dumps(value), file=file)


def as_lists(microbatch):
    return {field: getattr(microbatch, field).tolist() for field in FIELDS}


def wait_for_bookmarks(loader):
    """Ranks post theirs a few times a second, and these steps may be faster than that."""
    deadline = time.monotonic() + 10
    while len(loader.state_dict()["bookmarks"][0][2]) < 8 and time.monotonic() < deadline:
        time.sleep(0.05)


def recorded(name, microbatch_generator=Trainer.microbatch_generator):
    """The example's recipe, with one layer for speed and in full precision."""

    def generate(trainer, loader):
        for microbatch in microbatch_generator(trainer, loader):
            step = trainer.engine.num_completed_steps + 1
            record(name, as_lists(microbatch) | {"step": step})
            if step == 5:
                wait_for_bookmarks(loader)
            yield microbatch

    Trainer.microbatch_generator = generate
    MetricsProcessor.log = lambda self, step, loss, *args, **kwargs: record(f"{name}-losses", loss)
    config = debugmodel()
    del config.model.layers[1:]
    config.training.mixed_precision_param = "float32"
    config.dataloader.lanes, config.dataloader.workers = 8, 1
    config.dump_folder = str(FOLDER / name)
    return config


def resumed():
    config = recorded("resumed")
    config.training.num_tokens_per_microbatch_per_dp_rank *= 2
    return config


def one_step(name, **degrees):
    config = recorded(name)
    config.training.steps, config.checkpointer = 1, None
    for axis, degree in degrees.items():
        setattr(config.parallelism, axis, degree)
    return config


def train(config):
    trainer = config.build()
    trainer.train()
    trainer.close()


def read_alone(name, *, tokens=512, bos=True, **options):
    tokenizer = HuggingFaceTokenizer(tokenizer_path=os.environ["TOKENIZER"])
    tokenizer.bos_id = tokenizer.bos_id if bos else None
    config = FeedlineDataLoader.Config(corpus=os.environ["CORPUS"], workers=0, **options)
    try:
        loader = config.build(
            dp_world_size=1, dp_rank=0, tokenizer=tokenizer, max_context_length=128, num_tokens_per_microbatch=tokens
        )
        for microbatch in itertools.islice(loader, 30):
            record(name, as_lists(microbatch))
    except ValueError as error:
        record(name, str(error))


def main():
    train(recorded("unbroken"))
    config = one_step("tensor_parallel", tensor_parallel_degree=2)
    for _, linear, _, _ in config.model.traverse(Linear.Config):
        linear.param_init = {"weight": torch.nn.init.normal_}  # its own need the FSDP of PyTorch 2.15 for these shards
    train(config)
    ulysses = ContextParallelTransform(inner_attention_map={VarlenInnerAttention: UlyssesVarlenInnerAttention})
    config = one_step("context_parallel", context_parallel_degree=2, context_parallel_load_balancer=None)
    train(apply_transforms(config, [ulysses]))
    if dist.get_rank() == 0:
        read_alone("best_fit", packing="best_fit")
        read_alone("no_bos", bos=False)
        read_alone("multi_token", num_mtp_layers=1)
        read_alone("crowded", max_num_documents=10)
        read_alone("partial_row", tokens=200)
    leave_group()


if __name__ == "__main__":
    main()
