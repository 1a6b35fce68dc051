"""`ReaderHfids` beside timm's own, both made by `create_dataset` with the arguments of timm's scripts."""

import collections
import io
import tarfile

import datasets
import pytest
import torch
from PIL import Image

import feedline as fl
from tests.compat.apart.real_timm import MultiLabelTarget, loader_of, ours, rows_in, theirs
from tests.compat.test_timm import CLASSES, encoded

COUNT = 20
TAGS = [[[2, 0], [], [1]][row % 3] for row in range(COUNT)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two files and a card, as `datasets` writes them. Image i has the width i + 1."""
    classes, number = datasets.ClassLabel(names=CLASSES), datasets.Value("int64")
    columns = {
        "image": (datasets.Image(), lambda row: encoded(Image.new("L", (row + 1, 2)))),
        "id": (datasets.Value("string"), str),
        "label": (classes, lambda row: row % 3),
        "sparse": (number, lambda row: row or None),
        "tags": (datasets.Sequence(classes), TAGS.__getitem__),
        "hot": (datasets.Sequence(number), lambda row: [int(tag in TAGS[row]) for tag in range(3)]),
        "dark": (datasets.Value("bool"), lambda row: row % 2 == 0),
        "meta": ({"kind": classes, "blur": datasets.Value("float64")}, lambda row: {"kind": row % 3, "blur": row % 4}),
        "boxes": ([{"kind": classes, "area": number}], lambda row: [{"kind": tag, "area": 1} for tag in TAGS[row]]),
        "parts": ({"kind": [classes]}, lambda row: {"kind": TAGS[row]}),
    }
    features = datasets.Features({name: feature for name, (feature, _) in columns.items()})
    cells = {name: list(map(make, range(COUNT))) for name, (_, make) in columns.items()}
    table, made = datasets.Dataset.from_dict(cells, features), tmp_path_factory.mktemp("photos")
    for shard in range(2):
        table.shard(2, shard).to_parquet(made / "data" / f"train-0000{shard}-of-00002.parquet")
    datasets.info.DatasetInfosDict(default=datasets.DatasetInfo(features=features)).write_to_directory(made)
    return made


@pytest.fixture(autouse=True)
def datasets_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0.2)  # for each stream that is left early


def samples(dataset):
    return [(image.size, image.mode, target, type(target)) for image, target in dataset]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("repeats", "batches"), [(0.0, 4), (2.0, 8), (1.5, 6)])
def test_an_epoch_has_timms_length_for_the_repeats_that_train_py_passes(folder, repeats, batches, workers):
    options = {"is_training": True, "batch_size": 5, "repeats": repeats}
    for dataset in theirs(folder, num_samples=COUNT, **options), ours(folder, **options):
        loader = loader_of(dataset, 5, is_training=True, num_workers=workers)
        dataset.set_epoch(1)
        seen = [(rows_in(images), labels.tolist()) for images, labels in loader]
        assert len(loader) == len(seen) == batches
        assert all([row % 3 for row in rows] == labels for rows, labels in seen)
        times = collections.Counter(row for rows, _ in seen for row in rows)
        assert len(times) == COUNT and max(times.values()) == (2 if repeats else 1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"input_img_mode": "L", "download": True},
        {"class_map": {"owl": 0, "cat": 1, "dog": 2}},
        {"target_key": "dark"},
        {"target_key": "sparse"},
        {"target_key": "tags", "target_format": "indices"},
        {"target_key": "tags", "class_map": {"owl": 0, "cat": 1, "dog": 2}},
        {"target_key": "hot", "target_format": "multihot"},
        {"target_key": "hot", "target_format": "multihot", "class_map": {0: 3, 2: 0}},
        {"target_key": "label, dark,meta/blur"},
        {"target_key": "label,dark", "class_map": {"dark": 0, "label": 1}},
        {"target_key": "meta/blur"},
        {"target_key": "meta/kind", "class_map": {"owl": 0, "cat": 1, "dog": 2}},
        {"target_key": "boxes/kind"},
        {"target_key": "parts/kind", "class_map": {"owl": 0, "cat": 1, "dog": 2}},
    ],
    ids=str,
)
def test_evaluation_gives_timms_samples_and_classes(folder, options):
    original, replacement = theirs(folder, num_samples=COUNT, **options), ours(folder, **options)
    assert samples(replacement) == samples(original)
    assert replacement.reader.class_to_idx == original.reader.class_to_idx
    assert replacement.filenames(basename=True) == original.filenames(basename=True)


def test_multi_label_targets_reach_the_batch(folder):
    dataset = ours(folder, target_key="tags", target_format="indices", target_transform=MultiLabelTarget(3))
    _, targets = next(iter(loader_of(dataset, 3, num_workers=0)))
    assert torch.equal(targets, torch.tensor([[1.0, 0, 1], [0, 0, 0], [0, 1, 0]]))


@pytest.mark.parametrize("target_key", ["cls", "json/label"])
def test_tar_shards_are_read_by_the_keys_of_timms_own_datasets(tmp_path, target_key):
    (tmp_path / "shards").mkdir()
    with tarfile.open(tmp_path / "shards" / "train-0000.tar", "w") as archive:
        for row in range(6):
            photo = encoded(Image.new("RGB", (row + 1, 2)), "JPEG")["bytes"]
            for suffix, data in {"jpg": photo, "cls": b"%d" % row, "json": b'{"label": %d}' % row}.items():
                member = tarfile.TarInfo(f"{row}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    options = {"input_key": "jpg", "target_key": target_key, "num_samples": 6}
    assert samples(ours(tmp_path / "shards", **options)) == samples(theirs(tmp_path / "shards", **options))


def test_names_taken_before_the_loader_line_up_with_its_batches(folder):
    dataset = ours(folder)
    names = dataset.filenames(basename=True)  # as validate.py does for `--real-labels`
    assert [str(row) for images, _ in loader_of(dataset, 4, num_workers=2) for row in rows_in(images)] == names


def test_names_taken_after_several_workers_have_read_come_with_a_warning(folder):
    loader = loader_of(ours(folder), 4, num_workers=2)
    with pytest.warns(UserWarning, match="do not line up; use one worker"):
        loader.dataset.filenames(basename=True)  # as inference.py does


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_key": "dark,dark"}, "each field once"),
        ({"target_key": "dark,"}, "no empty name"),
        ({"target_key": "dark,light"}, "not among the columns"),
        ({"target_key": "boxes/size"}, "the fields there are 'kind', 'area'"),
        ({"target_format": "dense"}, "'indices', 'multihot'"),
        ({"target_key": "label,dark", "target_format": "multihot"}, "leave out target_format"),
        ({"target_key": "hot", "target_format": "multihot", "class_map": {"cat": 0}}, "old to new position"),
    ],
)
def test_bad_targets_are_refused_at_construction(folder, options, message):
    with pytest.raises(fl.ConfigError, match=message):
        ours(folder, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_key": "dark,sparse"}, "'sparse' has no value"),
        ({"target_key": "label/kind"}, "the field 'kind', which 0 lacks"),
        ({"target_key": "hot", "target_format": "multihot", "class_map": {3: 0}}, "position 3"),
    ],
)
def test_a_row_without_its_target_is_named(folder, options, message):
    with pytest.raises(fl.SampleError, match=f"sample 0 .*{message}"):
        next(iter(ours(folder, **options)))
