import collections
import io
import json
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import feedline as fl
from feedline.compat import ReaderHfids
from tests.servers import running
from tests.sources.hub import Hub

CLASSES = ["cat", "dog", "owl"]


def encoded(image, kind="PNG", **options):
    data = io.BytesIO()
    image.save(data, kind, **options)
    return {"bytes": data.getvalue(), "path": None}


def write(folder, sizes, **columns):
    """A dataset with no card, in files of `sizes` rows. Image i is grey, of width i + 1."""
    count = sum(sizes)
    columns = {
        "image": [encoded(Image.new("L", (index + 1, 2))) for index in range(count)],
        "label": [index % 3 for index in range(count)],
    } | columns
    features = {"image": {"_type": "Image"}}
    if isinstance(columns["label"][0], int):
        features["label"] = {"_type": "ClassLabel", "names": CLASSES}
    table = pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    (folder / "data").mkdir(parents=True)
    for number, (size, stop) in enumerate(zip(sizes, np.cumsum(sizes), strict=True)):
        name = f"train-{number:05}-of-{len(sizes):05}.parquet"
        pq.write_table(table.slice(stop - size, size), folder / "data" / name, row_group_size=5)
    return str(folder)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return write(tmp_path_factory.mktemp("uneven"), [37, 2, 9], id=[f"photo{index}" for index in range(48)])


@pytest.fixture
def become(monkeypatch):
    def set_rank(rank, world):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world))

    return set_rank


def rows(reader):
    return [image.width - 1 for image, _ in reader]


def in_workers(reader, workers, **options):
    torch = pytest.importorskip("torch")
    from tests.compat.timm_worker import Rows

    reader.set_loader_cfg(num_workers=workers)
    options = {"multiprocessing_context": "fork"} | options
    return torch.utils.data.DataLoader(Rows(reader), batch_size=None, num_workers=workers, **options)


def test_evaluation_is_one_pass_in_order_with_the_count_read_from_the_files(uneven):
    reader = ReaderHfids(uneven, repeats=3, batch_size=5)
    samples = list(reader)
    assert len(reader) == reader.num_samples == 48
    assert [(image.width - 1, image.mode, label) for image, label in samples] == [(i, "RGB", i % 3) for i in range(48)]
    assert {type(label) for _, label in samples} == {int}
    assert reader.class_to_idx == {"cat": 0, "dog": 1, "owl": 2}
    assert reader.filenames() == [f"photo{index}" for index in range(48)]


def test_evaluation_on_many_ranks_repeats_and_omits_nothing(uneven, become):
    reader, seen = ReaderHfids(uneven), []
    for rank in range(5):
        become(rank, 5)
        seen.append(rows(reader))
        assert len(reader) == len(seen[-1])
        assert reader.filenames() == [f"photo{index}" for index in seen[-1]]
    assert [len(part) for part in seen] == [10, 10, 10, 9, 9]
    assert [index for part in seen for index in part] == list(range(48))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("is_training", [True, False])
def test_uneven_files_give_every_worker_an_equal_share_and_each_sample_once(uneven, become, is_training):
    seen = []
    for rank in range(2):
        reader = ReaderHfids(uneven, is_training=is_training, batch_size=3)
        become(rank, 2)
        pairs = list(in_workers(reader, 4))
        assert len(reader) == 24 and collections.Counter(worker for _, worker in pairs) == dict.fromkeys(range(4), 6)
        seen += [index for index, _ in pairs]
    assert sorted(seen) == list(range(48))


def test_set_epoch_reaches_persistent_workers(uneven):
    reader = ReaderHfids(uneven, is_training=True)
    loader, orders = in_workers(reader, 2, persistent_workers=True), []
    for epoch in (0, 1, 0):
        reader.set_epoch(epoch)
        orders.append([index for index, _ in loader])
    assert orders[0] == orders[2] != orders[1]
    assert sorted(orders[1]) == list(range(48))


@pytest.mark.parametrize(
    ("options", "length", "times"),
    [
        ({"batch_size": 7}, 28, {1, 2}),
        ({"repeats": 3}, 72, {3}),
        ({"repeats": 0.0, "class_map": "", "input_key": None, "target_key": None, "num_samples": None}, 24, {1}),
        ({"repeats": 2.0}, 48, {2}),
        ({"repeats": 1.5}, 36, {1, 2}),
        ({"repeats": 1.3, "batch_size": 5}, 35, {1, 2}),
        ({"batch_size": 64}, 64, {2, 3}),
        ({"num_samples": 20}, 10, {1}),
    ],
)
def test_training_yields_exactly_the_quota_and_spreads_repeats_evenly(uneven, become, options, length, times):
    counts = collections.Counter()
    for rank in range(2):
        become(rank, 2)
        reader = ReaderHfids(uneven, is_training=True, **options)
        seen = rows(reader)
        assert len(reader) == len(seen) == length
        counts.update(seen)
    assert set(counts.values()) == times and len(counts) == min(48, 2 * length)


@pytest.mark.filterwarnings("ignore:.*a batch more than others")
def test_the_reference_file_is_matched(reference, tmp_path, become):
    folders = {n: write(tmp_path / str(n), [n], image=[encoded(Image.new("L", (1, 1)))] * n) for n in (10, 1000)}
    for case in reference["ReaderHfids"]:
        become(0, case["world"])
        reader = ReaderHfids(folders[case["n"]], **{key: case[key] for key in ("batch_size", "repeats", "is_training")})
        reader.set_loader_cfg(num_workers=case["workers"])
        assert len(reader) == (case["len"] if case["is_training"] else -(-case["n"] // case["world"]))


def test_the_seed_and_the_buffer_decide_the_order(uneven, monkeypatch):
    def order(**options):
        return rows(ReaderHfids(uneven, is_training=True, **options))

    def runs(order):
        return int(np.sum(np.diff(order) != 1)) + 1

    assert order() == order(seed=42) != order(seed=43)
    assert runs(order()) > 40 and runs(order(shuffle_size=1)) <= 3
    monkeypatch.setenv("HFIDS_SHUFFLE_SIZE", "4")
    assert order() == order(shuffle_size=4) != order(shuffle_size=4096)


def test_a_pickled_reader_keeps_its_epoch(uneven):
    reader = ReaderHfids(uneven, is_training=True)
    reader.set_epoch(3)
    assert rows(pickle.loads(pickle.dumps(reader))) == rows(reader) != rows(ReaderHfids(uneven, is_training=True))


def test_images_are_upright_and_in_the_mode_asked_for(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = encoded(Image.fromarray(np.arange(24, dtype=np.uint8).reshape(2, 4, 3) * 10), "JPEG", exif=exif)
    folder = write(tmp_path, [1], photo=[photo], mask=[encoded(Image.new("RGB", (3, 3), "white"))])
    [(image, mask)] = ReaderHfids(folder, input_key="photo", target_key="mask", target_img_mode="L")
    assert np.array_equal(image, np.rot90(Image.open(io.BytesIO(photo["bytes"])), -1))
    assert (mask.mode, mask.getpixel((0, 0))) == ("L", 255)
    [(image, mask)] = ReaderHfids(folder, input_img_mode="", target_key="mask")
    assert (image.mode, mask.mode) == ("L", "RGB")


def test_a_class_map_renumbers_labels(uneven, tmp_path):
    (tmp_path / "classes.txt").write_text("\ufeffowl\r\n\r\n cat \r\ndog\r\n\r\n")
    for class_map in (str(tmp_path / "classes.txt"), {"owl": 0, "cat": 1, "dog": 2}, {2: 0, 0: 1, 1: 2}):
        assert [label for _, label in ReaderHfids(uneven, class_map=class_map)] == [1, 2, 0] * 16
    assert ReaderHfids(uneven, root=str(tmp_path), class_map="classes.txt").class_to_idx == {
        "owl": 0,
        "cat": 1,
        "dog": 2,
    }
    named = write(tmp_path / "named", [2], label=[["dog", "cat"], ["owl"]])
    assert [label for _, label in ReaderHfids(named, class_map=tmp_path / "classes.txt")] == [[2, 1], [0]]


def test_a_bad_class_map_is_refused(uneven, tmp_path):
    (tmp_path / "twice.txt").write_text("cat\ndog\ncat\n")
    with pytest.raises(fl.ConfigError, match="cat"):
        ReaderHfids(uneven, class_map=str(tmp_path / "twice.txt"))
    (tmp_path / "classes.pkl").write_bytes(pickle.dumps({"cat": 0, "dog": 1, "owl": 2}, protocol=0))
    with pytest.raises(fl.ConfigError, match="never unpickles"):
        ReaderHfids(uneven, class_map=str(tmp_path / "classes.pkl"))
    with pytest.raises(fl.SampleError, match=r"sample 2 .*class_map has no 'owl'"):
        list(ReaderHfids(uneven, class_map={"cat": 0, "dog": 1}))


def test_bad_columns_and_images_are_named(tmp_path):
    good = encoded(Image.new("L", (1, 1)))
    folder = write(tmp_path, [2], image=[good, {"bytes": b"not an image", "path": None}])
    with pytest.raises(fl.SampleError, match=r"sample 1 \(.*train-00000-of-00001.parquet, row 1\)"):
        list(ReaderHfids(folder))
    with pytest.raises(fl.ConfigError, match=r"input_key='img'.*'image', 'label'"):
        ReaderHfids(folder, input_key="img")
    with pytest.raises(fl.ConfigError, match="file_name, filename, id, image_id"):
        ReaderHfids(folder).filenames()
    with pytest.raises(fl.ConfigError, match="batch_size=0"):
        ReaderHfids(folder, batch_size=0)


@pytest.mark.heavy
def test_set_epoch_and_the_rank_reach_spawned_workers(uneven, become):
    pytest.importorskip("torch")
    from tests.compat.timm_worker import forget_rank

    become(1, 2)
    reader = ReaderHfids(uneven, is_training=True)
    loader = in_workers(reader, 1, persistent_workers=True, multiprocessing_context="spawn", worker_init_fn=forget_rank)
    for epoch in (0, 1):
        reader.set_epoch(epoch)
        assert [index for index, _ in loader] == rows(reader)


@pytest.mark.heavy
def test_a_hub_dataset_is_streamed_or_downloaded_to_root(tmp_path):
    pytest.importorskip("datasets")
    write(tmp_path / "hub" / "ann" / "pets" / "main", [2, 1])
    code = """
import pathlib, sys

def loopback_only(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise SystemExit(f"tried to reach {arguments[0]}")

sys.addaudithook(loopback_only)
from feedline.compat import ReaderHfids
for download in (False, True):
    reader = ReaderHfids("ann/pets", root=sys.argv[1], download=download)
    print([(image.width, label) for image, label in reader], len(list(pathlib.Path(sys.argv[1]).rglob("*.parquet"))))
"""
    with running(Hub(tmp_path / "hub", "unused")) as hub:
        command = [sys.executable, "-c", code, tmp_path / "root"]
        done = subprocess.run(command, env=hub.environment(tmp_path / "home"), capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"[(1, 0), (2, 1), (3, 2)] {files}" for files in (0, 2)], done.stderr


def test_ranks_with_unequal_numbers_of_evaluation_batches_are_warned_of(uneven, become, recwarn):
    become(0, 5)  # 10, 10, 10, 9 and 9 samples
    ReaderHfids(uneven, batch_size=5).set_loader_cfg(num_workers=1)
    ReaderHfids(uneven, batch_size=3).set_loader_cfg(num_workers=2)
    assert not [warning for warning in recwarn if "a batch more" in str(warning.message)]
    with pytest.warns(UserWarning, match="some of the 5 ranks a batch more"):
        ReaderHfids(uneven, batch_size=3).set_loader_cfg(num_workers=1)
