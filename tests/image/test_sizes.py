import io
import json
import os
import subprocess
import sys
import tarfile
import warnings
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, features

import feedline as fl
from feedline import image as I
from tests.image import pngs
from tests.image.jpegs import encoded, exif, picture, with_segment
from tests.servers import serve_http

SHAPES = [(20 + 3 * number, 60 - 4 * number) for number in range(8)]
TURNED_XMP = b'<x tiff:Orientation="6"/>'


def noisy(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def photo(height, width):
    """Stored on its side."""
    return encoded(Image.new("RGB", (height, width)), exif=exif(6))


def behind_large_notes(jpeg):
    for _ in range(5):
        jpeg = with_segment(jpeg, 0xE2, bytes(65_000))
    return jpeg


def decoded_size(data, orient=True):
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(I.Decode(orient=orient)(data).shape[1:])
    except fl.SampleError:
        return [0, 0]


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for number, data in enumerate(files):
        (folder / f"{number:03}.jpg").write_bytes(data)
    return folder


def write_tar(path, files):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for number, data in enumerate(files):
            for suffix, content in (("txt", b"words"), ("jpg", data)):
                member = tarfile.TarInfo(f"{number:03}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return path


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "photos", [photo(*shape) for shape in SHAPES])


def rows(sizes):
    assert sizes.dtype == np.int64
    return list(map(tuple, sizes.tolist()))


def assorted_files():
    image = picture(40, 24)
    kinds = ["JPEG", "PNG", "WEBP", "TIFF", *["AVIF"] * ("avif" in features.get_supported_modules())]
    yield from (encoded(image, kind, exif=exif(turn)) for kind in kinds for turn in (1, 3, 5, 8))
    yield from (encoded(image, kind) for kind in ("GIF", "BMP", "PPM", "WEBP", "JPEG2000", "TGA", "ICO", "PCX"))
    yield encoded(image, "WEBP", lossless=True)
    yield encoded(image.convert("RGBA"), "WEBP", icc_profile=bytes(200))
    yield encoded(image, "WEBP", xmp=TURNED_XMP)
    yield encoded(image, "TIFF", exif=exif(6), compression="tiff_lzw")
    yield encoded(image, "PNG", exif=exif(6), save_all=True, append_images=[picture(40, 24, seed=1)])
    yield encoded(image, "MPO", exif=exif(6), save_all=True, append_images=[image])
    yield behind_large_notes(encoded(image, exif=exif(6), progressive=True))
    yield with_segment(encoded(image), 0xE1, b"http://ns.adobe.com/xap/1.0/\0" + TURNED_XMP)
    turned, long_text = pngs.exif_chunk(6), pngs.chunk(b"tEXt", b"prompt\0" + bytes(100_000))
    as_text = pngs.chunk(b"tEXt", b"Raw profile type exif\0\nexif\n1\n" + exif(6).hex().encode())
    damaged = turned[:-1] + b"?"
    for notes in (turned, long_text + turned, pngs.xmp_chunk(TURNED_XMP, compressed=True), as_text, damaged):
        yield pngs.random_png(40, 24, before=notes)
        yield from (pngs.random_png(40, 24, after=notes, split=split) for split in (7, 1000, 2**30))
    yield pngs.random_png(40, 24, pngs.PALETTE, before=pngs.exif_chunk(1), after=turned)
    yield pngs.random_png(300, 200, after=long_text + turned, split=1000)
    yield from (b"", b"not a picture", encoded(image)[:100], encoded(image, "PNG")[:20], b"RIFF\0\0\0\0WEBPVP8 ")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("orient", [True, False])
def test_sizes_are_those_of_the_decoded_pictures_in_every_format(tmp_path, orient):
    files = list(assorted_files())
    expected = [decoded_size(data, orient) for data in files]
    assert expected.count([0, 0]) == 5 and (expected.count([40, 24]) > 20) == orient
    assert I.sizes(fl.read_images(write(tmp_path / "all", files)), orient=orient).tolist() == expected
    assert I.sizes(files, orient=orient).tolist() == expected


@pytest.mark.filterwarnings("ignore")
def test_sizes_are_those_of_the_decoded_odd_images(media):
    data = fl.read_images(media / "odd-images")
    assert I.sizes(data).tolist() == [decoded_size(sample["image"]) for sample in data]


def test_decoded_pictures_and_paths_are_measured_too(folder):
    turned = Image.open(folder / "000.jpg")
    pictures = [np.zeros((5, 7), np.uint8), np.zeros((3, 8, 9), np.uint8), turned, {"bytes": photo(4, 6), "path": "x"}]
    pictures += [str(folder / "001.jpg"), folder / "002.jpg", {"bytes": None, "path": str(folder / "003.jpg")}]
    expected = [(5, 7), (8, 9), SHAPES[0], (4, 6), *SHAPES[1:4]]
    assert rows(I.sizes(pictures)) == rows(I.sizes(fl.from_sequence(pictures), field=None)) == expected
    assert I.sizes([]).shape == (0, 2)


def open_as(kind, folder):
    paths, top = sorted(folder.glob("*.jpg")), folder.parent
    files = [path.read_bytes() for path in paths]
    if kind.startswith("tar"):
        return fl.read_tar(write_tar(top / f"shard.{kind}", files)), "jpg"
    if kind == "zip":
        with zipfile.ZipFile(top / "photos.zip", "w") as archive:
            for number, path in enumerate(paths):
                archive.write(path, path.name, zipfile.ZIP_DEFLATED if number % 2 else zipfile.ZIP_STORED)
        return fl.read_images(top / "photos.zip"), "image"
    if kind == "hf folder":
        lines = [json.dumps({"file_name": path.name, "text": "words"}) for path in paths]
        (folder / "metadata.jsonl").write_text("\n".join(lines))
        return fl.read_hf(str(folder)), "image"
    if kind == "folder":
        return fl.read_images(folder), "image"
    cells = {
        "parquet": files,
        "hf column": [{"bytes": data, "path": None} for data in files],
        "hf paths": [{"bytes": None, "path": str(path)} for path in paths],
        "paths": list(map(str, paths)),
        "ReadFile": [path.name for path in paths],
    }[kind]
    (top / "table").mkdir(exist_ok=True)
    if kind in ("parquet", "hf column") or not (top / "table/train.parquet").exists():
        pq.write_table(pa.table({"cell": cells}), top / "table/train.parquet", row_group_size=3)
    data = fl.read_hf(str(top / "table")) if kind.startswith("hf") else fl.read_parquet(top / "table")
    return (data.map(fl.ReadFile(folder), field="cell", out="image"), "image") if kind == "ReadFile" else (data, "cell")


def measured(kind, folder):
    data, field = open_as(kind, folder)
    return I.sizes(data, field=field)


@pytest.mark.parametrize(
    "kind", ["folder", "zip", "tar", "tar.gz", "parquet", "hf folder", "hf column", "hf paths", "paths", "ReadFile"]
)
def test_every_source_is_measured_and_a_changed_file_gives_a_new_answer(folder, kind):
    assert rows(measured(kind, folder)) == SHAPES
    before = (changed := folder / "002.jpg").stat()
    changed.write_bytes(changed.read_bytes().replace(exif(6), exif(1)))
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rows(measured(kind, folder)) == [*SHAPES[:2], SHAPES[2][::-1], *SHAPES[3:]]


def test_rows_are_in_stored_order_through_subsets_joins_and_maps(folder):
    data = fl.read_images(folder)
    some = data.select([5, 1, 1, 6])
    chosen = [SHAPES[number] for number in (5, 1, 1, 6)]
    assert rows(I.sizes(some.shuffle().repeat())) == chosen
    backwards = fl.concat([some, data.select([]), data]).select(slice(None, None, -1))
    assert rows(I.sizes(backwards))[::-1] == chosen + SHAPES
    assert rows(I.sizes(fl.mix({"a": some.shuffle(), "b": data.shuffle()}))) == chosen + SHAPES
    assert rows(I.sizes(fl.zip(a=fl.from_sequence(range(4)), b=some), field="b.image")) == chosen
    assert I.sizes(data.select([])).shape == (0, 2)
    later = data.measure(lambda _: 1).random_map(lambda *_: 1 / 0, field="path")
    assert rows(I.sizes(later.map(I.Decode(8, flip=True), field="image"))) == SHAPES
    assert rows(I.sizes(later.map(I.Joint(I.Decode(8, flip=True, orient=False))))) == [s[::-1] for s in SHAPES]


def test_sizes_are_those_that_the_last_decoder_of_the_field_takes(folder):
    data = fl.read_images(folder)
    resized = data.map(I.Decode((9, 5), layout="HWC"), field="image")
    for twice in (resized.map(I.Decode(8), field="image"), resized.map(I.Joint(I.Decode(8)))):
        assert rows(I.sizes(twice)) == [(9, 5)] * len(SHAPES)
    assert rows(I.sizes(data.map(I.Joint(I.Decode(8, orient=False), image="other")))) == SHAPES


def test_pictures_that_a_function_makes_are_measured_anew_each_time(folder):
    for side in (5, 6):
        made = fl.read_images(folder).map(lambda _, side=side: np.zeros((side, 9), np.uint8), field="image")
        assert rows(I.sizes(made)) == [(side, 9)] * len(SHAPES)


@pytest.mark.parametrize("kind", ["folder", "urls"])
def test_remote_files_are_read_only_at_their_headers_and_only_once(tmp_path, kind):
    image = noisy(700, 500)
    files = [encoded(image, quality=98, exif=exif(6)), encoded(image, "WEBP", lossless=True, method=0)]
    files += [encoded(image, "BMP"), encoded(image, "TIFF", compression="tiff_lzw")]
    files.append(pngs.random_png(700, 500, after=pngs.exif_chunk(6), split=8192))
    write(tmp_path / "photos", files)
    with serve_http(tmp_path) as server:
        urls = [{"image": f"{server.url}/photos/{number:03}.jpg"} for number in range(len(files))]
        for most in (sum(map(len, files)) // 20, 2 * len(files)):
            data = fl.read_images(f"{server.url}/photos") if kind == "folder" else fl.from_sequence(urls)
            server.requests.clear()
            assert rows(I.sizes(data)) == [(700, 500), *[(500, 700)] * 3, (700, 500)]
            assert server.bytes_sent < most


def test_a_server_without_ranges_serves_too_and_its_outage_is_no_bad_picture(folder):
    with serve_http(folder.parent, ranges=False) as server:
        assert rows(I.sizes(fl.read_images(f"{server.url}/photos"), orient=False)) == [s[::-1] for s in SHAPES]
    with serve_http(folder.parent) as server:
        data, server.always = fl.read_images(f"{server.url}/photos"), 403
        with pytest.raises(fl.SourceError, match="403"):
            I.sizes(data)
        server.always = None
        assert rows(I.sizes(data)) == SHAPES


@pytest.mark.heavy
def test_ranks_that_start_together_read_each_header_once(folder):
    with serve_http(folder.parent, delay=0.05) as server:
        code = f"import feedline as fl; print(fl.image.sizes(fl.read_images('{server.url}/photos')).tolist())"
        ranks = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(2)]
        assert [json.loads(rank.communicate()[0]) for rank in ranks] == [list(map(list, SHAPES))] * 2
        assert len([request for request in server.requests if request.stop - request.start > 1]) == len(SHAPES)


@pytest.mark.parametrize("kind", ["folder", "tar", "hf column", "paths", "ReadFile"])
def test_an_unreadable_picture_gets_zeros_and_a_warning_on_every_call(folder, kind):
    (folder / "003.jpg").write_bytes(b"<html>")
    data, field = open_as(kind, folder)
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"(?s)1 of 8 pictures.*sample 3 .*not an image"):
            assert rows(I.sizes(data, field=field)) == [*SHAPES[:3], (0, 0), *SHAPES[4:]]


def test_a_missing_file_is_measured_once_it_is_there(folder):
    data = fl.from_sequence([{"image": name} for name in ("000.jpg", "new.jpg", None)])
    data = data.map(fl.ReadFile(folder), field="image")
    with pytest.warns(UserWarning, match=r"(?s)2 of 3.*new\.jpg.*NoneType"):
        assert rows(I.sizes(data)) == [SHAPES[0], (0, 0), (0, 0)]
    (folder / "new.jpg").write_bytes(photo(3, 4))
    with pytest.warns(UserWarning, match="1 of 3"):
        assert rows(I.sizes(data)) == [SHAPES[0], (3, 4), (0, 0)]
    with pytest.warns(UserWarning, match="absent.jpg"):
        assert rows(I.sizes([folder / "absent.jpg"])) == [(0, 0)]


@pytest.mark.filterwarnings("ignore")
def test_bucketed_training_goes_on_past_unreadable_pictures(tmp_path):
    files = [photo(*shape) for shape in [(30, 60), (60, 30)] * 6]
    files[2], files[5], files[7] = b"", b"junk", encoded(picture(30, 60))[:-300]
    data, buckets = fl.read_images(write(tmp_path / "photos", files)), I.Buckets(area=32**2, step=8)
    groups = buckets.assign(I.sizes(data))
    data = data.shuffle().map(I.Decode(buckets), field="image")
    with fl.Loader(data, 2, group_by=groups, on_error="replace", workers=0) as loader:
        assert sum(len(batch["image"]) for batch in loader) == 12


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda data: I.sizes(data, field="photo"), "none of the 8 samples.*\n.*has no field 'photo'"),
        (lambda data: I.sizes(data, field=["image"]), "must name one field"),
        (lambda data: I.sizes(data.random_map(lambda sample, rng: sample)), "before that transform"),
        (lambda data: I.sizes(data.map(lambda image: [image], field="image")), "list of pictures"),
        (lambda data: I.sizes(fl.from_iterable(lambda: iter([1]))), "a stream"),
        (lambda data: I.sizes("photos"), "a dataset or a list"),
    ],
)
def test_what_cannot_be_measured_is_refused(folder, call, words):
    with pytest.raises(fl.ConfigError, match=words):
        call(fl.read_images(folder))
