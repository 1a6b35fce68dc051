"""The model and the tokenizer that the two language examples train.

pip install ".[torch,text]"
"""

import re

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import nn
from torch.nn import functional as F

EOS, UNKNOWN = "<eos>", "<unk>"
WORD = r" ?\w+| ?\W"


def train_tokenizer(texts):
    """A token for each word of `texts`. A real tokenizer would be loaded: tokenizers 1.x cannot train one."""
    words = sorted({word for text in texts for word in re.findall(WORD, text)})
    vocabulary = {word: index for index, word in enumerate([EOS, UNKNOWN, *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(WORD), behavior="isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens([EOS])
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # 1.x encodes only once compiled


class TinyTransformer(nn.Module):
    def __init__(self, vocab_size, length, width=48, heads=4):
        super().__init__()
        self.heads = heads
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(length, width)
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, tokens, positions, segment_ids):
        # A token sees the earlier tokens of its own document, and nothing else in the row.
        visible = torch.tril(segment_ids[:, :, None] == segment_ids[:, None, :])
        x = self.tokens(tokens) + self.positions(positions)
        query, key, value = self.attend(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(query, key, value, attn_mask=visible[:, None])
        x = x + self.merge(seen.transpose(1, 2).flatten(2))
        return self.head(x + self.mlp(x))


def next_token_loss(model, batch):
    """Position t predicts label t + 1. Labels of -100 (padding, and each document's first token) are left out."""
    logits = model(batch["tokens"], batch["positions"], batch["segment_ids"])
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), ignore_index=-100)
