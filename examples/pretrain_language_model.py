"""Pre-trains a tiny transformer on two Parquet corpora, tokenised on the fly, packed and mixed.

    pip install ".[torch,text]"
    python examples/pretrain_language_model.py

It writes its own corpora.
"""

import json
import random
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tiny_transformer import EOS, TinyTransformer, next_token_loss, train_tokenizer

import feedline as fl

LENGTH = 64


def write_corpora(folder):
    rng = random.Random(0)

    def sentence():
        animals, verbs = ["cat", "dog", "fox", "owl", "hen"], ["sees", "follows", "greets", "avoids"]
        return f"The {rng.choice(animals)} {rng.choice(verbs)} the {rng.choice(animals)}."

    def statement():
        name = rng.choice(["total", "count", "index"])
        return f"{name} = {name} + {rng.randrange(10)}"

    corpora = {
        "prose": [" ".join(sentence() for _ in range(rng.randrange(12))) for _ in range(400)],
        "code": ["\n".join(statement() for _ in range(rng.randrange(1, 6))) for _ in range(200)],
    }
    for name, texts in corpora.items():
        pq.write_table(pa.table({"text": texts}), folder / f"{name}.parquet", row_group_size=100)


def main(folder):
    write_corpora(folder)
    corpora = {name: fl.read_parquet(folder / f"{name}.parquet") for name in ("prose", "code")}
    tokenizer = train_tokenizer(text for corpus in corpora.values() for text in corpus.column("text"))
    eos = tokenizer.token_to_id(EOS)

    def tokenise(sample):
        tokens = [*tokenizer.encode(sample["text"]).ids, eos]
        return {"tokens": tokens, "labels": tokens}

    def rows_of(corpus):
        # On a real corpus, give filter and measure a cache_key, so that each pass runs once and not at every start.
        documents = corpus.filter(lambda sample: sample["text"].strip()).map(tokenise)
        return documents.measure(lambda sample: len(sample["tokens"])).pack(LENGTH).shuffle()

    # Every row has LENGTH tokens, so these weights count tokens.
    data = fl.mix({name: rows_of(corpus) for name, corpus in corpora.items()}, weights={"prose": 3, "code": 1})

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is too small to gain from more
    model = TinyTransformer(tokenizer.get_vocab_size(), LENGTH)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    with fl.Loader(data, global_batch_size=8, steps_per_epoch=20, workers=1, output="torch") as loader:
        for epoch in range(3):
            losses = []
            for batch in loader:
                loss = next_token_loss(model, batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")
        # Save this with the model. It resumes on any number of ranks, and with other weights.
        print(f"loader state: {len(json.dumps(loader.state_dict()))} bytes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
