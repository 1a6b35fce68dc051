import json
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from tests.text.vocabulary import BOS, EOS, PIECES, decode, write_tokenizer

tokenizers = pytest.importorskip("tokenizers")

HELLO = [258, 111, 259]  # "hello w"
TEXTS = ["hello w", "", "naïve 🙂\n\n", "hello " * 3000]
FRAME = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
}
LIMITS = {
    "post_processor": FRAME,
    "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
    "padding": {
        "strategy": {"Fixed": 9},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "</s>",
    },
}


@pytest.fixture
def folder(tmp_path):
    return write_tokenizer(tmp_path / "model", bos_token="<s>", eos_token={"content": "</s>"})


def load(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def make_tiktoken():
    ranks = {piece: id for id, piece in enumerate(PIECES)}
    build = pytest.importorskip("tiktoken").Encoding
    return build("small", pat_str=r" ?\S+|\s+", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": EOS})


def tokenize(transform, texts):
    return [row["tokens"].tolist() for row in transform.apply(texts, np.zeros(len(texts), np.uint64))]


KINDS = {
    "folder": lambda folder: folder,
    "file": lambda folder: str(folder / "tokenizer.json"),
    "object": load,
    "compiled": lambda folder: getattr(load(folder), "compile", lambda: pytest.skip("only 1.x compiles"))(),
    "tiktoken": lambda folder: make_tiktoken(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tokenizer_gives_its_ids_also_after_pickling(folder, kind):
    transform = fl.text.Tokenize(KINDS[kind](folder))
    saved = pickle.dumps(transform)
    (folder / "tokenizer.json").unlink()
    for one in (transform, pickle.loads(saved)):
        ids = tokenize(one, TEXTS)
        assert ids[0] == HELLO and list(map(decode, ids)) == TEXTS
        assert tokenize(one, []) == [] and tokenize(one, [""]) == [[]]


def test_the_text_is_replaced_and_other_fields_stay(folder):
    samples = [{"body": "hello w", "id": 7}]
    row = fl.from_sequence(samples).map(fl.text.Tokenize(folder, field="body"))[0]
    assert row.keys() == {"id", "tokens"} and samples == [{"body": "hello w", "id": 7}]
    assert row["tokens"].dtype == np.int64 and row["tokens"].shape == (3,) and row["tokens"].flags.writeable
    assert fl.from_sequence(["hello w"]).map(fl.text.Tokenize(folder))[0].keys() == {"tokens"}


@pytest.mark.parametrize(
    ("options", "before", "after"),
    [({"bos": True, "eos": True}, [BOS], [EOS]), ({"eos": 0}, [], [0]), ({"bos": np.int32(1), "eos": False}, [1], [])],
)
def test_bos_and_eos_frame_each_text(folder, options, before, after):
    assert tokenize(fl.text.Tokenize(folder, **options), ["hello w", ""]) == [before + HELLO + after, before + after]


@pytest.mark.parametrize(
    ("name", "content"), [("special_tokens_map.json", {"eos_token": "</s>"}), ("config.json", {"eos_token_id": EOS})]
)
def test_the_own_eos_is_found_in_other_files(tmp_path, name, content):
    (write_tokenizer(tmp_path) / name).write_text(json.dumps(content))
    assert tokenize(fl.text.Tokenize(tmp_path / "tokenizer.json", eos=True), [""]) == [[EOS]]


def test_an_object_knows_only_the_special_tokens_that_it_would_add(tmp_path):
    tokenizer = load(write_tokenizer(tmp_path, definition=LIMITS))
    assert tokenize(fl.text.Tokenize(tokenizer, bos=True), [""]) == [[BOS]]
    with pytest.raises(fl.ConfigError, match=r"own EOS token, but it names none; give the id"):
        fl.text.Tokenize(tokenizer, eos=True)


def test_tiktoken_has_an_eos_and_spells_out_special_tokens_in_the_text():
    [ids] = tokenize(fl.text.Tokenize(make_tiktoken(), eos=True), ["<|endoftext|>"])
    assert decode(ids) == "<|endoftext|></s>"
    with pytest.raises(fl.ConfigError, match="own BOS"):
        fl.text.Tokenize(make_tiktoken(), bos=True)


def test_a_registered_tiktoken_encoding_is_not_downloaded_again(monkeypatch):
    encoding = make_tiktoken()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules["tiktoken.registry"].ENCODINGS, "small", encoding)
        saved = pickle.dumps(fl.text.Tokenize(encoding))
    assert tokenize(pickle.loads(saved), ["hello w"]) == [HELLO]


@pytest.mark.parametrize("kind", ["folder", "object", "compiled"])
def test_saved_truncation_padding_and_special_tokens_are_not_applied(tmp_path, kind):
    given = KINDS[kind](write_tokenizer(tmp_path, definition=LIMITS))
    before = pickle.dumps(given)
    assert tokenize(fl.text.Tokenize(given), ["hello w", ""]) == [HELLO, []]
    assert pickle.dumps(given) == before


def test_tokens_that_only_the_settings_add_are_known(tmp_path):
    added = {"269": {"content": "<pad>", "special": True}}
    write_tokenizer(tmp_path, added_tokens_decoder=added, eos_token="<pad>")
    assert tokenize(fl.text.Tokenize(tmp_path, eos=True), ["<pad>"]) == [[269, 269]]


def test_split_special_tokens_is_followed(tmp_path):
    transform = fl.text.Tokenize(write_tokenizer(tmp_path, split_special_tokens=True))
    assert tokenize(pickle.loads(pickle.dumps(transform)), ["<s>"]) == [list(b"<s>")]


def test_a_hub_name_is_read_from_the_hubs_cache(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--org--model", "a" * 40
    write_tokenizer(repository / "snapshots" / commit, eos_token="</s>")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert tokenize(fl.text.Tokenize("org/model", eos=True), ["hello w"]) == [[*HELLO, EOS]]
    with pytest.raises(fl.ConfigError, match="no local file or folder"):
        fl.text.Tokenize("org/other")


@pytest.mark.parametrize("kind", ["folder", "tiktoken"])
@pytest.mark.parametrize("backend", ["thread", "process"])
def test_workers_tokenise_parquet_into_packed_rows(folder, tmp_path, backend, kind):
    texts = [f"hello {n} " * (n % 7) for n in range(60)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    documents = fl.read_parquet(tmp_path / "a.parquet").map(fl.text.Tokenize(KINDS[kind](folder), eos=True))
    rows = documents.measure(lambda sample: len(sample["tokens"])).pack(32)
    with fl.Loader(rows, 4, workers=2, backend=backend, collate=fl.varlen_collate()) as loader:
        assert "".join(decode(batch["input_ids"][0]) for batch in loader) == "".join(f"{text}</s>" for text in texts)


def test_worker_processes_keep_to_one_thread(folder):
    if not hasattr(tokenizers, "get_max_threads"):
        pytest.skip("0.x reads the workers' environment by itself")
    threads = fl.from_sequence(["a"]).map(fl.text.Tokenize(folder)).map(lambda _: tokenizers.get_max_threads())
    with fl.Loader(threads, 1, workers=1, backend="process") as loader:
        assert next(iter(loader)).tolist() == [1]


@pytest.mark.parametrize("kind", ["folder", "tiktoken"])
@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"text": None}, "is None, not a str; filter"),
        ({"text": b"hello"}, "type bytes, not a str.*decode"),
        ({"text": ["a", "b"]}, "type list, not a str"),
        ({"text": "ab\ud800"}, "lone surrogate .* at character 2"),
        ({"body": "a"}, "no field 'text'"),
    ],
)
def test_a_bad_value_is_put_down_to_its_sample(folder, kind, sample, message):
    data = fl.from_sequence([{"text": "a"}, sample]).map(fl.text.Tokenize(KINDS[kind](folder)))
    with pytest.raises(fl.SampleError, match=message) as caught:
        list(fl.Loader(data, 2, workers=0, collate=list))
    assert caught.value.id == 1


def test_bad_arguments_are_refused_at_once(folder, tmp_path):
    (tmp_path / "bad.json").write_text("{}")
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    for tokenizer, options, message in [
        (tmp_path, {}, "has no tokenizer.json"),
        ("missing/tokenizer.json", {}, "does not exist"),
        (tmp_path / "bad.json", {}, "cannot read"),
        (str.split, {}, "must be a tokenizer.json"),
        (folder, {"eos": "</s>"}, "must be a token's id"),
        (folder, {"bos": -1}, "must be a token's id"),
        (folder, {"field": ["a", "b"]}, "one field"),
        (write_tokenizer(tmp_path / "a", eos_token="<eos>"), {"eos": True}, "not in its vocabulary"),
        (write_tokenizer(tmp_path / "b", definition={"model": model | {"dropout": 0.1}}), {}, "dropout"),
    ]:
        with pytest.raises(fl.ConfigError, match=message):
            fl.text.Tokenize(tokenizer, **options)


@pytest.mark.heavy
def test_a_fast_tokenizer_of_transformers_unpickles_without_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    file = write_tokenizer(tmp_path, definition=LIMITS) / "tokenizer.json"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(file), eos_token="</s>")
    transform = fl.text.Tokenize(tokenizer, eos=True)
    assert tokenize(transform, ["hello w"]) == [[*HELLO, EOS]]
    code = (
        "import pickle, sys; pickle.load(sys.stdin.buffer).apply(['a'], None); sys.exit('transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(transform), check=True)


@pytest.mark.heavy
def test_a_slow_tokenizer_of_transformers_gives_its_ids():
    tokenizer = pytest.importorskip("transformers").ByT5Tokenizer(model_max_length=4)
    transform = pickle.loads(pickle.dumps(fl.text.Tokenize(tokenizer, eos=True)))
    assert tokenize(transform, TEXTS[:3]) == tokenizer(TEXTS[:3])["input_ids"]
    with pytest.raises(ValueError, match="lone surrogate"):
        tokenize(transform, ["\udfff"])
