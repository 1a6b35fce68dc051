import errno
import fcntl
import os
import sys

import pytest

from feedline._native import image as native
from feedline.cli._main import main
from tests.topology.machines import SRUN, TORCHRUN, simulate_rank


@pytest.fixture
def doctor(capsys, monkeypatch, tmp_path):
    """Runs the command with no programs on the path but those that a test puts in `tmp_path`."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def run():
        assert main(["doctor"]) == 0
        return " ".join(capsys.readouterr().out.split())

    return run


def test_a_sound_job_is_described_without_remedies(doctor, monkeypatch, tmp_path, cache_dir):
    simulate_rank(monkeypatch, tmp_path, f"{TORCHRUN} RANK=3", bound=112, quota=64)
    said = doctor()
    assert "rank 3 of 8, from RANK and WORLD_SIZE ranks on this machine: 8, from LOCAL_WORLD_SIZE" in said
    assert "224 on this machine, 112 in this process's affinity mask, a quota of 64 default workers: 8 cache" in said
    assert f"cache {cache_dir} (" in said and "is writable, and locks work" in said and "baseline JPEG" in said
    assert "REMEDY" not in said.partition(" free")[0]


@pytest.mark.parametrize(
    ("variables", "machine", "words"),
    [
        ("RANK=2 WORLD_SIZE=2", {}, "which name no rank REMEDY: mend them"),
        ("WORLD_SIZE=8", {}, "though WORLD_SIZE=8 REMEDY: initialise"),
        (f"{SRUN} SLURM_NTASKS=8 SLURM_PTY_PORT=4000", {}, "Slurm job with 8 tasks REMEDY: to run a rank in each"),
        ("RANK=0 WORLD_SIZE=16 LOCAL_RANK=0", {}, "REMEDY: if that is wrong, set LOCAL_WORLD_SIZE"),
        (SRUN, {"bound": 1}, "default workers: 1 REMEDY: the machine has 28 CPUs for each rank; ask for more"),
        (TORCHRUN, {"quota": 8}, "default workers: 1 REMEDY: the machine has 28 CPUs for each rank; raise the CPU"),
    ],
)
def test_a_doubtful_launch_gets_a_remedy(doctor, variables, machine, words, monkeypatch, tmp_path):
    simulate_rank(monkeypatch, tmp_path, variables, **machine)
    assert words in doctor()


def test_a_cache_that_cannot_be_written_gets_a_remedy_and_its_stand_in_is_named(doctor, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "file" / "cache"))
    said = doctor()
    assert "cannot be written (Not a directory) REMEDY: set FEEDLINE_CACHE" in said
    assert f"{tmp_path}/feedline-{os.geteuid()} is used in its place" in said


def test_a_cache_without_locks_gets_a_remedy(doctor, monkeypatch, cache_dir):
    def flock(file, operation, real=fcntl.flock):
        if os.path.realpath(f"/proc/self/fd/{file.fileno()}").startswith(str(cache_dir)):
            raise OSError(errno.ENOSYS, "Function not implemented")
        real(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    assert "has no file locks (Function not implemented) REMEDY: set FEEDLINE_CACHE" in doctor()


def test_a_build_without_a_fast_decoder_gets_a_remedy(doctor, monkeypatch):
    monkeypatch.setattr(native, "LIBJPEG_VERSION", 0)
    assert "REMEDY: for speed, install the headers (on Debian, `apt install libjpeg-dev" in doctor()


def install_driver(folder, script):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvidia-smi").chmod(0o755)


@pytest.mark.parametrize(
    ("toolkit", "usable", "words"),
    [
        (None, 0, "torch is built without CUDA REMEDY: install a CUDA build of torch"),
        ("13.0", 0, "can use: 0 REMEDY: check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA 13.0"),
        ("13.0", 2, "GPUs that torch (built for 13.0) can use: 2"),
    ],
)
def test_the_drivers_gpus_are_compared_with_torchs(doctor, toolkit, usable, words, monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")
    install_driver(tmp_path, "echo 'H100, 81559 MiB, 580.1'; echo 'H100, 81559 MiB, 580.1'")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", toolkit)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: usable > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: usable)
    said = doctor()
    assert "GPU 2 x H100, 81559 MiB, 580.1" in said and said.endswith(words)


def test_a_broken_driver_and_a_missing_torch_are_reported(doctor, monkeypatch, tmp_path):
    install_driver(tmp_path, "exit 9")
    monkeypatch.setitem(sys.modules, "torch", None)
    said = doctor()
    assert "nvidia-smi fails REMEDY:" in said and "torch is not installed" in said
