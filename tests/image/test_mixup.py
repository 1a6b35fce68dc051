import warnings

import numpy as np
import pytest

import feedline as fl
from feedline.image import Decode, Mixup
from tests.image.jpegs import encoded, picture
from tests.image.references import assert_alike, assert_share
from tests.support import check, loader


def flat_images(count, shape=(3, 12, 16), dtype="float32"):
    """Even rows are 0 and of class 0, and odd rows are 200 and of class 1."""
    labels = np.arange(count) % 2
    return fl.from_arrays(image=np.stack([np.full(shape, 200 * label, dtype) for label in labels]), label=labels)


def mixed(data, mixup):
    (batch,) = loader(data, len(data), map_batch=mixup)
    return batch["image"], batch["label"]


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
@pytest.mark.parametrize(
    "shape", [(3, 12, 16), (12, 16, 3), (1, 7, 9), (12, 16), (2, 3, 12, 16), (2, 12, 16, 3), (3, 2, 12, 16)]
)
def test_a_target_is_the_share_of_each_image_in_the_pixels(shape, dtype):
    images, targets = mixed(flat_images(40, shape, dtype), Mixup(2, smoothing=0))
    assert (images.shape, images.dtype, targets.shape, targets.dtype) == ((40, *shape), dtype, (40, 2), np.float32)
    shares = images.reshape(40, -1).mean(axis=1, dtype=float) / 200
    np.testing.assert_allclose(
        targets, np.column_stack([1 - shares, shares]), atol=0.0026 if dtype == "uint8" else 5e-4
    )
    np.testing.assert_allclose(targets[::2], targets[1::2, ::-1], atol=1e-6)
    assert len(set(shares.tolist())) > 20


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3, 12, 16), (1, 2)),
        ((12, 16, 3), (0, 1)),
        ((12, 16, 1), (0, 1)),
        ((12, 16, 4), (0, 1)),
        ((4, 12, 16), (1, 2)),
        ((4, 3, 12, 16), (2, 3)),
        ((4, 12, 16, 3), (1, 2)),
        ((3, 4, 12, 16), (2, 3)),
    ],
)
def test_cutmix_swaps_one_box_through_all_channels_and_frames(shape, axes):
    images, _ = mixed(flat_images(40, shape), Mixup(2, mixup=0))
    np.testing.assert_array_equal(images[::2], 200 - images[1::2])
    assert np.unique(images).tolist() == [0, 200]
    for image in images[::2]:
        planes = np.moveaxis(image, axes, (-2, -1)).reshape(-1, 12, 16) > 0
        assert (planes == np.outer(planes[0].any(axis=1), planes[0].any(axis=0))).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [("uint8", 0.501), ("float32", 1e-4)])
def test_a_blend_is_the_weighted_mean_of_two_neighbours(dtype, tolerance):
    pixels, rows = np.random.default_rng(0).integers(0, 256, (20, 3, 5, 7)).astype(dtype), np.arange(20)
    images, targets = mixed(fl.from_arrays(image=pixels, label=rows), Mixup(20, cutmix=0, smoothing=0))
    np.testing.assert_allclose(images, np.tensordot(targets.astype(float), pixels, 1), atol=tolerance)
    np.testing.assert_allclose(targets[rows, rows] + targets[rows, rows ^ 1], 1, atol=1e-6)


@pytest.mark.parametrize("alpha", [0.2, 0.8, 5])
def test_the_share_of_a_blend_is_beta_distributed(alpha):
    _, targets = mixed(flat_images(1000, (2, 2)), Mixup(2, mixup=alpha, cutmix=0, smoothing=0))
    assert_alike(targets[::2, 0], np.random.default_rng(0).beta(alpha, alpha, 5000), step=1e-6)


def test_the_box_of_cutmix_has_a_beta_distributed_area_and_any_centre():
    rng = np.random.default_rng(0)
    halves, centres = (64 * np.sqrt(1 - rng.beta(1, 1, (5000, 1)))).astype(int) // 2, rng.integers(64, size=(5000, 2))
    areas = ((centres + halves).clip(0, 64) - (centres - halves).clip(0, 64)).prod(axis=1) / 64**2
    _, targets = mixed(flat_images(1000, (64, 64), "uint8"), Mixup(2, mixup=0, smoothing=0))
    assert_alike(targets[::2, 1], areas, step=0.01)


def test_a_pair_is_mixed_with_the_chance_p_and_by_either_method_equally_often():
    images, _ = mixed(flat_images(1200, (40, 40)), Mixup(2, p=0.6))
    low, high = images[::2].min(axis=(1, 2)), images[::2].max(axis=(1, 2))
    assert_share((high == 0).sum(), 600, 0.4)
    assert_share((low > 0).sum(), 600, 0.3)
    assert_share((low < high).sum(), 600, 0.3)


@pytest.mark.parametrize("options", [{"p": 0}, {"mixup": 0, "cutmix": 0}], ids=str)
def test_labels_are_smoothed_even_when_nothing_is_mixed(options):
    images, targets = mixed(flat_images(2), Mixup(4, smoothing=0.2, **options))
    assert [np.unique(image).tolist() for image in images] == [[0], [200]]
    np.testing.assert_allclose(targets, [[0.85, 0.05, 0.05, 0.05], [0.05, 0.85, 0.05, 0.05]], atol=1e-6)


def test_two_images_of_one_class_keep_its_whole_target():
    _, targets = mixed(fl.from_arrays(image=np.zeros((6, 4, 4)), label=np.ones(6, np.uint8)), Mixup(2))
    np.testing.assert_allclose(targets, [[0.05, 0.95]] * 6, atol=1e-6)


@pytest.mark.parametrize("source", ["arrays", "mapped file", "sequence"])
def test_mixing_never_changes_the_dataset(tmp_path, source):
    pixels = np.random.default_rng(0).random((4, 3, 6, 6), np.float32)
    np.save(tmp_path / "images.npy", pixels)
    held = np.load(tmp_path / "images.npy", mmap_mode="r") if source == "mapped file" else pixels.copy()
    data = fl.from_arrays(image=held, label=np.arange(4))
    data = fl.from_sequence([{"image": row, "label": 0} for row in held]) if source == "sequence" else data
    assert not np.array_equal(mixed(data, Mixup(4, cutmix=0))[0], pixels)
    np.testing.assert_array_equal(held, pixels)


def test_other_fields_pass_through_and_a_tuple_goes_by_places():
    data = fl.from_sequence([(np.full((4, 4), n, np.float32), n, f"{n}.jpg") for n in range(2)])
    ((images, targets, names),) = loader(data, 2, map_batch=Mixup(2, image=0, label=1, smoothing=0))
    np.testing.assert_allclose(images.mean(axis=(1, 2)), targets[:, 1], atol=1e-6)
    assert list(names) == ["0.jpg", "1.jpg"]


def test_tensors_are_mixed_as_arrays_are():
    torch = pytest.importorskip("torch")
    images, targets = mixed(flat_images(6), Mixup(2))
    for data in (flat_images(6), flat_images(6).map(torch.tensor, field="image")):
        (batch,) = loader(data, 6, map_batch=Mixup(2), output="torch")
        assert torch.equal(batch["image"], torch.tensor(images))
        assert torch.equal(batch["label"], torch.tensor(targets))


def photos(count):
    samples = [{"image": encoded(picture(20, 16, seed=n)), "label": n} for n in range(count)]
    return (
        fl.from_sequence(samples).shuffle().map(Decode(8, crop="random_resized", normalize="imagenet"), field="image")
    )


def two_epochs(world_size=1, accumulate=1, **options):
    """The bytes of each step's images and targets."""
    ranks = []
    for rank in range(world_size):
        topology = {"rank": rank, "world_size": world_size, "accumulate": accumulate}
        with loader(photos(24), 12, map_batch=Mixup(24), **topology, **options) as batches:
            ranks.append([*batches, *batches])
    steps = [
        [batch for rank in ranks for batch in rank[at : at + accumulate]] for at in range(0, len(ranks[0]), accumulate)
    ]
    return [[b"".join(batch[name].tobytes() for batch in step) for name in ("image", "label")] for step in steps]


@pytest.mark.parametrize(
    "options",
    [
        {"world_size": 2},
        {"world_size": 3},
        {"accumulate": 3},
        {"world_size": 3, "accumulate": 2},
        {"workers": 2, "backend": "thread", "world_size": 2},
        {"workers": 2, "backend": "process", "accumulate": 2},
    ],
    ids=str,
)
def test_steps_are_the_same_on_any_topology_with_even_batches(options):
    assert two_epochs(**options) == two_epochs()


def test_each_epoch_and_seed_mixes_anew_and_a_resume_mixes_alike():
    def make(**options):
        return loader(flat_images(4), 4, map_batch=Mixup(2, cutmix=0), **options)

    first, resumed = make(), make()
    (one,) = first
    resumed.load_state_dict(first.state_dict())
    (two,), (again,), (other,) = first, resumed, make(seed=1)
    np.testing.assert_equal(again, two)
    assert len({batch["label"].tobytes() for batch in (one, two, other)}) == 3


def test_a_loader_with_mixup_keeps_the_guarantees():
    check(photos(12), map_batch=Mixup(12))


def test_a_batch_with_no_rows_has_no_targets():
    with pytest.warns(UserWarning):
        *_, last = loader(flat_images(7), 6, map_batch=Mixup(5), rank=2, world_size=3)
    assert (last["image"].shape, last["label"].shape, last["label"].dtype) == ((0, 3, 12, 16), (0, 5), np.float32)


@pytest.mark.parametrize("options", [{}, {"workers": 1, "backend": "thread"}, {"on_error": "replace"}], ids=str)
def test_an_odd_batch_is_an_error_with_the_remedy(options):
    with pytest.raises(fl.FeedlineError, match="has 3; give each rank an even batch size"):
        list(loader(flat_images(6), 3, map_batch=Mixup(2), **options))


@pytest.mark.parametrize(("count", "options"), [(11, {}), (10, {"world_size": 2, "rank": 0}), (14, {"accumulate": 2})])
def test_an_odd_last_step_is_foretold(count, options):
    with pytest.warns(UserWarning, match=r'Mixup will fail.*tail="drop"'):
        batches = iter(loader(flat_images(count), 8, map_batch=Mixup(2), **options))
        next(batches)
    with pytest.raises(fl.FeedlineError, match='tail="drop"'):
        list(batches)


@pytest.mark.parametrize(
    ("count", "options"),
    [(10, {}), (12, {"world_size": 2, "rank": 1}), (11, {"tail": "drop"}), (11, {"tail": "pad", "with_info": True})],
)
def test_an_even_last_step_gets_no_warning(count, options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        batches = loader(flat_images(count), 8, map_batch=Mixup(2), **options)
        assert len(list(batches)) == (1 if options.get("tail") == "drop" else 2)


def test_targets_match_the_pixels_in_a_padded_last_step():
    *_, (batch, info) = loader(flat_images(5), 4, map_batch=Mixup(2, smoothing=0), tail="pad", with_info=True)
    assert info.valid.tolist() == [True, False, False, False]
    np.testing.assert_allclose(batch["image"].mean(axis=(1, 2, 3)) / 200, batch["label"][:, 1], atol=1e-5)


@pytest.mark.parametrize("label", [5, -1])
def test_a_label_outside_the_classes_names_its_sample(label):
    data = fl.from_arrays(image=np.zeros((4, 4, 4)), label=np.array([0, 1, label, 2]))
    with pytest.raises(fl.SampleError, match=f"sample 2 has the label {label}") as caught:
        mixed(data, Mixup(5))
    assert caught.value.id == 2


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"jpg": np.zeros((4, 4)), "label": 0}] * 2, "image="),
        ([{"image": np.zeros((4, 4)), "cls": 0}] * 2, "label="),
        ([{"image": b"\xff\xd8", "label": 0}] * 2, "map a Decode with a size"),
        ([{"image": np.zeros((4, 4)), "label": "cat"}] * 2, "whole class number"),
        ([{"image": np.zeros((4, 4)), "label": 0.5}] * 2, "whole class number"),
        ([{"image": np.zeros((4, 4)), "label": np.array([0, 1])}] * 2, "whole class number"),
    ],
)
def test_a_batch_that_cannot_be_mixed_says_what_to_do(samples, message):
    with pytest.raises(fl.FeedlineError, match=message):
        mixed(fl.from_sequence(samples), Mixup(2))


def test_mixup_in_a_map_of_samples_says_where_it_belongs():
    with pytest.raises(fl.FeedlineError, match="map_batch="):
        list(loader(flat_images(2).map(Mixup(2)), 2))


@pytest.mark.parametrize(
    "options",
    [{"classes": 0}, {"classes": 2.5}, {"mixup": -1}, {"cutmix": (0, 1)}, {"smoothing": 2}, {"p": 1.5}],
    ids=str,
)
def test_a_bad_argument_is_named_at_once(options):
    with pytest.raises(fl.ConfigError, match=f"^{next(iter(options))}="):
        Mixup(**{"classes": 10} | options)


def test_a_split_that_gives_images_other_rows_than_labels_is_refused():
    mesh = fl.Mesh({"dp": 2, "tp": 2}, rank=1)
    with pytest.raises(fl.ConfigError, match="split_by gives 'image' rows of its own"):
        fl.Loader(range(8), 2, mesh=mesh, split_by={"image": "tp"}, map_batch=Mixup(2))
