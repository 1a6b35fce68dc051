import subprocess
import sys

from PIL import Image


def demo(*arguments):
    return subprocess.run([sys.executable, "-m", "feedline", "demo", *arguments], capture_output=True, text=True)


def test_the_demo_resumes_on_three_ranks_with_the_same_pixels():
    result = demo()
    assert result.returncode == 0, result.stderr
    for line in ("2 ranks took 96", "3 ranks resumed", "ok: the pixels", "ok: each image came once", "per second"):
        assert line in result.stdout


def test_the_demo_names_a_bad_folder_or_image(tmp_path):
    missing = demo(str(tmp_path / "absent"))
    assert missing.returncode == 2 and "absent" in missing.stderr and "Traceback" not in missing.stderr
    for index in range(5):
        Image.new("RGB", (30, 20)).save(tmp_path / f"{index}.jpg")
    (tmp_path / "empty.jpg").touch()
    damaged = demo(str(tmp_path))
    assert damaged.returncode == 2 and "empty.jpg" in damaged.stderr and "Traceback" not in damaged.stderr
