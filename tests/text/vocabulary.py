"""A small byte-level tokenizer, written as files that every release of `tokenizers` reads."""

import json

import numpy as np

SPECIAL = ["<s>", "</s>", "<|start|>", "<|end|>", "<|call|>", "<|user|>", "<|assistant|>"]
MERGES = [(b"h", b"e"), (b"l", b"l"), (b"he", b"ll"), (b" ", b"w"), (b" ", b"H"), (b"\n", b"\n")]
PIECES = [bytes([byte]) for byte in range(256)] + [left + right for left, right in MERGES]
IDS = {token: len(PIECES) + place for place, token in enumerate(SPECIAL)}
BOS, EOS = IDS["<s>"], IDS["</s>"]

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]


def spell(piece):
    return "".join(chr(byte if byte in _PRINTABLE else 256 + _OTHERS.index(byte)) for byte in piece)


def write_tokenizer(folder, *, definition=(), **settings):
    """`definition` changes tokenizer.json, and `settings` go into tokenizer_config.json."""
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    model = {
        "type": "BPE",
        "vocab": {spell(piece): id for id, piece in enumerate(PIECES)},
        "merges": [f"{spell(left)} {spell(right)}" for left, right in MERGES],
    }
    whole = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": token, **flags} for token, id in IDS.items()],
        "pre_tokenizer": level,
        "post_processor": level,
        "decoder": level,
        "model": model,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(whole | dict(definition)))
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def decode(ids):
    pieces = [*PIECES, *map(str.encode, SPECIAL)]
    return b"".join(pieces[id] for id in np.asarray(ids).tolist()).decode()
