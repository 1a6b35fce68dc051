"""A stream's rows on any topology, through `filter`, `pack` and `mix`, resumes and worker kills."""

import collections
import gc
import itertools
import json
import os
import random
import signal
import weakref

import numpy as np
import pytest

import feedline as fl
from tests.streams import WRITERS, documents, id_of, plain, quiet, rows_of, run, stream, tokenise, write
from tests.support import check, heavy_after, loader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DOCUMENTS = documents(160)


def is_kept(sample):
    return id_of(sample) % 5 != 3


def jitter(sample, rng):
    return sample | {"drawn": int(rng.integers(1000)), "global": random.randrange(1000)}


def cut_short(sample, rng):
    return {"tokens": sample["tokens"][: rng.integers(0, 200)]}


def fails_sometimes(sample):
    return sample | {"quotient": 1 // (id_of(sample) % 23)}


RECIPES = [
    lambda data, shuffle: data,
    lambda data, shuffle: shuffle(data).random_map(jitter),
    lambda data, shuffle: shuffle(data.random_map(jitter).filter(lambda row: row["drawn"] + row["global"] < 1300)),
    lambda data, shuffle: shuffle(data.filter(is_kept).map(tokenise)).pack(64),
    lambda data, shuffle: shuffle(data.map(tokenise).random_map(cut_short).pack(300)),
    lambda data, shuffle: shuffle(data).map(tokenise).pack(128, mode="best_fit"),
    lambda data, shuffle: shuffle(data).map(tokenise).pack(50).filter(lambda row: row["tokens"][0] % 3),
    lambda data, shuffle: shuffle(data).map(fails_sometimes).filter(is_kept).map(tokenise).pack(97),
    lambda data, shuffle: shuffle(data).filter(is_kept).map(fails_sometimes),
]


def random_source(rng, folder, recipe):
    kind, shards = rng.choice([*WRITERS, "iterable", "iterable"]), rng.choice([1, 3, 8])
    if kind == "iterable":
        data = fl.from_iterable(lambda shard: DOCUMENTS[shard::shards], shards=range(shards))
        options = {"window": 9}
    else:
        data = stream(write(folder, kind, DOCUMENTS, shards), kind)
        options = {"lanes": rng.choice([1, 2, 4]), "window": rng.choice([1, 1500, 10**6])}
    return recipe(data, lambda data: data.shuffle(**options))


@pytest.mark.parametrize("seed", heavy_after(9, [*range(0, 36, 4), *(seed for seed in range(36) if seed % 4)]))
def test_chains_of_resumes_give_the_same_rows_on_any_topology_with_all_some_or_none_of_the_bookmarks(seed, tmp_path):
    rng, recipe = random.Random(seed), RECIPES[seed % len(RECIPES)]
    data = random_source(rng, tmp_path / "a", recipe)
    if seed >= 2 * len(RECIPES):
        sources = {"a": data, "b": random_source(rng, tmp_path / "b", recipe)}
        sources["indexed"] = fl.from_sequence([{"n": number} for number in range(30)]).shuffle()
        if seed % 2:
            sources["b"] = fl.mix({"x": sources["b"], "y": sources["indexed"]})
        weights = [{name: rng.randint(1, 4) for name in sources} for _ in range(2)]
        data = fl.mix(sources, weights=weights[0], schedule={101: weights[1]})
    options = {"seed": seed, "on_error": "replace", "max_errors": 1000}
    expected, _, expected_errors = run(data, 12, 1, 32, **options)
    rows, errors, state = [], [], None
    for steps in (rng.choice([1, 3]), 11, 9):
        workers = {"workers": 2, "backend": "thread"} if recipe not in RECIPES[1:3] and rng.random() < 0.5 else {}
        more, states, listed = run(data, 12, rng.randint(1, 4), steps, state, **options, **workers)
        state = rng.choice(
            [states, rng.choice(states), states[0] | ({"bookmarks": []} if "bookmarks" in states[0] else {})]
        )
        rows, errors = rows + more, errors + listed
    more, _, listed = run(data, 12, 3, 32 - len(rows) // 12, state, **options)
    assert rows + more == expected
    assert sorted(errors + listed) == expected_errors


@pytest.mark.parametrize("index", [2, 3, 5])
def test_streams_pass_check_loader(index, tmp_path):
    data = RECIPES[index](
        stream(write(tmp_path, "parquet", DOCUMENTS, 4), "parquet"), lambda data: data.shuffle(lanes=4)
    )
    check(data if index != 5 else fl.mix({"a": data, "b": fl.from_sequence(range(9))}), batch=8)


@pytest.mark.parametrize("mode", ["concat", "best_fit"])
def test_every_token_comes_once_a_cycle_and_each_cycle_packs_differently(mode, tmp_path):
    data = stream(write(tmp_path, "jsonl.zst", DOCUMENTS, 5), "jsonl").map(tokenise).shuffle(lanes=1, window=8000)
    rows = rows_of(data.pack(64, mode=mode), 700)
    tokens = [token for row in rows for token in row["tokens"] if token]
    corpus = sorted(token for document in DOCUMENTS for token in tokenise(document)["tokens"].tolist())
    cycles = [tokens[start : start + len(corpus)] for start in (0, len(corpus))]
    assert sorted(cycles[0]) == sorted(cycles[1]) == corpus and cycles[0] != cycles[1]
    assert (len(tokens) == 700 * 64) == (mode == "concat")
    for row in rows:
        real = [token for token in row["tokens"] if token]
        starts = [0, *(place for place in range(1, len(real)) if real[place] != real[place - 1] + 1)]
        assert [place for place in range(len(real)) if not row["positions"][place]] == starts
        assert row["segment_ids"][len(real) - 1 :] == [len(starts)] + [0] * (64 - len(real))


def test_every_token_comes_once_a_cycle_over_many_lanes(tmp_path):
    counts = collections.Counter()

    def note_cycle(sample, rng):
        """A draw is fixed for a sample and a cycle, and so tells the cycles apart."""
        return {"tokens": tokenise(sample)["tokens"] + (int(rng.integers(1 << 30)) << 20)}

    data = stream(write(tmp_path, "parquet", DOCUMENTS, 8), "parquet").random_map(note_cycle).shuffle(lanes=8).pack(64)
    tokens = [token for row in run(data, 16, 4, 45)[0] for token in row["tokens"]]
    assert len(set(tokens)) == len(tokens)
    counts.update(token % (1 << 20) for token in tokens)
    assert len(counts) == sum(len(document["text"]) for document in DOCUMENTS)
    assert min(counts.values()) >= 2 and max(counts.values()) <= 4


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("mode", ["concat", "best_fit"])
def test_pack_keeps_fields_by_segment_and_locates_each_piece(streamed, mode, tmp_path):
    def with_labels(sample):
        tokens = tokenise(sample)["tokens"]
        return {"tokens": tokens, "labels": -tokens, "id": sample["id"], "box": [1, 2] if sample["id"] % 2 else None}

    data = fl.read_parquet(write(tmp_path, "parquet", DOCUMENTS, 2), stream=streamed).map(with_labels)
    data = data if streamed else data.measure(lambda sample: len(sample["tokens"]))
    with loader(data.pack(150, mode=mode, keep=["id", "box"]).shuffle(), 8, with_info=True) as source:
        batch, info = next(iter(source))
        for row, places in enumerate(source.locate(info)):
            ids = [80 * int(os.path.basename(place.file)[:4]) + place.row for place in places]
            assert batch["id"][row] == ids and batch["box"][row] == [[1, 2] if n % 2 else None for n in ids]
            tokens = [
                1000 * n + 1 + at for n, one in zip(ids, places, strict=True) for at in range(one.start, one.stop)
            ]
            assert batch["tokens"][row].tolist() == tokens + [0] * (150 - len(tokens))
        firsts = (batch["positions"] == 0) | (batch["segment_ids"] == 0)
        assert (batch["labels"] == np.where(firsts, -100, -batch["tokens"])).all()


def test_a_streams_pack_truncates_refuses_and_warns_as_an_indexed_one_does():
    data = fl.from_iterable(lambda _: [{"tokens": [1] * n, "url": "x"} for n in (2, 0, 9, 3)], shards=[0])
    with pytest.warns(UserWarning, match=r"pack leaves out \['url'\].*keep="):
        rows = rows_of(data.pack(4, overlong="truncate"), 2)
    assert [row["segment_ids"] for row in rows] == [[1, 1, 2, 2], [1, 1, 2, 2]]
    with pytest.raises(fl.SampleError, match="item 2 of shard 0 of the stream failed in packing: it has 9 tokens"):
        rows_of(data.pack(4, overlong="error"), 1)
    with pytest.raises(fl.ConfigError, match="needs a list or array of numbers"):
        data.pack(4, field="url")
    with pytest.raises(fl.ConfigError, match="leave no document to pack"):
        data.filter(lambda _: False).pack(4)


def test_an_indexed_document_is_transformed_once_for_a_batch_however_many_rows_it_fills():
    calls = []
    data = fl.from_arrays(tokens=[list(range(50)), [7] * 14]).map(lambda sample: calls.append(1) or sample).pack(8)
    calls.clear()
    assert next(iter(loader(data, 8)))["tokens"].ravel().tolist() == [*range(50), *[7] * 14]
    assert len(calls) == 2


def test_from_iterable_keeps_its_order_under_a_filter():
    data = fl.from_iterable(lambda first: range(first, first + 40), shards=[0, 100, 200]).shuffle(lanes=1, window=7)
    assert rows_of(data.filter(lambda n: n % 3), 150) == [n for n in rows_of(data, 300) if n % 3][:150]


def test_killed_workers_change_nothing_and_a_sample_that_kills_them_is_named(tmp_path):
    def die_once(sample):
        if sample["id"] % 50 == 7 and not (mark := tmp_path / f"died-{sample['id']}").exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return True

    data = stream(write(tmp_path / "data", "parquet", DOCUMENTS, 4), "parquet").shuffle(lanes=4)
    for number in range(7):
        (tmp_path / f"died-{number}").touch()
    expected = run(data.filter(bool).map(tokenise).pack(64), 8, 1, 40)[0]
    (tmp_path / "died-7").touch()  # `pack` looks at the first documents in this process
    assert run(data.filter(die_once).map(tokenise).pack(64), 8, 1, 40, workers=2)[0] == expected
    assert len(list(tmp_path.glob("died-*7"))) == 4
    with pytest.raises(fl.WorkerError, match=r"row 3 of .*0001\.parquet in filter `<lambda>` killed 3 workers"):
        run(data.filter(lambda row: row["id"] != 43 or os.kill(os.getpid(), signal.SIGKILL)), 8, 1, 30, workers=1)


def test_a_resume_transforms_only_what_lies_near_its_bookmarks(tmp_path):
    seen = []
    data = stream(write(tmp_path, "jsonl", documents(4000), 8), "jsonl").shuffle(window=20_000)
    data = data.filter(lambda row: seen.append(1) or True).map(tokenise).pack(256)
    expected, _, _ = run(data, 16, 1, 81)
    _, states, _ = run(data, 16, 4, 80)
    costs = []
    for state in (states, states[0], states[0] | {"bookmarks": []}):
        seen.clear()
        assert run(data, 16, 1, 1, state)[0] == expected[-16:]
        costs.append(len(seen))
    assert costs[0] < 1300 and costs[0] < costs[1] < costs[2] and costs[2] > 3200
    assert all(state.keys() == states[0].keys() and len(json.dumps(state)) < 1000 for state in states)


def test_the_loader_moves_about_a_stream_as_about_any_data(tmp_path):
    data = stream(write(tmp_path, "tar", DOCUMENTS, 4), "tar").shuffle(window=9000).map(tokenise).pack(32)
    expected = run(data, 4, 1, 400)[0]
    with loader(data, 4, collate=list, steps_per_epoch=150, with_info=True, workers=1, backend="thread") as source:
        infos = [info for _ in range(2) for _, info in source]
        assert list(map(plain, source.batch_at(0, 7)[0])) == expected[28:32]
        assert run(data, 4, 2, 2, source.state_dict(after=infos[9]), steps_per_epoch=150)[0] == expected[40:48]
        source.set_epoch(1)
        source.skip(200)
        assert list(map(plain, next(iter(source))[0])) == expected[1400:1404]
        assert {"packing", "transform `tokenise`"} <= {stage.name for stage in source.report().stages}


def test_a_state_that_does_not_fit_is_refused_or_its_bookmarks_left_aside(tmp_path):
    folder = write(tmp_path / "data", "jsonl", DOCUMENTS, 4)

    def resume(state, keep=is_kept):
        source = loader(stream(folder, "jsonl").shuffle(window=2000).filter(keep), 4, collate=list)
        source.load_state_dict(state)
        return next(iter(source))

    data = stream(folder, "jsonl").shuffle(window=2000).filter(is_kept)
    [state], [later], expected = run(data, 4, 1, 20)[1], run(data, 4, 1, 21)[1], run(data, 4, 1, 21)[0][-4:]
    with pytest.raises(fl.StateError, match=r"different epochs and steps, \[\(0, 20\), \(0, 21\)\]"):
        resume([state, later])
    with pytest.warns(UserWarning, match="was edited since the state was saved"):
        resume(state, lambda row: row["id"] % 5 != 3)
    edited = json.loads(json.dumps(state))
    edited["bookmarks"][0][2][0][1] += 1
    with pytest.warns(UserWarning, match="left aside"):
        assert resume(edited) == expected
    folder = folder.rename(tmp_path / "moved")
    assert resume(state) == expected
    (folder / "0001.jsonl").write_bytes((folder / "0001.jsonl").read_bytes() + b"\n")
    with pytest.raises(fl.StateError, match="sizes of the shards"):
        resume(state)
    (folder / "0001.jsonl").rename(folder / "0009.jsonl")
    with pytest.raises(fl.StateError, match="files or the selection of the dataset have changed"):
        resume(state)
    (folder / "0009.jsonl").unlink()
    with pytest.raises(fl.StateError, match=r"4 files.*now `stream\(3 files"):
        resume(state)


def counting(name, lanes):
    """Lane l gives (name, l, 0), (name, l, 1) and so on."""
    return fl.from_iterable(lambda lane: ((name, lane, n) for n in itertools.count()), shards=range(lanes)).filter(bool)


def test_a_mix_of_streams_is_in_proportion_in_each_step_and_keeps_each_rank_to_its_own_lanes():
    data = fl.mix({"a": counting("a", 16), "b": counting("b", 8)}, weights={"a": 3, "b": 1})
    for rank in range(4):
        with loader(data, 16, rank=rank, world_size=4, collate=list) as source:
            rows = [row for batch in itertools.islice(source, 40) for row in batch]
        assert {row[1] for row in rows if row[0] == "a"} == set(range(4 * rank, 4 * rank + 4))
        assert {row[1] for row in rows if row[0] == "b"} == {2 * rank, 2 * rank + 1}
    rows = run(data, 16, 1, 10)[0]
    assert all(sum(row[0] == "a" for row in rows[start : start + 16]) == 12 for start in range(0, 160, 16))


def test_weights_and_sources_of_a_mix_of_streams_may_change_at_each_resume():
    sources = {"a": counting("a", 4), "b": counting("b", 8), "c": fl.from_sequence([("c", 0, n) for n in range(999)])}
    rows, state = [], None
    for weights in ({"c": 1}, {"a": 2, "c": 1}, {"a": 1, "b": 0.37, "c": 1}, {"c": 1}, {"a": 1, "b": 3, "c": 1}):
        more, state, _ = run(fl.mix({name: sources[name] for name in weights}, weights=weights), 6, 2, 17, state)
        rows += more
    assert len(set(rows)) == len(rows)
    for name in "abc":
        for lane in {row[1] for row in rows if row[0] == name}:
            given = sorted(row[2] for row in rows if row[:2] == (name, lane))
            ahead = 4 if name == "b" else 16 if name == "c" else 0  # rows that lanes of the mix have yet to give
            assert given[: len(given) - ahead] == list(range(len(given) - ahead))


def test_the_weights_of_a_mix_inside_a_mix_of_streams_cannot_change_at_a_resume():
    def nested(weight):
        inner = fl.mix({"x": counting("x", 2), "y": counting("y", 2)}, weights={"x": weight, "y": 1})
        return fl.mix({"inner": inner, "z": counting("z", 2)})

    with pytest.raises(fl.StateError, match="mix inside a mix of streams"):
        run(nested(2), 4, 1, 1, run(nested(1), 4, 1, 5)[1])


def test_a_lane_that_gives_no_row_is_an_error(tmp_path):
    for data in (
        stream(write(tmp_path, "csv", DOCUMENTS, 2), "csv"),
        fl.from_iterable(DOCUMENTS.__getitem__, shards=[slice(9)]),
    ):
        with pytest.raises(fl.SourceError, match="gave no row in a whole cycle"):
            run(data.filter(lambda _: False), 2, 1, 1, workers=1, backend="thread")
        with pytest.raises(fl.SampleError, match=r"more than max_errors=5 samples in a row failed.*KeyError"):
            run(data.filter(lambda row: row["absent"]), 2, 1, 1, on_error="replace", max_errors=5)


def test_a_failure_comes_with_its_own_batch_and_names_its_place(tmp_path):
    data = stream(write(tmp_path, "jsonl", DOCUMENTS[1:], 1), "jsonl").map(fails_sometimes)
    for failing in (data, data.filter(bool)):
        with quiet(), loader(failing, 2, collate=list, workers=1, backend="thread") as source:
            batches = iter(source)
            assert [row["id"] for _ in range(11) for row in next(batches)] == list(range(1, 23))
            for _ in range(2):
                with pytest.raises(fl.SampleError, match=r"row 22 of .*0000\.jsonl \(at byte [\d,]+\) failed in trans"):
                    next(batches)
            source.skip(1)
            assert next(iter(source))[0]["id"] in (25, 26)


def test_counting_again_says_why_and_how_to_avoid_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("feedline.storage._progress._QUIET_SECONDS", 0)
    data = stream(write(tmp_path, "jsonl", DOCUMENTS, 2), "jsonl").filter(is_kept)
    [state] = run(data, 8, 1, 60)[1]
    run(data, 8, 1, 1, state)
    assert not capsys.readouterr().err
    run(data, 8, 1, 1, state | {"bookmarks": []})
    assert "no bookmark near here" in (said := capsys.readouterr().err) and "all ranks' states" in said


def test_a_filtered_iterable_refuses_other_shard_files(tmp_path):
    def data(*names):
        return fl.from_iterable(lambda path: path.read_text(), shards=[tmp_path / name for name in names]).filter(bool)

    for name in "abc":
        (tmp_path / name).write_text("1234")
    with pytest.raises(fl.StateError, match="names or order of the shards"):
        run(data("a", "c"), 2, 1, 1, run(data("a", "b"), 2, 1, 1)[1])


def test_a_streams_batches_are_freed_without_the_garbage_collector(tmp_path):
    data = stream(write(tmp_path, "tar", DOCUMENTS, 2), "tar").map(lambda sample: np.zeros(3))
    gc.disable()
    try:
        with loader(data, 4, workers=1, backend="thread") as source:
            batches = [weakref.ref(batch) for batch in itertools.islice(source, 20)]
            assert sum(batch() is not None for batch in batches) <= 2
    finally:
        gc.enable()


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2, "backend": "process", "collate": list}])
def test_ids_of_any_size_and_sign_survive_packing(options):
    edges = [0, 2**16 - 1, 2**16, 2**32 - 1, 2**32, 2**63 - 1, -1]
    documents = [{"tokens": np.array([edge, 7, edge])} for edge in edges for _ in range(128)]
    with fl.Loader(fl.from_iterable(lambda _: documents, shards=[0]).pack(7), 384, **options) as loader:
        batch = next(iter(loader))
    rows = batch["tokens"] if isinstance(batch, dict) else np.stack([row["tokens"] for row in batch])
    assert rows.dtype == np.int64
    assert rows.ravel().tolist() == [token for document in documents for token in document["tokens"].tolist()]
