"""The public names and signatures are frozen. The API reference lists them, and this holds the code to that list."""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import feedline as fl

REFERENCE = Path(__file__).parent.parent / "docs" / "api.md"
MODULES = [
    "feedline",
    *(f"feedline.{name}" for name in ("image", "audio", "video", "text", "testing", "torch", "compat")),
]


def signature(function):
    found = inspect.signature(function)
    bare = [
        parameter.replace(annotation=parameter.empty) for name, parameter in found.parameters.items() if name != "self"
    ]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def described(name, value):
    if inspect.ismodule(value):
        return
    if not inspect.isclass(value):
        yield name + signature(value)
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("feedline")]
    members = {key: member for base in reversed(ours) for key, member in vars(base).items()}
    made = "__init__" in members and not getattr(value, "_is_protocol", False)
    made = made and name != "DataLoader"  # whose arguments are those of the installed torch
    yield f"class {name}" + (signature(value.__init__) if made else "")
    for key in sorted(key for key in members if not key.startswith("_")):
        member = getattr(value, key)
        yield f"  .{key}" + (signature(member) if inspect.isfunction(member) else "")


def listing(module_name):
    module = importlib.import_module(module_name)
    return [line for name in sorted(module.__all__) for line in described(name, getattr(module, name))]


@pytest.mark.parametrize("module", MODULES)
def test_the_public_names_and_signatures_are_those_of_the_reference(module):
    if module == "feedline.torch":
        pytest.importorskip("torch")
    block = re.search(rf"^## `{module}`\n.*?^```text\n(.*?)^```", REFERENCE.read_text(), re.DOTALL | re.MULTILINE)[1]
    assert re.sub(r"\n {6}", " ", block).splitlines() == listing(module)


def run(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_importing_and_loading_import_no_framework():
    loaded = run(
        "import sys, feedline as fl, feedline.compat\n"
        "fl.image.Decode(8), fl.video, fl.text, fl.read_images, fl.read_tar, list(fl.Loader(range(4), 2))\n"
        "print(*sys.modules)"
    ).split()
    assert not {"torch", "jax", "paddle", "ray", "pyarrow", "av", "datasets", "tokenizers", "jinja2"} & set(loaded)


@pytest.mark.parametrize(
    ("missing", "use", "extra"),
    [
        ("av", "fl.video.Reader(b'data')", "video"),
        ("huggingface_hub", "fl.text.Tokenize('org/model')", "text"),
        ("datasets", "fl.read_hf('.')", "hf"),
        ("s3fs", "fl.read_images('s3://bucket/photos')", "s3"),
        ("gcsfs", "fl.read_images('gs://bucket/photos')", "gcs"),
        ("ray", "list(fl.Loader(range(4), 2, backend='ray'))", "ray"),
        ("torch", "fl.Loader(range(4), 2, output='torch')", "torch"),
        ("jax", "fl.Loader(range(4), 2, output='jax')", "jax"),
    ],
)
def test_a_missing_extra_gets_its_install_line(missing, use, extra):
    code = f"import sys; sys.modules[{missing!r}] = None\nimport feedline as fl\n"
    assert f'pip install ".[{extra}]"' in run(f"{code}try: {use}\nexcept fl.ConfigError as error: print(error)")


def test_no_two_classes_share_a_name():
    sources = (REFERENCE.parent.parent / "src").rglob("*.py")
    names = [name for path in sources for name in re.findall(r"^class _?(\w+)", path.read_text(), re.MULTILINE)]
    names.remove("Decode")  # a public name in both `image` and `audio`
    assert sorted({name for name in names if names.count(name) > 1}) == []


def test_a_wrong_argument_is_put_down_to_the_loader():
    with pytest.raises(TypeError, match=r"^Loader.__init__.* 'num_workers'"):
        fl.Loader(range(4), 2, num_workers=2)
    assert inspect.getfullargspec(fl.Loader.__init__).args == ["self", "data", "batch_size"]
