"""Nothing grows while a loader runs, and nothing is left when it ends."""

import gc
import itertools
import os
import pathlib
import re
import select
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import feedline as fl
from tests.workers.helpers import Family, alive, eventually, output_of, script

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")

STUCK = """
    import ctypes, os, pathlib, subprocess, sys, time
    import feedline as fl

    def stuck(x):
        helper = subprocess.Popen(["sleep", "600"]) if BACKEND == "process" else None
        os.write(1, b"busy\\n")
        # In a process it holds the GIL too, as native code that has hung would.
        (ctypes.PyDLL(None).sleep if helper else time.sleep)(600)

    loader = fl.Loader(fl.from_sequence(range(99)).map(stuck), 1, workers=2, backend=BACKEND)
    next(iter(loader))
"""


def data_mb(processes):
    """Leaves out libraries, whose share of a process's PSS depends on what else runs on the machine."""
    texts = (pathlib.Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return sum(int(size) for text in texts for size in re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", text)) / 1e3


def pss_mb(processes):
    return sum(process.memory_full_info().pss for process in processes) / 1e6


@pytest.mark.parametrize(
    ("backend", "number"), [("process", signal.SIGKILL), ("process", signal.SIGINT), ("thread", signal.SIGINT)]
)
def test_nothing_outlives_a_trainer_whose_workers_are_stuck(backend, number, tmp_path):
    (tmp_path / "tmp").mkdir()
    options = {"env": os.environ | {"TMPDIR": str(tmp_path / "tmp")}, "process_group": 0}
    interruptible = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with script(tmp_path, f"\n    {interruptible}; BACKEND = {backend!r}{STUCK}", **options) as trainer:
        assert [trainer.stdout.readline() for _ in range(2)] == ["busy\n"] * 2
        family = psutil.Process(trainer.pid).children(recursive=True)
        assert len(family) == (5 if backend == "process" else 0)
        os.killpg(trainer.pid, number)  # as a terminal or a launcher does
        trainer.wait(5)
        eventually(lambda: not alive(family), 5)
        assert trainer.stderr.read().count("Traceback") == (number == signal.SIGINT)
    assert not list((tmp_path / "tmp").iterdir())


def test_a_trainer_that_dies_while_the_dataset_loads_leaves_nothing(tmp_path):
    code = """
        import os, time
        import feedline as fl

        class Slow:
            def __len__(self): return 4
            def __getitem__(self, i): return i
            def __getstate__(self): return 1
            def __setstate__(self, state): os.write(1, b"loading\\n"), time.sleep(600)

        next(iter(fl.Loader(Slow(), 2, workers=1)))
    """
    with script(tmp_path, code) as trainer:
        assert trainer.stdout.readline() == "loading\n"
        family = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
        eventually(lambda: not alive(family), 5)


def test_what_workers_print_is_not_lost_at_exit(tmp_path):
    code = """
        import feedline as fl
        list(fl.Loader(range(4), 4, workers=1, backend="process", worker_init=lambda i: print("hello")))
    """
    assert output_of(tmp_path, code) == "hello"


def test_what_a_worker_prints_shows_at_once(tmp_path):
    code = """
        import time, feedline as fl
        list(fl.Loader(fl.from_sequence([7]).map(lambda x: print("at", x) or time.sleep(600)), 1, workers=1))
    """
    with script(tmp_path, code, env=os.environ | {"PYTHONUNBUFFERED": ""}) as trainer:
        assert select.select([trainer.stdout], [], [], 60)[0]
        assert trainer.stdout.readline() == "at 7\n"


def test_close_from_another_thread_ends_a_wait_with_an_error():
    family = Family()
    loader = fl.Loader(fl.from_sequence(range(9)).map(lambda x: time.sleep(600)), 1, workers=2)
    closer = threading.Thread(target=lambda: (eventually(lambda: len(family.workers()) == 2), loader.close()))
    closer.start()
    with pytest.raises(fl.FeedlineError):
        next(iter(loader))
    closer.join()
    eventually(lambda: not family.all(), 5)


@pytest.mark.parametrize("backend", ["process", "thread"])
def test_ctrl_c_at_any_moment_leaves_workers_that_still_work(backend):
    def interrupt(*_):
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with fl.Loader(fl.from_sequence(range(60)).map(lambda x: x), 2, workers=2, backend=backend) as loader:
            start = loader.state_dict()
            list(loader)
            for _ in range(20):
                with pytest.raises(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 1)  # Python drops one that lands in a `__del__`
                    while True:
                        list(loader)
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
                loader.load_state_dict(start)
                assert np.concatenate(list(loader)).tolist() == list(range(60))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@on_linux
@pytest.mark.parametrize("backend", ["process", "thread"])
def test_abandoned_iterators_and_loaders_leave_nothing(backend):
    data, me = fl.from_sequence(range(10**6)).map(lambda i: np.full(50_000, i)), psutil.Process()
    gc.collect()
    family, threads, descriptors = Family(), threading.active_count(), me.num_fds()
    loader = fl.Loader(data, 2, workers=2, backend=backend)

    def abandon(times):
        for _ in range(times):
            next(iter(loader))
        return threading.active_count(), len(family.all()), me.num_fds(), data_mb([me, *family.all()])

    early, late = abandon(20), abandon(100)
    assert late[:2] <= early[:2]
    assert late[2] <= early[2] + 2
    assert late[3] < early[3] + 30  # a leak of one batch each time would be 80 MB
    loader = None
    gc.collect()
    eventually(lambda: not family.all() and threading.active_count() <= threads and me.num_fds() <= descriptors)


@on_linux
def test_a_list_of_two_million_paths_is_not_copied_into_each_worker():
    class Files:
        def __init__(self):
            self.paths = [f"/data/train/{i:032}.jpg" for i in range(2_000_000)]
            self.weights = np.ones(10_000_000)

        def __len__(self):
            return 2_000_000

        def __getitem__(self, i):
            return len(self.paths[i]) * self.weights[i * 5]

    family = Family()
    with fl.Loader(fl.from_sequence(Files()).shuffle(), 500, workers=4, seed_globals=False) as loader:
        batches = iter(loader)
        sum(1 for _ in itertools.islice(batches, 8))
        private = sum(worker.memory_full_info().uss for worker in family.workers())
        # This reads nearly every page of the list in each worker, which would copy 800 MB.
        assert all((batch == 48).all() for batch in itertools.islice(batches, 600))
        assert sum(worker.memory_full_info().uss for worker in family.workers()) < private + 30e6
        assert pss_mb(family.all()) < 350


def test_the_first_batch_of_a_trillion_samples_comes_at_once():
    with fl.Loader(fl.from_sequence(range(10**12)).shuffle().map(lambda i: i), 64, workers=2) as loader:
        batch = next(iter(loader))
    assert len(set(batch)) == 64
    assert batch.max() > 10**11


@on_linux
def test_batches_larger_than_dev_shm_arrive(tmp_path):
    small = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m none /dev/shm && "$@"',
        "-",
    ]
    try:
        subprocess.run([*small, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("cannot make a mount namespace")
    code = """if True:
        import os, numpy as np, feedline as fl
        data = fl.from_sequence(range(256)).map(lambda i: np.full((3, 224, 224), i, np.float32))
        batch = next(iter(fl.Loader(data, 256, workers=1, prefetch=1)))
        print(batch.nbytes // 10**6, batch[-1].mean(), os.listdir("/dev/shm"))
    """
    result = subprocess.run([*small, sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == "154 255.0 []", result.stderr


def test_a_program_ends_cleanly_while_a_thread_is_in_native_code(tmp_path):
    """As one does whose thread was still decoding when `close` stopped waiting for it."""
    program = """
        import io, threading
        from PIL import Image
        import feedline as fl

        Image.effect_noise((200, 200), 50).save(file := io.BytesIO(), "JPEG")
        decode, busy = fl.image.Decode(64, crop="center"), threading.Semaphore(0)

        def work():
            while decode(file.getvalue()) is not None:
                busy.release()

        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        print(all(busy.acquire() for _ in range(50)))
    """
    assert output_of(tmp_path, program) == "True"
