import contextlib
import importlib.util
import re

import numpy as np
import pytest
from PIL import Image

from tests.frameworks.headers import environment_of
from tests.frameworks.launch import EXAMPLES, free_port, run, torchrun

pytestmark = pytest.mark.heavy


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


@pytest.fixture
def photos(tmp_path):
    """35 photos, of which the examples validate on 7."""
    rng = np.random.default_rng(0)
    for index in range(35):
        folder = tmp_path / "photos" / f"class{index % 3}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (80, 96, 3), np.uint8)).save(folder / f"{index}.jpg")
    return tmp_path / "photos"


@pytest.fixture
def example(tmp_path):
    """Gives an example's path, and has the rest of the test run Python in the environment that its header names."""
    with contextlib.ExitStack() as undo:

        def enter(name):
            undo.enter_context(environment_of(EXAMPLES / name, tmp_path / "venv"))
            return EXAMPLES / name

        yield enter


def validated(output):
    return re.findall(r"epoch (\d+): \d+ of (\d+) correct", output)


@needs("torch")
def test_the_ddp_example_validates_exactly_and_resumes_on_fewer_ranks(example, photos, tmp_path):
    command = [example("ddp_images.py"), photos, tmp_path / "checkpoint.pt"]
    assert validated(torchrun(2, *command)) == [("0", "7"), ("1", "7")]
    assert validated(torchrun(1, *command, "--epochs=3")) == [("2", "7")]


@needs("lightning")
def test_the_lightning_example_validates_exactly_and_resumes_on_fewer_ranks(example, photos, tmp_path):
    command = [example("lightning_images.py"), photos, tmp_path / "checkpoints"]
    assert validated(run(*command, "--devices=2", MASTER_PORT=str(free_port()))) == [("0", "7"), ("1", "7")]
    assert validated(run(*command, "--epochs=3")) == [("2", "7")]


@needs("accelerate")
def test_the_accelerate_example_validates_exactly_and_resumes_on_fewer_ranks(example, photos, tmp_path):
    command = [example("accelerate_images.py"), photos, tmp_path / "checkpoint"]
    assert validated(torchrun(2, *command)) == [("0", "7"), ("1", "7")]
    assert validated(run(*command, "--epochs=3")) == [("2", "7")]


@needs("transformers")
def test_the_trainer_example_learns_and_saves_the_loader(example, tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 100)
    output = run(example("trainer_text.py"), tmp_path / "text.txt", tmp_path / "checkpoints")
    assert float(re.search(r"step 20: validation loss (\S+)", output)[1]) < np.log(256)
    assert (tmp_path / "checkpoints" / "checkpoint-10" / "feedline_state.json").exists()


@needs("jax")
def test_the_jax_example_resumes_on_fewer_devices(example, photos, tmp_path):
    script = example("jax_images.py")

    def epochs(devices, *options):
        flags = f"--xla_force_host_platform_device_count={devices}"
        output = run(script, photos, tmp_path / "checkpoint.npz", *options, XLA_FLAGS=flags)
        return re.findall(r"epoch (\d+): loss [\d.]+ on (\d+) devices", output)

    assert epochs(4) == [("0", "4"), ("1", "4")]
    assert epochs(2, "--epochs=3") == [("2", "2")]
