"""Fine-tunes a tiny transformer on prompts and answers, with a loss on the answers alone.

    pip install ".[torch,text]"
    python examples/finetune_language_model.py

It writes its own data. The model starts untrained; a real one would be loaded.
"""

import json
import random
import tempfile
from pathlib import Path

import torch
from tiny_transformer import EOS, TinyTransformer, next_token_loss, train_tokenizer

import feedline as fl

LENGTH = 48
SOUNDS = {"cat": "meow", "dog": "woof", "owl": "hoot", "cow": "moo"}


def write_dialogues(path):
    rng = random.Random(0)
    with open(path, "w") as file:
        for animal in rng.choices(list(SOUNDS), k=400):
            prompt = f"{rng.choice(['', 'Tell me. ', 'I wonder. '])}What is the sound of the {animal}?"
            print(json.dumps({"prompt": prompt, "answer": f" {SOUNDS[animal]}"}), file=file)


def main(folder):
    write_dialogues(folder / "dialogues.jsonl")
    dialogues = fl.read_jsonl(folder / "dialogues.jsonl")
    tokenizer = train_tokenizer(dialogues.column("prompt") + dialogues.column("answer"))
    eos = tokenizer.token_to_id(EOS)

    def tokenise(sample):
        prompt, answer = tokenizer.encode(sample["prompt"]).ids, [*tokenizer.encode(sample["answer"]).ids, eos]
        return {"tokens": prompt + answer, "labels": [-100] * len(prompt) + answer}

    # best_fit never parts an answer from its prompt, and "error" refuses a dialogue that would have to be cut.
    rows = (
        dialogues.map(tokenise)
        .measure(lambda sample: len(sample["tokens"]))
        .pack(LENGTH, mode="best_fit", overlong="error", pad={"tokens": eos})
        .shuffle()
    )

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is too small to gain from more
    model = TinyTransformer(tokenizer.get_vocab_size(), LENGTH)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    with fl.Loader(rows, global_batch_size=8, tail="drop", workers=1, output="torch") as loader:
        for epoch in range(5):
            losses = []
            for batch in loader:
                loss = next_token_loss(model, batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")

    for animal in SOUNDS:
        tokens = tokenizer.encode(f"What is the sound of the {animal}?").ids
        while tokens[-1] != eos and len(tokens) < LENGTH:
            row = torch.tensor([tokens])
            tokens.append(int(model(row, torch.arange(len(tokens)), torch.ones_like(row))[0, -1].argmax()))
        print(tokenizer.decode(tokens))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
