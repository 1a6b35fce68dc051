"""`Joint` in a loader: where annotations come from, how they are batched, and what a bad one says."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import feedline as fl
from feedline.image import Affine, Decode, Joint
from tests.image.jpegs import encoded, exif, picture
from tests.image.references import hwc
from tests.support import check, loader

FILE = encoded(picture(24, 16), "PNG")
MASK = np.arange(24 * 16).reshape(16, 24).astype(np.uint8)
HALVED = Decode((8, 12))
DETECT = Joint(HALVED, boxes="boxes", box_fields=["labels"])
COUNTS = [2, 2, 1, 3, 0, 0, 0, 1]


def detections(counts=COUNTS):
    return [
        {"image": FILE, "boxes": [[2.0 * n, 2.0, 20.0, 10.0] for n in range(count)], "labels": list(range(count))}
        for count in counts
    ]


def assert_detections(batches):
    """In batches of two, whose counts tie, differ and are zero."""
    for batch, counts in zip(batches, np.reshape(COUNTS, (-1, 2)).tolist(), strict=True):
        assert batch["image"].shape == (2, 3, 8, 12)
        assert (type(batch["boxes"]), type(batch["labels"])) == (list, list)
        for boxes, labels, count in zip(batch["boxes"], batch["labels"], counts, strict=True):
            assert (tuple(boxes.shape), boxes.tolist()) == ((count, 4), [[n, 1, 10, 5] for n in range(count)])
            assert np.asarray(labels).tolist() == list(range(count))


@pytest.mark.parametrize(
    "options", [{}, {"workers": 2, "backend": "thread"}, {"workers": 1, "backend": "process"}], ids=str
)
def test_boxes_are_listed_in_every_batch_even_when_their_counts_tie(options):
    with loader(fl.from_sequence(detections()).map(DETECT), 2, **options) as batches:
        assert_detections(batches)


def test_boxes_stay_listed_after_a_later_map_of_another_field():
    assert_detections(loader(fl.from_sequence(detections()).map(DETECT).map(np.negative, field="image"), 2))


def test_boxes_from_a_later_map_of_whole_samples_ask_for_a_collate():
    with pytest.raises(fl.SampleError, match=r"\['boxes'\].*collate=list"):
        list(loader(fl.from_sequence(detections()).map(DETECT).map(dict), 2))


@pytest.mark.parametrize("raw", [False, True])
def test_annotations_come_from_parquet(tmp_path, raw):
    pq.write_table(pa.Table.from_pylist(detections()), tmp_path / "a.parquet")
    assert_detections(loader(fl.read_parquet(tmp_path / "a.parquet", raw=raw).map(DETECT), 2))


def test_annotations_come_from_json_lines(tmp_path):
    (tmp_path / "a.png").write_bytes(FILE)
    lines = [json.dumps(row | {"image": str(tmp_path / "a.png")}) for row in detections()]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert_detections(loader(fl.read_jsonl(tmp_path / "a.jsonl").map(fl.ReadFile(), field="image").map(DETECT), 2))


def test_annotations_may_lie_in_a_struct_of_a_table(tmp_path):
    rows = [{"image": {"bytes": row.pop("image"), "path": None}, "objects": row} for row in detections()]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    data = fl.read_parquet(tmp_path / "a.parquet").map(
        Joint(HALVED, boxes="objects.boxes", box_fields=["objects.labels"])
    )
    assert_detections(batch | batch["objects"] for batch in loader(data, 2))


@pytest.mark.parametrize("form", ["files", "rows"])
def test_masks_come_from_the_lists_of_a_table(tmp_path, form):
    mask = [encoded(Image.fromarray(MASK), "PNG")] * 2 if form == "files" else MASK.tolist()
    pq.write_table(pa.Table.from_pylist([{"image": FILE, "mask": mask}] * 2), tmp_path / "a.parquet")
    (batch,) = loader(fl.read_parquet(tmp_path / "a.parquet").map(Joint(Decode(), masks=["mask"])), 2)
    np.testing.assert_array_equal(batch["mask"][1], [MASK] * 2 if form == "files" else MASK)


def test_listed_boxes_become_tensors():
    torch = pytest.importorskip("torch")
    rows = [row | {"labels": np.array(row["labels"], int), "mask": MASK} for row in detections()]
    joint = Joint(HALVED, boxes="boxes", box_fields=["labels"], masks=["mask"])
    batches = list(loader(fl.from_sequence(rows).map(joint), 2, output="torch"))
    assert_detections(batches)
    for batch in batches:
        assert [batch["boxes"][0].dtype, batch["labels"][0].dtype, batch["mask"].dtype] == [
            torch.float32,
            torch.int64,
            torch.uint8,
        ]


def test_pad_collate_stacks_boxes_and_their_fields():
    collate = fl.pad_collate(fields=["boxes", "labels"], mask="real", length=3)
    batches = list(loader(fl.from_sequence(detections()).map(DETECT), 2, collate=collate))
    assert {(batch["boxes"].shape, batch["boxes"].dtype.name, batch["labels"].dtype.name) for batch in batches} == {
        ((2, 3, 4), "float32", "int64")
    }
    assert np.concatenate([batch["real"].sum(axis=1) for batch in batches]).tolist() == COUNTS
    assert batches[1]["labels"].tolist() == [[0, -100, -100], [0, 1, 2]]


def test_pad_collate_stacks_the_fields_of_a_batch_with_no_boxes_in_their_dtype():
    rows = [row | {"labels": np.array(row["labels"], np.int16)} for row in detections([0, 0])]
    (batch,) = loader(fl.from_sequence(rows).map(DETECT), 2, collate=fl.pad_collate(fields=["boxes", "labels"]))
    assert (batch["boxes"].shape, batch["labels"].shape, batch["labels"].dtype) == ((2, 0, 4), (2, 0), np.int16)


def test_instance_masks_are_listed_and_a_mask_of_ids_and_the_geometry_are_stacked():
    rows = [row | {"ids": MASK, "masks": [MASK] * len(row["boxes"])} for row in detections()]
    joint = Joint(HALVED, boxes="boxes", masks=["ids", "masks"], box_fields=["masks"], geometry="geometry")
    batches = list(loader(fl.from_sequence(rows).map(joint), 2))
    assert [masks.shape for batch in batches for masks in batch["masks"]] == [(count, 8, 12) for count in COUNTS]
    for batch in batches:
        assert (type(batch["masks"]), batch["ids"].shape) == (list, (2, 8, 12))
        assert batch["geometry"]["flipped"].tolist() == [False, False]


def test_a_batch_with_no_rows_has_the_same_fields():
    with pytest.warns(UserWarning, match="zero rows"):
        *_, last = loader(fl.from_sequence(detections([1, 2, 1])).map(DETECT), 2, rank=1, world_size=2)
    assert (last["image"].shape, last["boxes"], last["labels"]) == ((0, 3, 8, 12), [], [])


def test_a_mask_comes_from_a_sidecar(tmp_path):
    for n in range(2):
        picture(24, 16).save(tmp_path / f"{n}.jpg")
        mask = Image.fromarray(MASK + n)
        mask.putpalette(np.random.default_rng(0).bytes(768))
        mask.save(tmp_path / f"{n}.png")
    (batch,) = loader(fl.read_images(tmp_path, sidecars={"mask": ".png"}).map(Joint(HALVED, masks=["mask"])), 2)
    np.testing.assert_array_equal(batch["mask"], [MASK[1::2, 1::2], MASK[1::2, 1::2] + 1])


def test_dotted_names_reach_into_zipped_folders(tmp_path):
    for name, multiple in {"small": 1, "large": 2}.items():
        (tmp_path / name).mkdir()
        for n in range(4):
            pixels = hwc(picture(24, 16, seed=n)).repeat(multiple, 0).repeat(multiple, 1)
            Image.fromarray(pixels).save(tmp_path / name / f"{n}.{'png' if multiple == 1 else 'bmp'}")
    pairs = fl.zip(on="path", lq=fl.read_images(tmp_path / "small"), hq=fl.read_images(tmp_path / "large"))
    joint = Joint(Decode(8, crop="random", flip=True, rotate90=True), image="lq.image", images=["hq.image"])
    data = pairs.shuffle().map(joint)
    (batch,) = loader(data, 4)
    np.testing.assert_array_equal(batch["hq"]["image"], batch["lq"]["image"].repeat(2, 2).repeat(2, 3))
    assert sorted(batch["hq"]["path"]) == [f"{n}.bmp" for n in range(4)]
    check(data)


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_a_joint_keeps_the_guarantees(backend):
    rows = [row | {"mask": MASK, "points": [[5, 5, 1]]} for row in detections()]
    decode = Decode(10, crop="random_resized", flip=True, rotate90=True, augment=[Affine(degrees=20)])
    joint = Joint(decode, boxes="boxes", box_fields=["labels"], masks=["mask"], points="points", geometry="geometry")
    check(fl.from_sequence(rows).shuffle().map(joint), backend=backend)


SOUND = detections([1])[0] | {"mask": MASK, "large": picture(48, 32), "points": [[1, 1]]}
WHOLE = Joint(
    Decode(8, crop="pad"),
    images=["large"],
    masks=["mask"],
    boxes="boxes",
    box_fields=["labels"],
    points="points",
    mask_fill=255,
)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("mask", MASK[:, :20], r"\(16, 20\).*\(16, 24\); resize the mask"),
        ("mask", encoded(Image.new("P", (12, 8)), "PNG"), r"\(8, 12\).*\(16, 24\)"),
        ("mask", MASK.T, "orient=False"),
        ("mask", [MASK, MASK[:5]], r"\(5, 24\)"),
        ("mask", [MASK, np.dstack([MASK] * 3)], "shape"),
        ("mask", [[1, 2], [3]], "mask"),
        ("mask", {"bytes": FILE[:60], "path": "cut.png"}, r"cut\.png"),
        ("mask", None, "missing"),
        ("mask", "masks/1.png", "ReadFile"),
        ("mask", MASK.astype(str), "not numbers"),
        ("boxes", [[1, 2, 3]], "four numbers"),
        ("boxes", [[1, 2, 3, 4, 5]], "four numbers"),
        ("boxes", [[1, 2, 3, 4], [1, 2]], "four numbers"),
        ("boxes", [["1", "2", "3", "4"]], "four numbers"),
        ("boxes", [[1, 2, None, 4]], "four numbers"),
        ("boxes", [[1, 2, np.nan, 4]], "box 0"),
        ("boxes", [1, 2, 3, 4], "single box in a list"),
        ("boxes", [[10, 10, 4, 4]], "COCO"),
        ("boxes", None, r"\[\] for none"),
        ("labels", [1, 2], "2 entries for 1 boxes"),
        ("labels", 1, "an entry for each box"),
        ("points", [[1, 2, 3, 4]], "x and y"),
        ("large", picture(48, 33), "no whole multiple"),
        ("large", picture(12, 8), "smallest image"),
        ("large", {"bytes": encoded(picture(48, 32))[:800], "path": "cut.jpg"}, r"cut\.jpg"),
        ("image", FILE[:60], "PNG"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_bad_annotation_is_named_by_its_sample_and_field(field, value, message):
    data = fl.from_sequence([SOUND, SOUND, SOUND | {field: value}, SOUND]).map(WHOLE)
    with pytest.raises(fl.SampleError, match=f"the field '{field}'.*{message}") as caught:
        list(loader(data, 4))
    assert caught.value.id == 2


def test_a_mask_that_ignores_the_images_orientation_says_so():
    sample = {"image": encoded(picture(24, 16), exif=exif(6)), "mask": MASK}
    with pytest.raises(fl.SampleError, match=r"EXIF.*orient=False"):
        Joint(HALVED, masks=["mask"])(sample)


def test_a_missing_field_and_a_map_of_one_field_are_explained():
    with pytest.raises(fl.SampleError, match=r"'bbox'.*'boxes'"):
        Joint(HALVED, boxes="bbox")(SOUND)
    with pytest.raises(fl.SampleError, match="without field="):
        list(loader(fl.from_sequence([SOUND]).map(DETECT, field="image"), 1))


def test_boxes_that_are_shares_of_the_size_get_a_warning():
    data = fl.from_sequence([SOUND | {"boxes": [[0.1, 0.2, 0.5, 0.9]]}]).map(DETECT)
    with pytest.warns(UserWarning, match="Joint takes pixels"):
        list(loader(data.map(lambda sample: sample["boxes"]), 1))


def test_a_sample_with_a_bad_annotation_is_replaced_whole():
    rows = detections([1, 2, 3, 4])
    rows[1]["boxes"] = [[1, 2, 3]]
    data = fl.from_sequence(rows).map(DETECT)
    ((batch, info),) = loader(data, 4, on_error="replace", with_info=True)
    assert info.valid.tolist() == [True, False, True, True]
    assert (
        [len(boxes) for boxes in batch["boxes"]]
        == [len(labels) for labels in batch["labels"]]
        == (info.ids + 1).tolist()
    )


def test_nested_boxes_can_be_padded():
    samples = [{"image": FILE, "objects": {"boxes": [[1, 1, 9, 9]] * count}} for count in (1, 3)]
    data = fl.from_sequence(samples).map(Joint(Decode(), boxes="objects.boxes"))
    (batch,) = loader(data, 2, collate=fl.pad_collate(fields={"objects": ["boxes"]}))
    assert batch["objects"]["boxes"].any(axis=2).tolist() == [[True, False, False], [True, True, True]]
