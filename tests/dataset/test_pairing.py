"""`fl.zip(on=...)`, and the warning about folders that are zipped by position."""

import re
import shutil

import pytest

import feedline as fl
from tests.support import check, numbers

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def images(tmp_path):
    """Makes a folder in which each file holds its own name."""

    def make(folder, *names):
        for name in names:
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_text(name)
        return fl.read_images(tmp_path / folder)

    return make


def manifest(*paths):
    return fl.from_sequence([{"path": path, "image": str(path).encode()} for path in paths])


def pairs(data):
    return [tuple(side["image"].decode() for side in sample.values()) for sample in data]


def test_samples_meet_by_stem_in_the_order_of_the_first(images):
    a, b = manifest("x\\v1.2.jpg", "x/v1.10.JPG", "x/e\u0301.jpg"), images("b", "v1.10.png", "v1.2.png", "é.png")
    expected = [("x\\v1.2.jpg", "v1.2.png"), ("x/v1.10.JPG", "v1.10.png"), ("x/e\u0301.jpg", "é.png")]
    assert pairs(fl.zip(a=a, on="path", b=b)) == expected


def test_keys_and_numbers_pair_too():
    assert pairs(fl.zip(on="path", a=manifest(2, 1), b=manifest("1.png", "2.png"))) == [("2", "2.png"), ("1", "1.png")]
    assert pairs(fl.zip(on="path", a=manifest("s.1", "s.2"), b=manifest("s.2", "s.1"))) == [("s.1",) * 2, ("s.2",) * 2]


def test_folders_tell_equal_names_apart(images):
    a = images("a", "cat/1.jpg", "dog/1.jpg")
    found = pairs(fl.zip(on="path", a=a, b=manifest("masks/dog/1.png", "masks/cat/1.png")))
    assert found == [("cat/1.jpg", "masks/cat/1.png"), ("dog/1.jpg", "masks/dog/1.png")]
    with pytest.raises(fl.ConfigError, match=r"2 of 2 samples of a .*folders must agree"):
        fl.zip(on="path", a=a, b=images("flat", "1.png"))


def test_what_has_no_partner_is_named_on_each_side(images):
    with pytest.raises(fl.ConfigError, match=r"1 of 3 samples of a \('3.jpg'\) and for 2 of 4 .* \('4.png', '5.png'\)"):
        fl.zip(on="path", a=images("a", "1.jpg", "2.jpg", "3.jpg"), b=images("b", "1.png", "2.png", "4.png", "5.png"))
    for a, b in [(manifest("1.jpg"), manifest("2.jpg")), (manifest("1.jpg", "2.jpg"), manifest())]:
        with pytest.raises(fl.ConfigError, match="Add the missing partners"):
            fl.zip(on="path", a=a, b=b)


def test_two_files_of_one_stem_are_ambiguous(images):
    with pytest.raises(fl.ConfigError, match=r"in b, '1.jpg', '1.png' share a folder and a stem"):
        fl.zip(on="path", a=images("a", "1.jpg"), b=images("b", "1.jpg", "1.png"))


@pytest.mark.parametrize("ids", [(1, 2, 10), (1, 2), (1,)])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("{:04}.png", "{:04}x4.png"),
        ("{}.png", "X4/{}x4.png"),
        ("ulm/ulm_{}_leftImg8bit.png", "ulm/ulm_{}_gtFine_labelIds.png"),
        ("img_{}.jpg", "lr/lr_img_{}.png"),
        ("{}", "{}_mask"),
    ],
)
def test_the_remedy_for_a_constant_affix_works_as_printed(left, right, ids):
    sides = {"gt": manifest(*map(left.format, ids)), "lq": manifest(*sorted(map(right.format, ids)))}
    with pytest.raises(fl.ConfigError, match="take it off first") as raised:
        fl.zip(on="path", **sides)
    for code, name in re.findall(r"((\w+)\.map\(.*?field='path'\))", str(raised.value)):
        sides[name] = eval(code, dict(sides))
    assert pairs(fl.zip(on="path", **sides)) == [(left.format(n), right.format(n)) for n in ids]


def test_pairing_reads_no_image(images, tmp_path):
    a, b = images("a", "1.jpg", "2.jpg"), images("b", "1.png", "2.png")
    shutil.rmtree(tmp_path / "a")
    assert len(fl.zip(on="path", a=a.map(fl.image.Decode(8), field="image"), b=b)) == 2
    assert len(fl.zip(a=a.map(lambda sample: 1 / 0), b=b)) == 2
    with pytest.raises(fl.ConfigError, match=r"read all of a .* give that map a field="):
        fl.zip(on="path", a=a.map(dict), b=b)


def test_a_field_that_cannot_pair_is_explained():
    with pytest.raises(fl.ConfigError, match=r"cannot pair a: .*no field 'file'; it has \['path', 'image'\]"):
        fl.zip(on="file", a=manifest("1"), b=manifest("1"))
    with pytest.raises(fl.ConfigError, match="sample 1 of b has None"):
        fl.zip(on="path", a=manifest("1", "2"), b=manifest("1", None))


def test_pairs_keep_the_guarantees(images):
    names = [f"{number}.png" for number in range(12)]
    check(fl.zip(on="path", a=images("a", *names), b=manifest(*names)).shuffle())


def test_a_dataset_may_be_called_on():
    off, on = numbers(2), fl.from_sequence(["a", "b"])
    assert list(fl.zip(off=off, on=on)[1].items()) == [("off", 1), ("on", "b")]
    assert list(fl.zip(on=on, off=off)[1].items()) == [("on", "b"), ("off", 1)]


@pytest.mark.parametrize(
    ("left", "right", "meeting"),
    [
        (["1.png", "2.png", "10.png"], ["1x4.png", "2x4.png", "10x4.png"], "0 '1.png' of a meets '10x4.png' of b"),
        (["1.png", "2.png", "3.png"], ["1.png", "2.png", "4.png"], "2 '3.png' of a meets '4.png' of b"),
        (["01.png", "02.png"], ["11.png", "12.png"], "0 '01.png' of a meets '11.png' of b"),
    ],
)
def test_folders_whose_stems_disagree_by_position_warn(images, left, right, meeting):
    with pytest.warns(UserWarning, match=f'position {meeting}.*on="path"') as caught:
        fl.zip(a=images("a", *left).map(dict), b=images("b", *right).select(slice(None)))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("pattern", ["{}.png", "{}x4.png", "{}_mask.png", "lr_{}.png", "all/{}.png"])
def test_a_constant_affix_gets_no_warning(images, pattern):
    stems = ["0010", "0020", "0100"]
    data = fl.zip(a=images("a", *(f"{stem}.jpg" for stem in stems)), b=images("b", *map(pattern.format, stems)))
    assert pairs(data) == [(f"{stem}.jpg", pattern.format(stem)) for stem in stems]


def test_keys_that_only_look_like_one_stem_are_paired_whole():
    rows = [{"key": key} for key in ("2020.01.a", "2020.01.b")]
    pairs = fl.zip(on="key", a=fl.from_sequence(rows), b=fl.from_sequence(rows[::-1]))
    assert [pairs[row] for row in range(2)] == [{"a": row, "b": row} for row in rows]
