import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline._native import image as native
from feedline.image import _seek
from feedline.image._synthetic import write_photos
from tests.image.jpegs import SAMPLINGS, assorted_jpegs, decode, encoded, handmade, losslessly, picture

pytestmark = pytest.mark.usefixtures("own_decoder")

PHOTO = encoded(picture(320, 240), quality=90)
SMALL_CROP = {"crop": "random_resized", "scale": (0.02, 0.2)}
CROPS = st.fixed_dictionaries(
    {
        "size": st.sampled_from([5, 48, 130]),
        "crop": st.sampled_from(["random_resized", "random_resized", "center"]),
        "scale": st.sampled_from([(0, 0.01), (0.05, 0.5), (0.5, 1)]),
        "ratio": st.sampled_from([(0.02, 50), (0.75, 1.33)]),
        "crop_fraction": st.sampled_from([0.3, 1]),
        "views": st.integers(1, 4),
        "key": st.integers(0, 2**64 - 1),
    }
)


def entries_of(files):
    return _seek.Entries(list(files)).found


def assert_index_changes_nothing(data, **options):
    """The reference crops what Pillow decodes from the whole file. The last call finds an entry, if there is one."""
    reference = decode(losslessly(data), **options)
    for seek_index in (False, True, None):
        assert np.array_equal(decode(data, seek_index=seek_index, orient=False, **options), reference)


def outcome(data, **options):
    try:
        return decode(data, 16, max_pixels=10**6, **options).tobytes()
    except fl.SampleError as error:
        return str(error)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(1, 260), st.integers(1, 200)),
    mode=st.sampled_from(["RGB", "RGB", "RGB", "L", "CMYK"]),
    saving=st.fixed_dictionaries(
        {
            "quality": st.sampled_from([5, 50, 90, 100]),
            "subsampling": st.integers(0, 2),
            "optimize": st.booleans(),
            "progressive": st.sampled_from([False, False, False, True]),
            "restart_marker_blocks": st.sampled_from([0, 0, 1, 2, 7, 16, 33]),
        }
    ),
    crop=CROPS,
)
def test_the_index_changes_no_pixel(shape, mode, saving, crop):
    assert_index_changes_nothing(encoded(picture(*shape, noise=12).convert(mode), **saving), **crop)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_the_index_changes_no_pixel_with_any_subsampling_or_tables(sampling):
    for seed, restart in enumerate([0, 1, 5, 19]):
        data = handmade(
            131 + seed, 97 - seed, sampling, restart=restart, density=0.7 - seed / 8, tables=1 + seed, seed=seed
        )
        for key, scale in enumerate([(0, 0.002), (0.02, 0.1), (0.1, 0.6), (0.6, 1)]):
            assert_index_changes_nothing(data, size=40, crop="random_resized", scale=scale, views=3, key=key)
        assert entries_of([data]) != [None]


def test_the_index_changes_no_pixel_of_real_photos(media):
    for key, path in enumerate(sorted(media.glob("*/*.[jJ][pP]*[gG]"))):
        if path.name != "monkey12.jpg":
            assert_index_changes_nothing(path.read_bytes(), size=224, crop="random_resized", key=key)


def test_a_small_file_gets_an_entry_and_the_same_pixels_where_libjpeg_would_take_it(monkeypatch):
    monkeypatch.setattr(fl.image._batch, "_FEW_BYTES", len(PHOTO) + 1)
    assert_index_changes_nothing(PHOTO, size=40, **SMALL_CROP)
    assert entries_of([PHOTO]) != [None]


def test_entries_take_at_most_a_twentieth_of_real_photos(media):
    files = [path.read_bytes() for path in sorted((media / "photos").iterdir())]
    assert _seek.build_entries(files).added >= 0.95 * len(files)
    assert all(len(entry or b"") <= len(data) / 20 for entry, data in zip(entries_of(files), files, strict=True))


def test_building_ahead_counts_what_it_did():
    files = [PHOTO, encoded(picture(320, 240), progressive=True), PHOTO[:-500], encoded(picture(8, 8)), b"text"]
    first = _seek.build_entries(files)
    assert first[:3] == (1, 0, 4)
    assert 0 < first.bytes <= len(PHOTO) / 20
    assert _seek.build_entries(files) == (0, 1, 4, 0)


@pytest.mark.parametrize(("seek_index", "expected"), [(None, [0, 6]), (True, [6, 6]), (False, [0, 0])])
def test_entries_are_built_in_the_pass_that_was_asked_for(tmp_path, seek_index, expected):
    files = [path.read_bytes() for path in write_photos(tmp_path, 6, size=(200, 200))]
    images = fl.read_images(tmp_path).map(
        fl.image.Decode(16, crop="random_resized", seek_index=seek_index), field="image"
    )
    with fl.Loader(images, 2, workers=0) as loader:
        for count in expected:
            list(loader)
            assert sum(entry is not None for entry in entries_of(files)) == count


def test_a_file_that_changed_in_place_does_not_use_its_old_entry():
    before = handmade(200, 200, "4:4:4", seed=1)
    decode(before, 16, seek_index=True, **SMALL_CROP)
    (old,) = entries_of([before])
    # One changed bit, which the key's samples miss, can shift every DC value after it.
    changed = (before[:at] + bytes([before[at] ^ 1]) + before[at + 1 :] for at in range(700, 1000))
    stale = [data for data in changed if entries_of([data]) == [old] and native.build_entries([data], [None])[1]]
    assert len(stale) > 20
    for data in stale:
        assert outcome(data, **SMALL_CROP) == outcome(data, seek_index=False, **SMALL_CROP)


def test_a_damaged_or_foreign_entry_is_ignored_and_built_again():
    expected = decode(PHOTO, 16, seek_index=True, **SMALL_CROP)
    (entry,) = entries_of([PHOTO])
    foreign = native.build_entries([encoded(picture(320, 240, seed=1), quality=90)], [None])[1][0]
    flipped = [entry[:at] + bytes([entry[at] ^ 4]) + entry[at + 1 :] for at in range(0, len(entry), 23)]
    for bad in [b"", entry[:5], entry[:-10], entry + bytes(10), foreign, *flipped]:
        _seek.Entries([PHOTO]).add({0: bad})
        assert np.array_equal(decode(PHOTO, 16, seek_index=True, **SMALL_CROP), expected)
        assert entries_of([PHOTO]) == [entry]


def test_a_cache_that_is_damaged_full_or_unwritable_changes_nothing(cache_dir, tmp_path, monkeypatch):
    expected = decode(PHOTO, 16, seek_index=True, **SMALL_CROP)
    for path in cache_dir.rglob("*"):
        if path.is_file():
            path.write_bytes(np.random.default_rng(0).bytes(path.stat().st_size))
    assert np.array_equal(decode(PHOTO, 16, seek_index=True, **SMALL_CROP), expected)

    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "small"))
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "1000")
    assert np.array_equal(decode(PHOTO, 16, seek_index=True, **SMALL_CROP), expected)
    assert entries_of([PHOTO]) == [None]

    monkeypatch.delenv("FEEDLINE_CACHE_SIZE")
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with pytest.warns(RuntimeWarning, match="cannot be written"):
        assert np.array_equal(decode(PHOTO, 16, seek_index=True, **SMALL_CROP), expected)


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"], ids=["cut", "cut and closed"])
@pytest.mark.parametrize("saving", [{}, {"restart_marker_rows": 1}, {"progressive": True}], ids=str)
def test_a_truncated_jpeg_fails_alike_wherever_the_crop_lies(saving, ending):
    whole = encoded(picture(320, 240), quality=90, **saving)
    _seek.build_entries([whole])
    for kept in (len(whole) * 3 // 4, len(whole) - 30):
        cut = whole[:kept] + ending
        found = {
            outcome(cut, seek_index=seek, key=key, **SMALL_CROP) for seek in (False, True, None) for key in range(9)
        }
        assert found == {outcome(cut)}
        assert "truncated" in found.pop()


def test_mutated_jpegs_give_the_same_result_by_every_path():
    rng = np.random.default_rng(0)
    files, failures = assorted_jpegs(), 0
    for key in range(900):
        data = bytearray(files[key % len(files)])
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(min(700, len(data)) if rng.random() < 0.5 else len(data))
            data[at : at + rng.choice([1, 1, 1, 0, 9])] = rng.choice([b"\xff", b"\x01", b"\xff\xd0", rng.bytes(1)])
        results = {outcome(bytes(data), seek_index=seek, key=key, **SMALL_CROP) for seek in (False, True, None)}
        large = {outcome(bytes(data), seek_index=seek, crop="center") for seek in (False, True)}
        assert len(results) == len(large) == 1
        errors = {result for result in results | large if isinstance(result, str)}
        assert not errors or results == large
        failures += len(errors)
    assert 200 < failures < 800


@pytest.mark.parametrize("table", [b"\xff\xdb", b"\xff\xc4"])
@pytest.mark.parametrize("seek_index", [False, True])
def test_a_table_of_impossible_length_fails_whatever_the_crop(table, seek_index):
    sound = encoded(picture(160, 120))
    with pytest.raises(fl.SampleError, match="damaged"):
        decode(
            sound[:2] + table + b"\0\0" + sound[2:], 8, crop="random_resized", scale=(0.05, 0.1), seek_index=seek_index
        )
