"""JSON Lines and CSV."""

import csv
import gzip
import io
import json
import random
import warnings

import numpy as np
import pyarrow as pa
import pytest

import feedline as fl
from feedline.sources._tables import _json, _text
from feedline.storage import _compression
from tests.servers import serve_http
from tests.sources.tables import assert_same, batches, check_guarantees, plain, rows_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = [
    {"id": "007", "text": 'Zoë said, "hi"; bye', "count": 3, "score": 0.5, "ok": True},
    {"id": "12", "text": "日本語\u2028 \U0001f600", "count": -4, "score": 2.0, "ok": False},
    {"id": "300", "text": "plain", "count": 0, "score": 1e-05, "ok": True},
]


def as_csv(rows=ROWS, **options):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), **{"lineterminator": "\n", **options})
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def as_jsonl(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


@pytest.fixture
def write(tmp_path):
    def write(content, name):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def read_csv(write):
    return lambda content, **options: fl.read_csv(write(content, "a.csv"), **options)


@pytest.fixture
def read_jsonl(write):
    return lambda content, **options: fl.read_jsonl(write(content, "a.jsonl"), **options)


FORMATS = pytest.mark.parametrize(
    ("read", "dump", "suffix"), [(fl.read_csv, as_csv, "csv"), (fl.read_jsonl, as_jsonl, "jsonl")], ids=["csv", "jsonl"]
)

SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n  \n")).encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: zstd(text.encode("utf-16")),
}


@FORMATS
@pytest.mark.parametrize("save", SAVED)
def test_a_file_as_people_save_it_gives_the_same_rows(write, read, dump, suffix, save):
    ds = read(write(SAVED[save](dump()), f"my data [v2] (1).{suffix}"))
    assert rows_of(ds) == ROWS
    batch = batches(ds, 1)[1]
    assert [batch[name].dtype for name in ("count", "score", "ok")] == [np.int64, np.float64, bool]


@FORMATS
def test_joined_files_give_the_rows_of_both(write, read, dump, suffix):
    assert rows_of(read(write(dump().encode("utf-8-sig") * 2, f"a.{suffix}"))) == ROWS * 2


@FORMATS
def test_the_guarantees_hold(write, read, dump, suffix, tmp_path):
    write(dump(ROWS * 7), f"a.{suffix}")
    write(gzip.compress(dump(ROWS * 5).encode()), f"b.{suffix}.gz")
    check_guarantees(read(tmp_path).shuffle())


@FORMATS
def test_remote_files_read_the_same_through_faults(write, read, dump, suffix, tmp_path):
    write(dump(), f"a.{suffix}")
    write(zstd(dump().encode()), f"b.{suffix}.zst")
    with serve_http(tmp_path) as server:
        server.faults.extend(["cut", 503])
        assert rows_of(read(server.url), workers=1) == ROWS * 2


@pytest.mark.filterwarnings("ignore:feedline goes on without caching")
def test_a_full_shuffle_with_a_small_cache_neither_fetches_nor_unpacks_again_and_again(write, tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "100kB")
    text = as_jsonl(ROWS * 200).encode()
    for name in "abcd":
        write(text, f"{name}.jsonl")
        write(gzip.compress(text), f"{name}.gz")
    unpacked, inflate = [], _compression.open_decoder
    monkeypatch.setattr(_compression, "open_decoder", lambda *args: unpacked.append(1) or inflate(*args))
    with serve_http(tmp_path) as server:
        remote, packed = fl.read_jsonl(f"{server.url}/*.jsonl"), fl.read_jsonl(tmp_path / "*.gz")
        server.requests.clear()
        assert len(rows_of(remote.shuffle(), 32)) == len(rows_of(packed.shuffle(), 32)) == 2400
        assert server.bytes_sent == 4 * len(text)
    assert 4 <= len(unpacked) <= 3 * 4


@pytest.mark.parametrize(
    ("suffix", "line", "cause"),
    [
        ("jsonl", b'{"id": "1", "text": }', "not valid JSON"),
        ("jsonl", b"[1, 2]", "holds a list; each row must be an object"),
        ("jsonl", b'{"id": "1"} {"id": "2"}', "one object on each line"),
        ("jsonl", b'{"text": "caf\xe9"}', "not UTF-8 text: it has the byte 0xe9"),
        ("jsonl", b'{"a":' + b"[" * 64 + b"]" * 64 + b"}", "nested deeper than the limit of 64"),
        ("jsonl", b'{"a":' * 100_000, "nested deeper than the limit of 64"),
        ("jsonl", b'{"count": ' + b"1" * 5000 + b"}", "too many digits"),
        ("csv", b"1,short", "has 2 of the 5 fields"),
        ("csv", b"1,a,b,2,0.5,true", "has 6 fields, not 5"),
        ("csv", b'1,"open,2,0.5,true', "quote that is not closed"),
        ("csv", b'1,"a"b,2,0.5,true', "stray quote"),
        ("csv", b"1,caf\xe9,2,0.5,true", "not UTF-8 text: it has the byte 0xe9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_costs_no_other_row(write, suffix, line, cause):
    read, dump = (fl.read_csv, as_csv) if suffix == "csv" else (fl.read_jsonl, as_jsonl)
    lines = dump(ROWS * 2).encode().split(b"\n")
    lines[3:3] = [b"", line]
    with pytest.warns(UserWarning, match=rf"a\.{suffix}, line 5 .*{cause}"):
        ds = read(write(b"\n".join(lines), f"a.{suffix}"))
    with pytest.raises(fl.SampleError, match=rf"a\.{suffix}, line 5\b.*{cause}"):
        rows_of(ds)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        [(rows, info)] = batches(ds, collate=list, with_info=True, on_error="replace")
    assert [plain(row) for row, valid in zip(rows, info.valid, strict=True) if valid] == ROWS * 2


@FORMATS
def test_a_truncated_file_is_named(write, read, dump, suffix):
    with pytest.warns(UserWarning, match="may be truncated"):
        ds = read(write(dump()[:-14], f"a.{suffix}"))
    with pytest.raises(fl.SampleError, match=rf"a\.{suffix}, line \d.*may be truncated"):
        ds[2]
    with pytest.raises(fl.SourceError, match=r"b\.gz is a truncated"):
        read(write(gzip.compress(dump().encode())[:-20], "b.gz"))
    with pytest.raises(fl.SourceError, match=r"c\.txt is truncated"):
        read(write(dump().encode("utf-16")[:-1], "c.txt"))


@FORMATS
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no data"),
        (b"\xef\xbb\xbf\r\n", "holds no data"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "Git LFS pointer"),
        (b"PAR1\x15\x04", "use fl.read_parquet"),
        (b"PK\x03\x04\x14", "Excel workbook"),
        (random.Random(0).randbytes(5000), "line"),
    ],
    ids=["empty", "blank", "pointer", "parquet", "workbook", "noise"],
)
def test_a_file_that_is_no_table_is_named(write, read, dump, suffix, content, message):
    with pytest.raises(fl.SourceError, match=rf"a\.{suffix}.*{message}"):
        read(write(content, f"a.{suffix}"))


@FORMATS
def test_an_empty_shard_is_noted_and_the_rest_is_read(write, read, dump, suffix, tmp_path):
    write("", f"a.{suffix}")
    write(dump(), f"b.{suffix}")
    with pytest.warns(UserWarning, match=rf"a\.{suffix} has no rows"):
        assert rows_of(read(tmp_path, columns=["ok", "id"])) == [{"ok": row["ok"], "id": row["id"]} for row in ROWS]


@FORMATS
def test_long_rows_are_read_up_to_the_limit(write, read, dump, suffix, monkeypatch):
    rows = [ROWS[0], {**ROWS[1], "text": "x" * 300_000}]
    assert rows_of(read(write(dump(rows), f"a.{suffix}"))) == rows
    assert csv.field_size_limit() == 131072
    monkeypatch.setattr(_text, "MAX_LINE", 200_000)
    with pytest.raises(fl.SourceError, match=r"line \d is longer than the limit of 200,000"):
        read(write(dump(rows), f"b.{suffix}"))


def test_json_columns_have_one_type_though_a_late_row_decides_it(read_jsonl):
    early = {"x": 1, "n": 1, "tokens": [1], "id": 1, "meta": {"a": 1}, "odd": {"v": 1}}
    late = {"x": 0.5, "tokens": None, "id": 2**70, "meta": {"b": "new"}, "odd": {"v": "1"}, "extra": "e"}
    with pytest.warns(UserWarning, match="the column 'meta' are .*raw=True"):
        ds = read_jsonl(as_jsonl([early] * 3000 + [late]))
    first, last = (batches(ds.select([index]))[0] for index in (0, 3000))
    for batch in (first, last):
        assert [batch[name].dtype for name in ("x", "n", "tokens")] == [np.float64, np.float64, np.int64]
        assert batch["meta"]["a"].dtype == np.float64
    assert (first["id"], last["id"], first["odd"], last["odd"]) == ([1], [2**70], [{"v": 1}], [{"v": "1"}])
    assert plain(ds[0]) == {**early, "meta": {"a": 1, "b": None}, "extra": None}
    assert ds._content.lengths(None).tolist() == [1] * 3000 + [0]


def test_empty_objects_are_rows_unless_there_is_nothing_else(write, read_jsonl, tmp_path):
    with pytest.raises(fl.SourceError, match=r"a\.jsonl holds only empty objects"):
        read_jsonl("{}\n{}\n")
    assert list(fl.read_jsonl(tmp_path, raw=True)) == [{}, {}]
    write('{"t": "a"}', "b.jsonl")
    assert fl.read_jsonl(tmp_path).column("t") == [None, None, "a"]


@FORMATS
@pytest.mark.parametrize("raw", [False, True])
def test_a_file_that_is_rewritten_in_place_never_mixes_old_and_new_rows(write, read, dump, suffix, raw):
    rows = [{"n": n, "text": "x"} for n in range(10, 30)]
    ds = read(write(dump(rows), f"a.{suffix}"), raw=raw)
    assert int(ds[0]["n"]) == 10
    write(dump(rows[::-1]), f"a.{suffix}")
    with pytest.raises(fl.SourceError, match=rf"a\.{suffix} has changed"):
        ds[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2, ensure_ascii=False),
        "\n".join(json.dumps(r, indent=1) for r in ROWS),
    ],
    ids=["array", "indented array", "indented objects"],
)
def test_json_that_is_not_one_object_a_line_gives_the_same_rows(read_jsonl, monkeypatch, text, encoding):
    monkeypatch.setattr(_json, "_READ", 7)
    assert rows_of(read_jsonl(text.encode(encoding))) == ROWS
    for cut in (1, 30):
        with pytest.raises(fl.SourceError, match=r"a\.jsonl, line \d+ .*may be truncated"):
            read_jsonl(text[:-cut].encode(encoding))


def test_the_wrong_text_reader_says_so(read_csv, read_jsonl):
    with pytest.raises(fl.SourceError, match=r"use fl\.read_jsonl"):
        read_csv(as_jsonl())
    with pytest.raises(fl.SourceError, match="line 1 is not valid JSON"):
        read_jsonl(as_csv())
    with pytest.raises(fl.SourceError, match="line 2 follows a list; each row must be an object"):
        read_jsonl('[{"role": "user"}]\n[{"role": "user"}]\n')


def test_public_files_read_as_json_reads_them(media):
    paths = list((media / "shards" / "jsonl").iterdir())
    assert paths
    for path in paths:
        for ours, line in zip(fl.read_jsonl(path), path.read_bytes().strip().splitlines(), strict=True):
            assert_same(ours, json.loads(line))


EXPORTS = {
    "semicolons": as_csv(delimiter=";"),
    "tabs": as_csv(delimiter="\t"),
    "bars": as_csv(delimiter="|"),
    "all quoted": as_csv(quoting=csv.QUOTE_ALL),
    "decimal commas": as_csv(delimiter=";").replace("0.5", "0,5").replace("2.0", "2,0").replace("1e-05", "0,00001"),
    "spaces after commas": as_csv(delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "title": "Sales report\n\n" + as_csv(),
    "padded title": "Sales report,,,,\n,,,,\n" + as_csv(),
    "title with a comma": "Sales, by month\n\n" + as_csv(delimiter=";"),
    "comments": "# Exported: today\n# Source: here, and there\n" + as_csv(),
    "separator hint": "sep=;\n" + as_csv(delimiter=";"),
    "trailing separators": as_csv().replace("\n", ",\n") + ",,,,,\n",
    "spaces in the header": as_csv().replace("id,text", " id ,text ", 1),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_a_spreadsheets_export_gives_the_same_rows(read_csv, export):
    assert rows_of(read_csv(EXPORTS[export])) == ROWS


@pytest.mark.parametrize("delimiter", ",;\t")
def test_awkward_text_survives_whatever_the_csv_module_writes(read_csv, delimiter):
    rng = random.Random(1)
    pieces = ["a", " ", ",", ";", "\t", '"', "\n", "\r\n", "\n\n", "#", "é", "|", "\0"]
    for count in (1, 2, 5, 40, 300):
        rows = [{"n": n, "text": "".join(rng.choices(pieces, k=rng.randrange(8))) + "x"} for n in range(count)]
        assert rows_of(read_csv(as_csv(rows, delimiter=delimiter, lineterminator="\r\n"))) == rows


@pytest.mark.parametrize("encoding", ["utf-32-le", "utf-32-be"])
def test_utf_32_needs_no_byte_order_mark(read_csv, read_jsonl, encoding):
    assert rows_of(read_csv(as_csv().encode(encoding))) == ROWS
    assert rows_of(read_jsonl(as_jsonl().encode(encoding))) == ROWS


def test_many_unclosed_quotes_spoil_only_their_own_lines(read_csv):
    with pytest.warns(UserWarning, match="line 3 opens a quote.* 20,000 rows"):
        ds = read_csv("a,b\n1,2\n" + 'x","y\n' * 20_000 + "3,4\n")
    assert rows_of(ds.select([0, 20_001])) == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]


def test_a_line_number_counts_the_lines_inside_quotes(read_csv):
    with pytest.warns(UserWarning, match="line 5 has 1 of the 2 fields"):
        read_csv('a,b\n"x\n\ny",1\nshort\nz,2\n')


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["007", "8"], ["007", "8"]),
        (["+4917", "+4918"], ["+4917", "+4918"]),
        (["12345678901234567890", "1"], ["12345678901234567890", "1"]),
        (["9007199254740993", ""], ["9007199254740993", ""]),
        (["9007199254740993", " 2 "], [9007199254740993, 2]),
        (["1", "2.5", "-1e3"], [1.0, 2.5, -1000.0]),
        (["1", "", "NA", "n/a"], [1.0, None, None, None]),
        (["NA", "US", ""], ["NA", "US", ""]),
        (["TRUE", "false"], [True, False]),
        (["1_000", "\uff11", "0x1f", "x"], ["1_000", "\uff11", "0x1f", "x"]),
        (["2024-01-02", "01/02/2024"], ["2024-01-02", "01/02/2024"]),
        (["", ""], ["", ""]),
    ],
)
def test_a_column_is_numeric_only_if_nothing_is_lost(read_csv, cells, values):
    found = plain(read_csv(as_csv([{"key": "k", "value": cell} for cell in cells])).column("value"))
    assert found == values
    assert list(map(type, found)) == list(map(type, values))


def test_one_late_cell_or_shard_decides_a_columns_type_for_all(write, tmp_path):
    write("zip,n\n" + "10001,1\n" * 3000 + "10002,\n", "a.csv")
    write("n;zip\n2;02134\n", "b.csv")
    ds = fl.read_csv(tmp_path)
    assert rows_of(ds.select([0, 3001, 3000])) == [
        {"zip": "10001", "n": 1},
        {"zip": "02134", "n": 2},
        {"zip": "10002", "n": None},
    ]
    assert ds[0]["n"].dtype == np.float64


@pytest.mark.parametrize(
    ("content", "remark", "first"),
    [
        ("k,n\na,1\nb,2\nc,#DIV/0!\n", "line 4: column 'n' is read as text, because '#DIV/0!'", {"k": "a", "n": "1"}),
        ('k,n\na,"1,234"\nb,5\n', "line 2: column 'n' is read as text", {"k": "a", "n": "1,234"}),
        ("k;n\na;1,234\nb;5\n", "may mark decimals or thousands", {"k": "a", "n": "1,234"}),
        ("k\tn\na\t1.200\nb\t5\n", "the point in '1.200' is read as a decimal point", {"k": "a", "n": 1.2}),
        ("My report\n\ntext\na\n", "if it is a title, delete it", {"My report": "text"}),
        ("Sales, May\n\nk,n\na,1\n", "if it is a title, delete it", {"Sales": "k", "May": "n"}),
        ("k,n,\na,1,\nb,2,late\n", "column 3 has no name", {"k": "a", "n": 1, "column_3": ""}),
        ("Report\nk,n\na,1\nb,2\n", "line 1 is taken for a title", {"k": "a", "n": 1}),
        ("k,n\na,1\n,\nb,2\n", "line 3 has only empty cells", {"k": "a", "n": 1}),
        ("k,n\na,1\nTotal,1\n", "line 3 looks like a row of totals", {"k": "a", "n": 1}),
        ("cat.jpg,3\ndog.jpg,4\n", "if the file has no header", {"cat.jpg": "dog.jpg", "3": 4}),
    ],
)
def test_a_doubtful_reading_comes_with_a_warning(read_csv, content, remark, first):
    with pytest.warns(UserWarning, match=remark):
        assert rows_of(read_csv(content))[0] == first


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,2.5\n3,4.5\n", "line 1 holds numbers, not column names"),
        ("Sales, May\na,b,c\n1,2,3\n", "line 1 has 2 fields and the rows below it have 3; if it is a title"),
        ("a,a\n1,2\n", "line 1 names several columns 'a'"),
        ("a,b;c\n1,2;3\n", "could be separated by any of ',', ';'"),
        ("```csv\na,b\n1,2\n```\n", "line 1 is a Markdown code fence"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_cause(read_csv, content, message):
    with pytest.raises(fl.SourceError, match=message):
        read_csv(content)


def test_names_and_delimiter_settle_what_a_file_leaves_open(read_csv):
    assert rows_of(read_csv("1\t2.5\n3\t4\n", names=["a", "b"])) == [{"a": 1, "b": 2.5}, {"a": 3, "b": 4}]
    assert rows_of(read_csv("a,b\n1,2\n", names=["a", "b"], columns=["b"])) == [{"b": 2}]
    assert rows_of(read_csv("a,b;c\nx,y;3\n", delimiter=";")) == [{"a,b": "x,y", "c": 3}]
    assert rows_of(read_csv("x.jpg 1\ny.jpg 0\n", delimiter=" ", names=["path", "label"]))[1]["path"] == "y.jpg"
    with pytest.raises(fl.ConfigError, match="one character"):
        read_csv("a\n", delimiter="::")


def test_one_column_an_index_column_and_a_header_of_years_are_read(read_csv):
    assert read_csv('text\n"a, b"\n""\nc; d\n').column("text") == ["a, b", "", "c; d"]
    assert read_csv("text\nyes, well\nno\nmaybe\n").column("text") == ["yes, well", "no", "maybe"]
    assert rows_of(read_csv(",text\n0,a\n")) == [{"column_1": 0, "text": "a"}]
    assert rows_of(read_csv("#,2023,2024\n1,5,6\n")) == [{"#": 1, "2023": 5, "2024": 6}]


def test_quotes_are_plain_characters_in_a_tsv_file_that_does_not_quote(read_csv):
    texts = ['"Hello," he said', '"unclosed', 'a 5" nail', '"whole"']
    assert read_csv("text\tn\n" + "".join(f"{text}\t1\n" for text in texts)).column("text") == texts


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["名", "名前", "имя"])
def test_unmarked_utf_16_need_not_start_with_ascii(write, encoding, name):
    assert rows_of(fl.read_csv(write(f"{name},n\nä,1\n".encode(encoding), "a.csv"))) == [{name: "ä", "n": 1}]


def test_stray_zero_bytes_do_not_make_a_file_utf_16(write):
    assert rows_of(fl.read_csv(write(b"a\0b,n\nx,1\n", "a.csv"))) == [{"a\0b": "x", "n": 1}]
    with pytest.warns(UserWarning, match="line 1 is not valid JSON"):
        assert fl.read_jsonl(write(bytes(40) + b'\n{"n": 1}\n', "a.jsonl"))[1] == {"n": 1}
