"""Each reader with `stream=True`: its rows, its parts, and files as people save them."""

import collections
import datetime
import gzip
import io
import json
import os
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from tests.streams import WRITERS, documents, id_of, quiet, reader, rows_of, run, stream, tar_bytes, write
from tests.support import loader

pytestmark = pytest.mark.filterwarnings("ignore:with stream=True, window= counts bytes")


def indexed(folder, kind):
    return list(reader(kind)(folder, **({} if "tar" in kind else {"raw": True})))


@pytest.mark.parametrize("kind", WRITERS)
def test_a_stream_gives_the_rows_of_the_indexed_reader_without_end_and_caches_nothing(kind, tmp_path, monkeypatch):
    folder = write(tmp_path / "data", kind, documents(50), 3)
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    rows = rows_of(stream(folder, kind), 120)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert rows == (indexed(folder, kind) * 3)[:120]


@pytest.mark.parametrize("kind", WRITERS)
def test_parts_of_a_few_shards_hold_each_sample_once_and_are_located_and_resumed(kind, tmp_path):
    folder = write(tmp_path, kind, documents(240, longest=900), 3)
    data = stream(folder, kind).shuffle(lanes=4, window=2000).random_map(lambda row, rng: row)
    with loader(data, 4, collate=list, with_info=True) as source:
        batches = iter(source)
        found = [
            (row, place)
            for _ in range(180)
            for rows, info in [next(batches)]
            for row, [place] in zip(rows, source.locate(info), strict=True)
        ]
    counts = collections.Counter(id_of(row) for row, _ in found)
    assert set(counts) == set(range(240)) and {2, 3, 4} >= set(counts.values())
    assert len({id_of(row) for row, _ in found[:180]}) == 180
    assert all(
        (os.path.basename(at.file), at.row) == (f"{id_of(row) // 80:04}.{kind}", id_of(row) % 80) for row, at in found
    )
    for steps in (9, 31):
        _, states, _ = run(data, 4, 1, steps)
        assert run(data, 4, 2, 25, states[0])[0] == [row for row, _ in found[4 * steps :][:100]]


def first_repeat(data, count):
    seen = set()
    with quiet(), loader(data, 64, collate=list) as source:
        for batch in source:
            for row in batch:
                if id_of(row) in seen:
                    return len(seen) / count
                seen.add(id_of(row))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("kind", "shards", "each", "group"), [("parquet", 15, 700, 10), ("parquet", 15, 200, 500), ("tar", 1000, 10, 0)]
)
def test_no_sample_comes_twice_before_most_have_come_once(kind, shards, each, group, tmp_path):
    count = 0
    for shard in range(shards):
        rows = [{"id": count + row, "text": "x"} for row in range(each + each * (shard * 7 % 11) // 100)]
        options = {"group": group} if group else {}
        (tmp_path / f"{shard:04}.{kind}").write_bytes(WRITERS[kind](rows, **options))
        count += len(rows)
    data = stream(tmp_path, kind)
    assert ("lanes=64" in repr(data)) == (group != 500)
    assert first_repeat(data.shuffle(), count) > 0.85
    assert first_repeat(data, count) > 0.85


def test_shards_of_very_different_sizes_are_cut_in_proportion(tmp_path):
    rows = [{"id": number, "text": "x" * 50} for number in range(3000)]
    for name, part in {"a": rows[:2500], "b": rows[2500:2900], "c": rows[2900:]}.items():
        (tmp_path / f"{name}.parquet").write_bytes(WRITERS["parquet"](part, group=10))
    data = stream(tmp_path, "parquet").shuffle()
    assert "lanes=16" in repr(data) and first_repeat(data, 3000) > 0.85


def test_columns_and_partitions_are_as_stored(tmp_path):
    values = {
        "n": [1, None],
        "when": [datetime.datetime(2020, 1, 2), None],
        "object": [{"a": [1, 2]}, {"a": None}],
        "kind": pa.array(["x", "y"]).dictionary_encode(),
    }
    for label in (0, 1):
        (tmp_path / f"label={label}").mkdir()
        pq.write_table(pa.table(values), tmp_path / f"label={label}" / "a.parquet")
    for columns in (None, ["label", "n"], ["label"], ["object"]):
        data = fl.read_parquet(tmp_path, columns=columns, stream=True).shuffle(lanes=1)
        expected = list(fl.read_parquet(tmp_path, columns=columns, raw=True))
        for options in ({}, {"workers": 1, "backend": "process"}) if columns is None else ({},):
            assert sorted(map(repr, rows_of(data.filter(bool), 4, **options))) == sorted(map(repr, expected))
    with pytest.raises(fl.ConfigError, match=r"a\.parquet has no column 'm'; its columns are 'n'"):
        rows_of(fl.read_parquet(tmp_path, columns=["m"], stream=True), 1, on_error="replace")


def test_old_parquet_times_do_not_wrap_round(tmp_path):
    times = [datetime.datetime(9999, 1, 1), datetime.datetime(2000, 1, 1)]
    pq.write_table(pa.table({"t": times}), tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    assert [row["t"] for row in rows_of(stream(tmp_path, "parquet"), 2)] == times


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b'\xef\xbb\xbf{"a": "1"}\r\n\r\n  {"a": "2"}\r{"a": "3"}'),
        ("a.jsonl", gzip.compress(b'{"a": "1"}\n', mtime=0) + gzip.compress(b'{"a": "2"}\n{"a": "3"}\n', mtime=0)),
        ("a.csv", b'Title\n\nb;a\nx;1\n\n"y\nz";2\nb;a\nx;3\n'),
        ("a.csv", "a,b\r\n1,x\r\n2,x\r\n3,x".encode("utf-16")),
        ("a.tsv", b'a\tb\n1\t"x\n2\tx\n3\t"y" z\n'),
    ],
)
def test_text_as_people_save_it_reads_and_resumes(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    data = stream(tmp_path, name.replace("tsv", "csv"), columns=["a"])
    assert rows_of(data, 4) == [{"a": text} for text in "1231"]
    data = data.shuffle(window=1)
    for steps in (5, 6, 7):
        assert rows_of(data, 2, state=run(data, 1, 1, steps)[1][0]) == rows_of(data, steps + 2)[steps:]


def test_shards_in_a_zip_archive_are_streamed(tmp_path):
    rows = documents(6)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.jsonl", WRITERS["jsonl"](rows[:3]), zipfile.ZIP_DEFLATED)
        archive.writestr("b.jsonl", WRITERS["jsonl"](rows[3:]))
    assert sorted(rows_of(fl.read_jsonl(tmp_path / "a.zip", stream=True).shuffle(lanes=1), 6), key=id_of) == rows


def test_a_tars_junk_copies_links_and_bad_members_follow_the_indexed_rules_or_are_named(tmp_path):
    members = [("README", b""), ("._a.txt", b"?"), ("a.txt", b"1"), ("a.txt", b"1"), ("b.txt", b"1"), ("b.txt", b"2")]
    data = io.BytesIO(tar_bytes([*members, ("c.json", b"{"), ("d.txt", b"4")]))
    with tarfile.open(fileobj=data, mode="a") as archive:
        link = tarfile.TarInfo("e.txt")
        link.type, link.linkname = tarfile.LNKTYPE, "a.txt"
        archive.addfile(link)
    (tmp_path / "a.tar").write_bytes(data.getvalue())
    rows, _, errors = run(stream(tmp_path, "tar"), 1, 1, 3, on_error="replace")
    assert [row["__key__"] for row in rows] == ["a", "d", "a"]
    assert [cause in error for cause, error in zip(("twice", "decoded", "dereference"), errors, strict=True)] == [
        True
    ] * 3


def test_a_tar_whose_samples_are_split_up_is_refused(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes([("a.cls", b"1"), ("b.cls", b"2"), ("a.txt", b"x"), ("b.txt", b"y")]))
    with pytest.raises(fl.SourceError, match=r"sample a do not lie next to each other in .*a\.tar"):
        rows_of(stream(tmp_path, "tar"), 1, on_error="replace")


def test_a_tar_that_holds_tars_is_never_cut_inside_one(tmp_path):
    inner = tar_bytes([(f"{number}.txt", b"inner") for number in range(30)])
    (tmp_path / "a.tar").write_bytes(tar_bytes([(f"{number}.tar", inner) for number in range(8)]))
    assert sorted(row["__key__"] for row in rows_of(stream(tmp_path, "tar").shuffle(lanes=4), 8)) == list("01234567")


def test_a_file_for_another_reader_is_named_for_what_it_is(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(WRITERS["parquet"](documents(3)))
    (tmp_path / "b.parquet").write_bytes(gzip.compress(WRITERS["parquet"](documents(3))))
    with pytest.raises(fl.SourceError, match=r"is a Parquet file; use fl\.read_parquet"):
        rows_of(stream(tmp_path, "jsonl"), 1)
    with pytest.raises(fl.SourceError, match="compressed as a whole with gzip"):
        rows_of(stream(tmp_path, "parquet"), 1)


def test_a_local_shard_that_is_rewritten_during_a_run_is_an_error_and_a_touched_one_is_not(tmp_path):
    path = write(tmp_path, "jsonl", documents(4), 1) / "0000.jsonl"
    with loader(stream(tmp_path, "jsonl"), 4, collate=list, on_error="replace") as source:
        first = next(batches := iter(source))
        os.utime(path, (1, 1))
        assert [next(batches) for _ in range(3)] == [first] * 3
        path.write_bytes(path.read_bytes().replace(b"xx", b"yy"))
        with pytest.raises(fl.SourceError, match="has changed since it was opened"):
            for _ in range(3):
                assert next(batches) == first


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "csv", "saved"])
def test_a_hugging_face_split_streams_as_its_raw_rows(kind, tmp_path):
    datasets = pytest.importorskip("datasets")
    columns = {"text": ["a", "b", None], "label": [1, 0, 1], "score": [0.1, 2.0, None]}
    features = {
        "text": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["no", "yes"]),
        "score": datasets.Value("float32"),
    }
    table = datasets.Dataset.from_dict(columns, datasets.Features(features))
    if kind == "saved":
        table.save_to_disk(tmp_path)
    else:
        getattr(table, f"to_{kind.removesuffix('l')}")(tmp_path / f"train.{kind}")
        card = [{"name": "text", "dtype": "string"}, {"name": "score", "dtype": "float32"}]
        card.insert(1, {"name": "label", "dtype": {"class_label": {"names": ["no", "yes"]}}})
        (tmp_path / "README.md").write_text(f"---\ndataset_info: {json.dumps({'features': card})}\n---\n")
    data = fl.read_hf(tmp_path, stream=True)
    assert rows_of(data, 3) == list(fl.read_hf(tmp_path, raw=True)) == list(table)
    assert data.classes == ["no", "yes"]
    assert rows_of(fl.read_hf(tmp_path, columns=["label"], stream=True), 2) == [{"label": 1}, {"label": 0}]


def test_hugging_face_tars_stream_as_their_raw_rows(tmp_path):
    pytest.importorskip("datasets")
    members = [(f"{key}.{name}", data) for key in "abcde" for name, data in (("jpg", b"..."), ("json", b'{"a": 1}'))]
    (tmp_path / "train.tar").write_bytes(tar_bytes(members))
    assert rows_of(fl.read_hf(tmp_path, stream=True), 5) == list(fl.read_hf(tmp_path, raw=True))


def test_what_needs_random_access_is_refused_with_the_remedy(tmp_path):
    data = stream(write(tmp_path, "jsonl", documents(4), 1), "jsonl")
    for attempt in (len, lambda ds: ds.measure(len), lambda ds: ds.cache(), lambda ds: fl.concat([ds])):
        with pytest.raises(fl.ConfigError, match="without stream=True"):
            attempt(data)
    with pytest.raises(fl.ConfigError, match=r"before repeat\(\) or fl\.mix"):
        fl.mix({"a": data}).pack(4)
    with pytest.raises(fl.ConfigError, match="must be True or False"):
        fl.read_jsonl(tmp_path, stream="yes")
    with pytest.warns(UserWarning, match="window= counts bytes"):
        data.shuffle(window=1000)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
@pytest.mark.parametrize(("shards", "groups", "lanes"), [(1, 50, 64), (1, 6, 8), (4, 3, 8), (3, 20, 16)])
def test_more_lanes_than_the_default_still_end_a_cycle_together(kind, shards, groups, lanes, tmp_path):
    rows = [{"id": 10_000 + number, "text": "x"} for number in range(shards * groups * 70)]
    for shard in range(shards):
        table = pa.Table.from_pylist(rows[shard::shards])
        if kind == "parquet":
            pq.write_table(table, tmp_path / f"{shard}.parquet", row_group_size=70)
        else:
            with pa.ipc.new_file(tmp_path / f"{shard}.arrow", table.schema) as writer:
                writer.write_table(table, max_chunksize=70)
    assert first_repeat(stream(tmp_path, kind).shuffle(lanes=lanes), len(rows)) > 0.85


def test_pack_finds_documents_though_the_filter_leaves_out_the_first_shards(tmp_path):
    for name, count in (("de", 1_100_000), ("en", 10)):
        pq.write_table(
            pa.table({"lang": pa.repeat(name, count), "n": pa.repeat(1, count)}), tmp_path / f"{name}.parquet"
        )
    english = stream(tmp_path, "parquet").filter(lambda row: row["lang"] == "en")
    assert "pack(8" in repr(english.map(lambda row: {"tokens": [row["n"]]}).pack(8))
