"""Captions on the sheet of `feedline inspect`, and the sheet of `feedline profile`."""

import io
import json
import sys
import types

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import feedline as fl
from feedline.cli._main import main
from tests.tars import write_tar

COLOUR = np.array([200, 30, 90], np.uint8)
PIXELS = np.tile(COLOUR, (56, 56, 1))  # a sheet enlarges it four times
CHW = PIXELS.transpose(2, 0, 1)
RED, GREEN = [255, 40, 40], [40, 220, 40]


def png():
    Image.fromarray(PIXELS).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


class Sheet:
    def __init__(self, path):
        with Image.open(path) as image:
            self.pixels, self.lines = np.asarray(image), image.info["Description"].split("\n")

    def at(self, tile, x, y):
        """The colour at a pixel of a 56x56 picture in the sheet's first line."""
        return self.pixels[4 + 4 * y, 4 + 228 * tile + 4 * x].tolist()


@pytest.fixture
def inspect(tmp_path):
    def run(path):
        assert main(["inspect", str(path), "--sheet", str(tmp_path / "sheet.png")]) == 0
        return Sheet(tmp_path / "sheet.png")

    return run


@pytest.fixture
def profile(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(data, *words, status=0, **options):
        module = types.SimpleNamespace(make=lambda: fl.Loader(data, len(data), workers=0, **options))
        monkeypatch.setitem(sys.modules, "drawn", module)
        path = tmp_path / "sheet.png"
        assert main(["profile", "drawn:make", "--batches=1", f"--sheet={path}", *words]) == status
        return None if status else Sheet(path)

    return run


def test_a_folder_shows_the_captions_that_it_has(inspect, tmp_path, capsys):
    (root := tmp_path / "photos").mkdir()
    for stem in "abcd":
        (root / f"{stem}.png").write_bytes(png())
    plain = inspect(root)
    (root / "a.txt").write_text("<b>un café</b>\n\x1b[2J 猫\n", "utf-8-sig")
    (root / "c.caption").write_text("word " * 5000)
    (root / "d.txt").write_bytes(b"\xff")
    sheet = inspect(root)
    assert sheet.lines[:2] == ["0: a.png\t<b>un café</b> \\x1b[2J 猫", "1: b.png"]
    assert sheet.lines[2:] == ["2: c.png\t" + ("word " * 200).strip(), "3: d.png"]
    below = sheet.pixels[len(plain.pixels) :]
    assert [bool((below[:, 4 + 164 * tile :][:, :160] < 128).any()) for tile in range(4)] == [True, False, True, False]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "members",
    [
        {"a.txt": b"cat", "a.json": b'{"status": "all went well"}'},
        {"a.json": b'{"caption_url": "x", "note": "all went well", "captions": ["cat", "dog"]}'},
        {"a.caption": b"cat\n"},
    ],
)
def test_a_tar_shows_its_captions(inspect, tmp_path, members):
    assert inspect(write_tar(tmp_path / "a.tar", {"a.png": png(), **members})).lines == ["0: a\tcat"]


@pytest.mark.parametrize("column", ["TEXT", "answer"])
def test_a_table_shows_its_text(inspect, tmp_path, column):
    table = pa.table({"path": ["my a.png", "my b.png"], "photo": [png()] * 2, column: ["a cat", None]})
    pq.write_table(table, tmp_path / "a.parquet")
    assert inspect(tmp_path / "a.parquet").lines == ["0: my a.png\ta cat", "1: my b.png"]


NORMALISED = (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]


@pytest.mark.parametrize(
    ("image", "words"),
    [
        (PIXELS, "0 to 255"),
        (CHW.astype(np.float32), "0 to 255"),
        ((CHW / 255).astype(np.float16), "0 to 1"),
        (PIXELS / 127.5 - 1, "-1 to 1"),
        (NORMALISED.transpose(2, 0, 1).astype(np.float32), "normalised"),
        (Image.fromarray(PIXELS), "0 to 255"),
    ],
)
def test_pictures_get_their_colours_back(profile, capsys, image, words):
    sheet = profile([{"image": image}] * 2)
    assert sheet.lines == ["0: image 56x56", "1: image 56x56"]
    assert sheet.at(1, 9, 9) == COLOUR.tolist()
    assert f"image: picture, with values taken as {words}" in capsys.readouterr().out


def test_tensors_and_tuples_are_drawn_and_the_json_stays_clean(profile, capsys):
    pytest.importorskip("torch")
    sheet = profile([(CHW / np.float32(255), 7)] * 2, "--json", output="torch", with_info=True)
    assert (sheet.lines[1], sheet.at(1, 9, 9)) == ("1: 0 56x56\tclass 7", COLOUR.tolist())
    assert json.loads(capsys.readouterr().out)["batches"] == 1


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 0, 1, 2)], ids=["THWC", "TCHW", "CTHW"])
def test_views_and_frames_each_get_a_tile(profile, axes):
    views = np.stack([PIXELS, PIXELS[..., ::-1]]).transpose(axes)
    sheet = profile([{"crops": {"large": views, "small": CHW[:, :14, :28]}}] * 3)
    assert sheet.lines[3:6] == ["1: crops.large[0] 56x56", "1: crops.large[1] 56x56", "1: crops.small 28x14"]
    assert [sheet.at(tile, 9, 9) for tile in (3, 4)] == [COLOUR.tolist(), COLOUR[::-1].tolist()]


def detection(count):
    boxes = np.array([[4, 8, 20, 24], [30, 30, 50, 54]], np.float32)[:count]
    masks, points = np.zeros((count, 56, 56), np.uint8), np.zeros((count, 17, 3), np.float32)
    for number in range(count):
        masks[number, 2:6, 30 + 10 * number :][:, :6] = 1
        points[number, :2] = [(5 + 10 * number, 45, 2), (5 + 10 * number, 35, 0)]
    return {"image": CHW, "target": {"boxes": boxes, "instances": masks, "pose": points, "labels": np.arange(count)}}


def flat_detection(count):
    return {"image": CHW, **detection(count)["target"]}


@pytest.mark.parametrize(
    ("make", "collate"),
    [
        (detection, list),
        (detection, lambda rows: tuple(zip(*(row.values() for row in rows), strict=True))),
        (flat_detection, fl.pad_collate(fields=["labels"])),
        (flat_detection, fl.pad_collate(fields=["boxes", "instances", "pose", "labels"], mask="valid")),
    ],
    ids=["samples", "tuples", "lists", "padded"],
)
def test_boxes_masks_and_points_lie_where_the_batch_has_them(profile, make, collate):
    sheet, clear = profile([make(count) for count in (0, 1, 2)], collate=collate), COLOUR.tolist()
    assert len(sheet.lines) == 3
    assert (sheet.pixels[4:228, 4:228] == COLOUR).all()
    for first, second in [((4, 20), (30, 50)), ((30, 2), (40, 2)), ((5, 45), (15, 45))]:
        assert [sheet.at(tile, *place) for tile in (1, 2) for place in (first, second)] == [RED, clear, RED, GREEN]
    assert sheet.at(2, 12, 20) == sheet.at(2, 5, 35) == sheet.at(2, 0, 0) == clear


def test_a_mask_goes_on_the_picture_of_its_size(profile):
    ids = np.zeros((56, 56), np.int64)
    ids[10:20, 10:20], ids[30:40, 10:20] = 2, 255
    sheet = profile([{"lq": CHW[:, :14, :14], "gt": CHW, "label": ids, "small_mask": ids[:28, :28]}])
    assert sheet.lines == ["0: lq 14x14", "0: gt 56x56", "0: small_mask 28x28"]
    assert [sheet.at(0, 10, 10), sheet.at(1, 10, 10), sheet.at(1, 10, 30)] == [COLOUR.tolist(), GREEN, [255] * 3]


def test_labels_get_their_names_after_map_batch(profile, tmp_path):
    for name in ("cat", "dog", "eel"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        (tmp_path / "photos" / name / "a.png").write_bytes(png())
        (tmp_path / "photos" / name / "a.txt").write_text(f"one {name}")
    data = fl.read_images(tmp_path / "photos", sidecars={"caption": ".txt"}).map(fl.image.Decode(), field="image")
    assert profile(data).lines[1] == "1: image 56x56\tdog; one dog"
    soft = np.tile([0.3, 0.05, 0.65], (3, 1))
    sheet = profile(data, map_batch=lambda batch, info: batch | {"label": soft})
    assert sheet.lines[1] == "1: image 56x56\teel (65%), cat (30%); one dog"


def test_values_that_are_not_finite_do_not_stop_the_sheet(profile):
    image = CHW / np.float32(255)
    image[:, 0, :2] = np.nan, np.inf
    boxes = np.array([[np.nan] * 4, [4, 8, np.inf, 1e30]], np.float32)
    sheet = profile([{"image": image, "boxes": boxes, "points": boxes[:, 2:]}])
    assert [sheet.at(0, 30, 30), sheet.at(0, 4, 30)] == [COLOUR.tolist(), GREEN]


def test_a_loader_without_pictures_is_told_what_to_add(profile, capsys):
    profile([{"image": png(), "tokens": np.arange(9)}], status=2)
    assert "(fields: image, tokens); map fl.image.Decode" in capsys.readouterr().err


def test_a_photo_is_never_replaced(profile, tmp_path, capsys):
    (tmp_path / "sheet.png").write_bytes(png())
    profile([PIXELS], status=2)
    assert "not a contact sheet" in capsys.readouterr().err
    assert (tmp_path / "sheet.png").read_bytes() == png()
