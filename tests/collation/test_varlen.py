import numpy as np
import pytest

import feedline as fl

DOCUMENTS = [[11, 12, 13], [21], [31, 32, 33, 34], [41, 42]]
EXPECTED = {
    "input_ids": [[11, 12, 13, 21, 31, 32, 33, 34, 41, 42]],
    "labels": [[-100, 12, 13, -100, -100, 32, 33, 34, -100, 42]],
    "position_ids": [[0, 1, 2, 0, 0, 1, 2, 3, 0, 1]],
    "cu_seq_lens_q": [0, 3, 4, 8, 10],
    "cu_seq_lens_k": [0, 3, 4, 8, 10],
    "max_length_q": 4,
    "max_length_k": 4,
}
SHAPES = {
    "tokens": lambda: [{"tokens": np.array(ids, np.uint16)} for ids in DOCUMENTS],
    "input_ids": lambda: [{"input_ids": ids, "labels": ids} for ids in DOCUMENTS],
    "bare": lambda: [[], *map(tuple, DOCUMENTS), []],
    "packed": lambda: list(fl.from_arrays(tokens=DOCUMENTS).pack(4)),
    "masked": lambda: [{"input_ids": [0, *ids], "attention_mask": [0] + [1] * len(ids)} for ids in DOCUMENTS],
    "positions": lambda: [{"input_ids": EXPECTED["input_ids"][0], "position_ids": EXPECTED["position_ids"][0]}],
}


def plain(batch):
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in batch.items()}


@pytest.mark.parametrize("shape", SHAPES)
def test_documents_are_laid_end_to_end(shape):
    batch = fl.varlen_collate()(SHAPES[shape]())
    assert plain(batch) == EXPECTED
    assert [getattr(value, "dtype", type(value)) for value in batch.values()] == [np.int64] * 3 + [np.int32] * 2 + [
        int
    ] * 2


def test_a_document_that_spans_rows_starts_again():
    batch = fl.varlen_collate()(list(fl.from_arrays(tokens=[[1, 2, 3, 4, 5]]).pack(2)))
    assert batch["cu_seq_lens_q"].tolist() == [0, 2, 4, 5]


def test_shifted_labels_stay_inside_their_document():
    rows = [{"tokens": [1, 2, 3], "labels": np.array([1, -100, 3])}, {"tokens": [4]}, {"tokens": [5, 6]}]
    assert fl.varlen_collate(shift=True)(rows)["labels"].tolist() == [[-100, 3, -100, -100, 6, -100]]
    assert rows[0]["labels"].tolist() == [1, -100, 3]


def test_a_packed_rows_arrays_are_flattened_and_its_lists_are_listed():
    weights = [np.full((len(ids), 2), 0.5, np.float32) for ids in DOCUMENTS]
    packed = fl.from_sequence([{"tokens": ids, "weight": one} for ids, one in zip(DOCUMENTS, weights, strict=True)])
    rows = [row | {"id": [1, 2, 3, 4]} for row in packed.measure(lambda row: len(row["tokens"])).pack(4)]
    batch = fl.varlen_collate()(rows)
    assert batch["weight"].shape == (1, 10, 2) and batch["weight"].dtype == np.float32 and batch["weight"].all()
    assert batch["id"] == [[1, 2, 3, 4]] * 3


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_fields_form_does_not_depend_on_the_batch(size):
    others = {"ids": [7, 8, 9], "image": np.ones((3, 2)), "name": "abc", "score": 1.0}
    rows = [
        {"tokens": np.array(ids), "weight": np.ones(len(ids)), "loss_mask": [True] * len(ids), **others}
        for ids in DOCUMENTS
    ]
    for batch in fl.Loader(rows, size, collate=fl.varlen_collate()):
        assert batch["weight"].shape == batch["loss_mask"].shape == batch["input_ids"].shape
        assert all(type(batch[name]) is list and len(batch[name]) == size for name in others)


def test_lists_of_numbers_beside_a_list_of_ids_are_flattened():
    rows = [{"input_ids": ids, "tokens": ["a"] * len(ids), "types": [1] * len(ids), "images": []} for ids in DOCUMENTS]
    batch = fl.varlen_collate()(rows)
    assert batch["types"].tolist() == [[1] * 10] and batch["images"] == [[]] * 4 and batch["tokens"][1] == ["a"]


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.filterwarnings("ignore:.*zero rows")
def test_a_rank_with_no_rows_gets_an_empty_row(shift):
    with fl.Loader(DOCUMENTS[:1], 1, rank=1, world_size=2, collate=fl.varlen_collate(shift=shift)) as loader:
        [batch] = loader
    assert batch["input_ids"].shape == batch["labels"].shape == batch["position_ids"].shape == (1, 0)
    assert batch["cu_seq_lens_q"].tolist() == [0] and batch["max_length_q"] == 0


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_torch_gets_tensors_and_plain_maximums(backend):
    torch = pytest.importorskip("torch")
    with fl.Loader(DOCUMENTS, 4, collate=fl.varlen_collate(), output="torch", backend=backend) as loader:
        [batch] = loader
    assert plain(batch) == EXPECTED
    assert batch["cu_seq_lens_q"].dtype == torch.int32 and type(batch["max_length_q"]) is int


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, "needs token ids"),
        ("text", "whole number for each token"),
        ({"tokens": [1.5]}, "whole number for each token"),
        ({"tokens": [1, 2], "labels": 1}, "whole number for each token in 'labels'"),
        ({"tokens": [1, 2], "labels": [1]}, "2 tokens but 1 values in 'labels'"),
        ({"tokens": [1, 2], "vector": np.ones(3)}, "3 values in 'vector'.*to have it listed"),
    ],
)
def test_a_bad_row_is_an_error(row, message):
    with pytest.raises(fl.SampleError, match=message):
        list(fl.Loader([row], 1, collate=fl.varlen_collate()))


def test_shift_is_a_bool():
    with pytest.raises(fl.ConfigError, match="True or False"):
        fl.varlen_collate(shift="left")


@pytest.mark.heavy
def test_the_batch_is_that_of_transformers():
    theirs = pytest.importorskip("transformers").DataCollatorWithFlattening(
        return_tensors="np", return_flash_attn_kwargs=True
    )
    rows = SHAPES["input_ids"]()
    np.testing.assert_equal(fl.varlen_collate()(rows), theirs(rows))


@pytest.mark.heavy
def test_a_packed_rows_loss_is_that_of_its_documents():
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=1.0, use_cache=False)
    model = transformers.LlamaForCausalLM(config).eval()
    [batch] = fl.Loader(fl.from_arrays(tokens=DOCUMENTS).pack(4), 3, collate=fl.varlen_collate(), output="torch")
    alone = [torch.tensor([ids]) for ids in DOCUMENTS if len(ids) > 1]
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
    torch.testing.assert_close(model(**batch).loss, total / (batch["labels"] >= 0).sum())
