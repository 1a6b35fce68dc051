"""A torchtitan dataloader that streams raw text from Parquet, and resumes on any data-parallel degree.

    pip install ".[text]" torchtitan==0.4.0 "tokenizers<1"
    CORPUS=folder/of/parquet TOKENIZER=folder/of/tokenizer PYTHONPATH=examples \
        torchrun --nproc-per-node=2 -m torchtitan.train --module torchtitan_loader --config debugmodel

torchtitan 0.4.0 installs tokenizers 1.0 unless told otherwise, and then fails with it. It is written for GPUs. So far
this loader has run in it only on CPUs; docs/torchtitan.md has the command for that.
"""

import os
from dataclasses import dataclass

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence
from torchtitan.components.data.loader import BaseDataLoader

import feedline as fl


class FeedlineDataLoader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        corpus: str
        """Parquet files with a `text` column: a folder, a glob or a URL."""
        packing: str = "concat"
        """Or "best_fit", which pads rows in order to keep documents whole."""
        lanes: int | None = None
        """At least the largest data-parallel degree that the run will have. The default is at most 64."""
        seed: int = 0
        workers: int | None = None

    def __init__(self, config, *, dp_world_size, dp_rank, tokenizer, max_context_length, num_tokens_per_microbatch):
        batch_size, rest = divmod(num_tokens_per_microbatch, max_context_length)
        if rest:
            raise ValueError(
                f"a microbatch is made of whole rows, so set num_tokens_per_microbatch_per_dp_rank, which is "
                f"{num_tokens_per_microbatch}, to a multiple of max_context_length={max_context_length}"
            )
        rows = (
            fl.read_parquet(config.corpus, columns=["text"], stream=True)
            .map(fl.text.Tokenize(tokenizer.tokenizer, bos=tokenizer.bos_id, eos=tokenizer.eos_id))
            # For a named function, each worker would import this file, and torchtitan with it.
            .map(lambda document: {"tokens": document["tokens"][:-1], "labels": document["tokens"][1:]})
            .shuffle(lanes=config.lanes)
            .pack(max_context_length, mode=config.packing, first={})  # the labels are shifted already
        )
        # A training step takes the next rows of one order, however it spreads them over ranks and microbatches.
        self.loader = fl.Loader(
            rows, batch_size, rank=dp_rank, world_size=dp_world_size, seed=config.seed, workers=config.workers
        )
        self.max_num_documents = config.max_num_documents
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=None,
            num_mtp_layers=config.num_mtp_layers,
        )
        self.collate = TextCollator.Config().build(context=context)  # pins memory, and counts the loss's tokens

    def __iter__(self):
        for batch in self.loader:
            documents = batch["segment_ids"].max(axis=1).sum()
            if self.max_num_documents and documents > self.max_num_documents:
                raise ValueError(
                    f"a microbatch holds {documents} documents, more than max_num_documents={self.max_num_documents}; "
                    "raise that and resume, which changes no batch"
                )
            flat = {name: values.ravel() for name, values in batch.items()}
            sequence = TextSequence(
                input_ids=flat["tokens"],
                labels=flat["labels"],
                positions=flat["positions"],
                padding_mask=flat["segment_ids"] == 0,
            )
            yield self.collate([sequence])

    def state_dict(self):
        # The checkpoint keeps one rank's copy, which is enough: each has the position, and all ranks' bookmarks.
        return self.loader.state_dict()

    def load_state_dict(self, state_dict):
        self.loader.load_state_dict(state_dict)

    def close(self):
        self.loader.close()


def debugmodel():
    """torchtitan's smallest Llama 3, for a tokenizer of at most 2,048 tokens."""
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    config = llama3_debugmodel(seq_len=128)
    config.hf_assets_path = os.environ["TOKENIZER"]
    config.dataloader = FeedlineDataLoader.Config(corpus=os.environ["CORPUS"], max_num_documents=256)
    config.training.num_tokens_per_microbatch_per_dp_rank = 2 * 128
    config.training.num_tokens_per_train_step = 16 * 128  # fixed, so that steps are the same on any number of ranks
    config.checkpointer = CheckpointManager.Config(interval=5)
    return config
