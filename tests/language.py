"""Documents whose tokens say where they came from, and files to hold them."""

import struct

import numpy as np

import feedline as fl

MEGATRON_CODES = {"uint8": 1, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}


def numbered(lengths, first=1):
    """Documents in which no token repeats: they count up from `first`."""
    ends = first + np.cumsum(lengths, dtype=np.int64)
    return [np.arange(end - length, end) for length, end in zip(lengths, ends, strict=True)]


def in_memory(documents):
    return fl.Dataset(Documents(documents))


class Documents:
    def __init__(self, documents):
        self.documents, self.lengths = documents, [len(document) for document in documents]

    def __len__(self):
        return len(self.documents)

    def read(self, ids):
        return [{"tokens": np.array(self.documents[index], np.int64)} for index in ids]


def write_megatron(prefix, sequences, dtype="int32", *, document_marks=None, modes=False, fairseq=False):
    sizes = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(sizes, dtype="<i8") - sizes) * np.dtype(dtype).itemsize
    marks = np.array(range(len(sizes) + 1) if document_marks is None else document_marks, "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, MEGATRON_CODES[dtype], len(sizes))
    tables = sizes.tobytes() + offsets.tobytes()
    if not fairseq:
        tables = struct.pack("<Q", len(marks)) + tables + marks.tobytes() + bytes(len(sizes) * modes)
    prefix.with_name(prefix.name + ".idx").write_bytes(header + tables)
    np.concatenate([[], *sequences]).astype(dtype).tofile(f"{prefix}.bin")
    return prefix


def tokens_of(ds):
    return [sample["tokens"].tolist() for sample in ds]


def segments_of(row, field="tokens"):
    """The pieces of a packed row."""
    ids = row["segment_ids"]
    return [row[field][ids == number].tolist() for number in range(1, ids.max() + 1)]
