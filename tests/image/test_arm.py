import io
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from tests.image.jpegs import assorted_jpegs, decode, encoded, picture

NATIVE = Path(__file__).parents[2] / "native" / "image"
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
FILTERS = ["nearest", "bilinear", "bicubic", "lanczos", "area", "random"]
# The program has the same list.
AUGMENT = [
    fl.image.ColorJitter(brightness=0.5, contrast=0.5, saturation=0.5, hue=0.25),
    fl.image.GaussianBlur(sigma=(0.5, 2)),
    fl.image.TrivialAugment(),
    fl.image.RandAugment(ops=4, fill=0),
]

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
        reason="needs `apt install g++-aarch64-linux-gnu qemu-user`",
    ),
]


def cross_compile(folder, sources):
    def build(source):
        flags = ["-std=c++20", "-O3", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", f"-I{NATIVE}"]
        subprocess.run([COMPILER, *flags, "-c", source], cwd=folder, check=True)
        return f"{source.stem}.o"

    with ThreadPoolExecutor(2) as pool:
        subprocess.run([COMPILER, "-static", *pool.map(build, sources), "-o", "program"], cwd=folder, check=True)
    return folder / "program"


def test_arm_gives_the_same_bytes_with_neon_and_without(tmp_path):
    sources = [path for path in NATIVE.glob("*.cpp") if not path.name.startswith(("module", "png"))]
    program = cross_compile(tmp_path, [Path(__file__).with_name("render_jpegs.cpp"), *sources])
    files = [data for data in assorted_jpegs() if not Image.open(io.BytesIO(data)).info.get("progressive")]
    files += [encoded(picture(701, 533), quality=95, subsampling=subsampling) for subsampling in range(3)]
    for number, data in enumerate(files):
        (tmp_path / f"{number}.jpg").write_bytes(data)

    rng = np.random.default_rng(0)
    lines, expected = [], []
    for key in range(600):
        number = key % len(files)
        size = [int(2 ** rng.uniform(0, 7.5)) for _ in range(2)]
        kind, grey, planar, floats, draft, augments = rng.integers([len(FILTERS), 2, 2, 2, 2, 2]).tolist()
        options = {"interpolation": FILTERS[kind], "mode": "L" if grey else "RGB", "layout": "CHW" if planar else "HWC"}
        options |= {"normalize": (0.5, 0.25) if floats else None, "draft": bool(draft), "flip": True}
        options |= {"augment": AUGMENT, "rotate90": True} if augments else {}
        pixels = decode(files[number], size, key=key, crop="random_resized", **options).tobytes()
        for neon in (0, 1):
            fields = [f"{number}.jpg", key, *size, kind, 1 if grey else 3, planar, 4 if floats else 1, draft]
            fields += [augments, neon]
            lines.append(" ".join(map(str, fields)))
            expected.append(pixels)

    run = subprocess.run(
        [EMULATOR, program], input="\n".join(lines).encode(), cwd=tmp_path, capture_output=True, check=True
    )
    assert run.stderr == b"NEON"
    results = io.BytesIO(run.stdout)
    assert [line for line, pixels in zip(lines, expected, strict=True) if results.read(len(pixels)) != pixels] == []
