"""Each record is followed to its file, which is read without feedline."""

import csv
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from tests.servers import serve_http
from tests.support import loader, numbers, take
from tests.tars import write_tar

# Every token is unique, and so tells its document.
DOCUMENTS = [[100 * n + i for i in range(1 + n * 5 % 11)] for n in range(1, 13)]
SHARDS = [DOCUMENTS[:5], DOCUMENTS[5:6], DOCUMENTS[6:]]


def parsed(field):
    return lambda sample: {"tokens": json.loads(sample[field])}


def parquet(folder):
    for number, shard in enumerate(SHARDS):
        pq.write_table(pa.table({"tokens": shard}), folder / f"train-{number}.parquet", row_group_size=2)
    return fl.read_parquet(folder), lambda file, row: pq.read_table(file)["tokens"][row].as_py()


def arrow(folder):
    for number, shard in enumerate(SHARDS):
        with pa.ipc.new_file(folder / f"{number}.arrow", (table := pa.table({"tokens": shard})).schema) as writer:
            writer.write_table(table, max_chunksize=2)
    return fl.read_arrow(folder), lambda file, row: pa.ipc.open_file(file).read_all()["tokens"][row].as_py()


def jsonl(folder):
    for number, shard in enumerate([*SHARDS[:1], [], *SHARDS[1:]]):
        (folder / f"{number}.jsonl").write_text("".join(json.dumps({"tokens": d}) + "\n\n" for d in shard))
    with pytest.warns(UserWarning, match="has no rows"):
        data = fl.read_jsonl(folder)
    return data, lambda file, row: json.loads(Path(file).read_text().split("\n\n")[row])["tokens"]


def csv_files(folder):
    for number, shard in enumerate(SHARDS):
        (folder / f"{number}.csv").write_text("n,list\n" + "".join(f'1,"{d}"\n' for d in shard))

    def stored(file, row):
        return json.loads(list(csv.DictReader(Path(file).read_text().splitlines()))[row]["list"])

    return fl.read_csv(folder).map(parsed("list")), stored


def tar(folder):
    for number, shard in enumerate(SHARDS):
        write_tar(folder / f"train-{number}.tar", {f"{d[0]}.txt": json.dumps(d).encode() for d in shard})

    def stored(file, row):
        with tarfile.open(file) as archive:
            return json.load(archive.extractfile(archive.getmembers()[row]))

    return fl.read_tar(folder).map(parsed("txt")), stored


def tokens(folder):
    for number, shard in enumerate(SHARDS):
        np.save(folder / f"{number}.npy", np.concatenate([[*d, 1] for d in shard]))

    def stored(file, row):
        flat = np.load(file)
        return np.split(flat, np.flatnonzero(flat == 1) + 1)[row].tolist()

    return fl.read_tokens(folder, eos=1), stored


def whole_files(folder, suffix):
    for number, document in enumerate(DOCUMENTS):
        (folder / str(number % 2)).mkdir(exist_ok=True)
        (folder / str(number % 2) / f"{number}.{suffix}").write_text(json.dumps(document))
    return lambda file, row: [json.loads(Path(file).read_text())][row]


def images(folder):
    stored = whole_files(folder, "jpg")
    return fl.read_images(folder).map(parsed("image")), stored


def videos(folder):
    stored = whole_files(folder, "mp4")
    return fl.read_videos(folder).map(fl.ReadFile(), field="video").map(parsed("video")), stored


def hf(folder):
    pytest.importorskip("datasets")
    stored = parquet(folder)[1]
    return fl.read_hf(folder), stored


def hf_tar(folder):
    pytest.importorskip("datasets")
    stored = tar(folder)[1]
    return fl.read_hf(folder).map(parsed("txt")), stored


def hf_images(folder):
    pytest.importorskip("datasets")
    stored = whole_files(folder, "jpg")
    return fl.read_hf(folder).map(lambda sample: parsed("bytes")(sample["image"])), stored


def in_memory(file, row):
    assert file is None
    return DOCUMENTS[row]


def arrays(folder):
    return fl.from_arrays(tokens=DOCUMENTS), in_memory


def sequence(folder):
    return fl.from_sequence([{"tokens": d} for d in DOCUMENTS]), in_memory


def items(folder):
    return fl.from_sequence({row: {"tokens": d} for row, d in enumerate(DOCUMENTS)}), in_memory


def own_source(folder):
    class Own:
        def __len__(self):
            return len(DOCUMENTS)

        def read(self, ids):
            return [{"tokens": DOCUMENTS[i]} for i in ids]

    return fl.Dataset(Own()), in_memory


@pytest.fixture(
    params=[
        *(parquet, arrow, jsonl, csv_files, tar, tokens, images, videos),
        *(hf, hf_tar, hf_images, arrays, sequence, items, own_source),
    ],
    ids=lambda make: make.__name__,
)
def source(request, tmp_path):
    """A dataset of the documents, and a function from a file and row to the tokens stored there."""
    data, stored = request.param(tmp_path)
    return data if request.param is tokens else data.measure(lambda sample: len(sample["tokens"])), stored


def located(data, steps=4, **options):
    """Pairs of a sample and its records."""
    batches = loader(data, 5, collate=list, with_info=True, **options)
    return [pair for batch, info in take(batches, steps) for pair in zip(batch, batches.locate(info), strict=True)]


def test_a_row_is_where_its_record_says(source):
    data, stored = source
    joined = fl.concat([data.select([7, 7, 0, 11]), data.split({"a": 0.5, "b": 0.5})["b"].shuffle()])
    for sample, [place] in located(joined.repeat(2).shuffle()):
        assert stored(place.file, place.row) == list(sample["tokens"])
        assert (place.source, place.start, place.stop) == (None, None, None)


@pytest.mark.parametrize("packing", [{}, {"mode": "best_fit"}, {"overlong": "truncate"}], ids=str)
def test_the_records_of_a_packed_mix_spell_out_each_row(source, packing):
    data, stored = source
    first = fl.concat([data.select(slice(6, None)), data.select([3, 1])]).pack(7, **packing).select(slice(1, None))
    other = fl.from_arrays(tokens=[[-1] * 10, [-2] * 4]).pack(7)
    rows = located(fl.mix({"web": first.shuffle(), "code": other}, weights={"web": 3, "code": 1}))
    assert {place.source for _, places in rows for place in places} == {"web", "code"}
    for sample, places in rows:
        look_up = stored if places[0].source == "web" else lambda file, row: [[-1] * 10, [-2] * 4][row]
        pieces = [look_up(place.file, place.row)[place.start : place.stop] for place in places]
        assert [sample["tokens"][sample["segment_ids"] == n + 1].tolist() for n in range(len(pieces))] == pieces
        assert sample["segment_ids"].max() == len(pieces)


def test_packing_packed_rows_still_leads_to_the_documents():
    inner = fl.from_arrays(tokens=DOCUMENTS).pack(8, mode="best_fit").map(lambda row: {"tokens": row["tokens"]})
    for sample, places in located(inner.pack(5)):
        spelt = [token for place in places for token in DOCUMENTS[place.row][place.start : place.stop]]
        assert spelt == [token for token in sample["tokens"].tolist() if token]


def test_a_zipped_row_has_a_record_for_each_side():
    for sample, places in located(fl.zip(a=numbers(9).select(slice(3, None)), b=numbers(6)).shuffle()):
        assert [place.row for place in places] == [sample["a"], sample["b"]]


def test_a_mix_of_mixes_gives_both_names():
    inner = fl.mix({"en": fl.from_sequence(["web/en"]), "fr": fl.from_sequence(["web/fr"])})
    rows = located(fl.mix({"web": inner, "code": fl.from_sequence(["code"])}))
    assert {(sample, place.source) for sample, [place] in rows} == {(n, n) for n in ("web/en", "web/fr", "code")}


def test_filler_and_replacements_are_located_where_they_were_read():
    data = numbers(7).map(lambda n: n + 0 // (n != 2))
    rows = located(data, 2, tail="pad", on_error="replace")
    assert len(rows) == 10 and all(sample == place.row != 2 for sample, [place] in rows)


@pytest.mark.parametrize("on_error", ["raise", "replace"])
def test_a_streams_items_are_located_in_their_shards(on_error):
    sizes = {"a.txt": 2, "b.txt": 7, "c.txt": 3, "d.txt": 1, "e.txt": 4}
    stream = fl.from_iterable(lambda name: ((name, row) for row in range(sizes[name])), shards=list(sizes))
    stream = stream.map(lambda item: item if on_error == "raise" or item != ("b.txt", 3) else 1 / 0)
    for sample, [place] in located(stream.shuffle(lanes=2, window=3), 12, on_error=on_error):
        assert (place.file, place.row) == sample
    for sample, [place] in located(fl.from_iterable(range(9)).shuffle(window=4)):
        assert (place.file, place.row) == (None, sample)


def test_records_are_json_and_hold_no_credentials(tmp_path):
    tar(tmp_path)
    with serve_http(tmp_path) as server:
        [(_, places), *_] = located(fl.read_tar(f"{server.url}/train-0.tar?token=secret"))
    expected = {"source": None, "file": f"{server.url}/train-0.tar", "row": 0, "start": None, "stop": None}
    assert json.loads(json.dumps(places)) == [expected]


def test_anything_but_this_loaders_info_is_refused():
    [(batch, info)] = loader(numbers(8), 8, with_info=True)
    with pytest.raises(fl.ConfigError, match="with_info=True"):
        loader(numbers(8), 8).locate(batch)
    with pytest.raises(fl.ConfigError, match="ask the loader that yielded it"):
        loader(numbers(4), 4).locate(info)
