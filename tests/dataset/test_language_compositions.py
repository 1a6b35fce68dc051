"""Filtering, packing, mixing and token budgets, composed at random."""

import collections
import itertools
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from tests.language import in_memory, numbered, write_megatron


def corpus(rng, path):
    documents = numbered([12, 5, *(rng.choice([0, 1, 2, 3, 6, 11]) for _ in range(rng.randrange(4, 30)))])
    kind = rng.choice(["megatron", "flat", "parquet", "measured"])
    if kind == "megatron":
        return fl.read_tokens(write_megatron(path, documents))
    if kind == "flat":
        np.save(f"{path}.npy", np.concatenate([[*document, 0] for document in documents]))
        return fl.read_tokens(f"{path}.npy", eos=0)
    if kind == "parquet":
        pq.write_table(pa.table({"tokens": documents}), f"{path}.parquet", row_group_size=3)
        return fl.read_parquet(f"{path}.parquet")
    ds = fl.from_sequence(documents).map(lambda tokens: {"tokens": tokens})
    return ds.measure(lambda sample: len(sample["tokens"]), backend="thread")


def finite(rng, path, pack):
    ds = corpus(rng, path)
    if rng.random() < 0.3:
        ds = fl.concat([ds, corpus(rng, path.with_name(path.name + "_more"))])
    if rng.random() < 0.4:
        ds = ds.filter(lambda sample: len(sample["tokens"]) != 2, backend="thread")
    if rng.random() < 0.4:
        ds = ds.random_map(lambda tokens, draws: tokens + draws.integers(100), field="tokens")
    if pack:
        ds = ds.pack(8, mode=rng.choice(["concat", "best_fit"]), overlong=rng.choice(["split", "truncate"]))
    if rng.random() < 0.8:
        ds = ds.shuffle(lanes=rng.choice([None, None, 2]))
    return ds.repeat(rng.choice([1.5, 2])) if rng.random() < 0.2 else ds


def composed(rng, path, pack, depth=0):
    if rng.random() < 0.4 + 0.3 * depth:
        return finite(rng, path, pack)
    parts = {name: composed(rng, path.with_name(path.name + name), pack, depth + 1) for name in "ab"}
    return fl.mix(parts, weights={name: rng.choice([1, 2, 0.5]) for name in parts})


@pytest.mark.parametrize("seed", range(15))
def test_any_composition_keeps_the_guarantees(tmp_path, seed):
    rng = random.Random(seed)
    ds = composed(rng, tmp_path / "corpus", pack=seed % 3 != 0)
    size = {"global_batch_size": 4} if seed % 3 == 1 else {"global_batch_tokens": rng.choice([16, 24])}
    options = {"seed": seed, "backend": "thread", "steps_per_epoch": rng.choice([None, None, 3]), **size}
    fl.testing.check_loader(lambda **topology: fl.Loader(ds, **options, **topology), max_steps=6)


def test_packed_rows_are_the_same_from_worker_processes(tmp_path):
    ds = fl.read_tokens(write_megatron(tmp_path / "a", numbered([3, 9, 4, 20, 1])))
    ds = ds.filter(lambda sample: len(sample["tokens"]) > 1, cache_key="long")
    ds = fl.concat([ds.pack(8), ds.map(lambda tokens: tokens * random.randrange(99), field="tokens").pack(8)])
    fl.testing.check_loader(lambda **kw: fl.Loader(ds.shuffle(), global_batch_size=4, backend="process", **kw))


@pytest.mark.parametrize("size", [{"global_batch_size": 6}, {"global_batch_tokens": 48}])
def test_packed_sources_give_tokens_in_proportion_and_each_once_a_pass(size):
    def rows(lengths, first):
        return in_memory(numbered(lengths, first)).pack(8).shuffle()

    inner = fl.mix({"short": rows([2] * 40, 1000), "long": rows([40] * 2, 2000)})
    ds = fl.mix({"inner": inner, "other": rows([5] * 16, 3000)}, weights={"inner": 2, "other": 1})
    with fl.Loader(ds, workers=0, seed_globals=False, **size) as loader:
        tokens = np.concatenate([batch["tokens"].ravel() for batch in itertools.islice(loader, 128)])
    assert collections.Counter((tokens // 1000).tolist()) == {1: 2048, 2: 2048, 3: 2048}
    counts = collections.Counter(tokens.tolist())
    assert (len(counts), set(counts.values())) == (240, {25, 26})


def test_a_negative_weight_is_refused():
    with pytest.raises(fl.ConfigError, match="the weight of 'a' is -1"):
        fl.mix({"a": in_memory(numbered([3])).pack(2)}, weights={"a": -1})
