"""Workers that die, hang or raise."""

import contextlib
import ctypes
import faulthandler
import itertools
import os
import random
import signal
import sys
import threading
import time
import traceback

import numpy as np
import psutil
import pytest

import feedline as fl
from tests.workers.helpers import Family, alive, eventually


def numbers(count=24):
    return fl.from_sequence(range(count))


def at_seven(action):
    def act(x):
        if x == 7:
            action()
        return x

    return numbers().map(act)


def rows(batches):
    return np.concatenate(list(batches)).tolist()


def test_random_kills_change_no_batch():
    data = numbers(600).shuffle().map(lambda x: np.random.random(3000) + x)
    expected = list(fl.Loader(data, 2, workers=0))
    family, chance = Family(), random.Random(0)
    with fl.Loader(data, 2, workers=2, backend="process") as loader:
        got = []
        for step, batch in enumerate(loader):
            got.append(batch)
            if step % 10 == 0:
                with contextlib.suppress(psutil.NoSuchProcess):
                    chance.choice(eventually(family.workers)).kill()
        eventually(lambda: len(family.workers()) == 2)
    np.testing.assert_array_equal(got, expected)


def test_the_loader_survives_the_loss_of_all_its_processes():
    family = Family()
    with fl.Loader(numbers(200).map(lambda x: x), 2, workers=2) as loader:
        batches = iter(loader)
        first, old = next(batches), family.all()
        family.fork_servers()[0].kill()
        assert rows([first, *batches]) == list(range(200))
        eventually(lambda: not alive(old))


def test_a_stopped_fork_server_is_replaced_when_a_worker_dies():
    family = Family()
    with fl.Loader(numbers(200).map(lambda x: x), 2, workers=1, timeout=1) as loader:
        batches = iter(loader)
        first, old = next(batches), family.all()
        eventually(lambda: old[0].status() == psutil.STATUS_SLEEPING)
        family.fork_servers()[0].suspend()
        family.workers()[0].kill()
        assert rows([first, *batches]) == list(range(200))
        eventually(lambda: not alive(old))


@pytest.mark.parametrize(
    ("death", "words"),
    [
        (lambda: os._exit(3), "exited with status 3"),
        (lambda: sys.exit(0), "exited with status 0"),
        (lambda: (faulthandler.disable(), ctypes.string_at(0)), "SIGSEGV"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
    ],
    ids=["os._exit", "sys.exit", "segfault", "kill"],
)
def test_a_sample_that_always_kills_its_worker_is_named_and_never_replaced(death, words):
    with fl.Loader(at_seven(death), 4, workers=2, on_error="replace") as loader:
        batches = iter(loader)
        assert next(batches).tolist() == [0, 1, 2, 3]
        with pytest.raises(fl.WorkerError, match=rf"sample 7\b.*transform `act`.*{words}"):
            next(batches)


def test_a_killer_in_a_batched_transform_is_named_after_three_deaths(tmp_path):
    log = tmp_path / "deaths"

    class Batched:
        def apply(self, samples, keys):
            if 7 in samples:
                with log.open("a") as file:
                    file.write("x")
                os._exit(1)
            return samples

    loader = fl.Loader(numbers(400).map(Batched()), 4, workers=1)
    with loader, pytest.raises(fl.WorkerError, match=r"sample 7\b.*Batched"):
        list(loader)
    assert log.read_text() == "xxx"


@pytest.mark.parametrize("backend", ["process", "thread"])
@pytest.mark.parametrize("batched", [False, True])
def test_a_sample_that_hangs_is_named(backend, batched, tmp_path):
    release = tmp_path / "release"

    def hang(x):
        while x == 7 and not release.exists():
            time.sleep(0.02)
        return x

    class Batched:
        def apply(self, samples, keys):
            return [hang(x) for x in samples]

    data, family = numbers().map(Batched() if batched else hang), Family()
    with fl.Loader(data, 4, workers=2, backend=backend, timeout=0.5, on_error="replace") as loader:
        with pytest.raises(fl.WorkerError, match=r"sample 7\b.*timed out after 0.5 s"):
            list(loader)
        release.touch()
    eventually(lambda: not family.all(), 5)


@pytest.mark.parametrize("backend", ["process", "thread"])
def test_the_timeout_is_for_a_sample_and_not_for_a_batch_or_an_idle_worker(backend):
    data = numbers(24).map(lambda x: time.sleep(0.05) or x)
    with fl.Loader(data, 12, workers=2, backend=backend, timeout=0.5) as loader:
        assert rows(loader) == list(range(24))


def test_the_timeout_is_not_for_a_worker_that_is_slow_to_start():
    class SlowToFork:
        def __call__(self, x):
            return x

        def __getstate__(self):
            return 1

        def __setstate__(self, state):
            os.register_at_fork(after_in_child=lambda: time.sleep(0.8))

    with fl.Loader(numbers(4).map(SlowToFork()), 4, workers=1, timeout=0.5) as loader:
        assert rows(loader) == [0, 1, 2, 3]


def test_a_stopped_worker_is_replaced():
    family = Family()
    with fl.Loader(numbers(40).map(lambda x: x), 2, workers=1, timeout=0.5, prefetch=1) as loader:
        batches = iter(loader)
        first, (worker,) = next(batches), family.workers()
        eventually(lambda: worker.status() == psutil.STATUS_SLEEPING)
        time.sleep(0.2)
        worker.suspend()
        assert rows([first, *batches]) == list(range(40))


@pytest.mark.parametrize("backend", ["process", "thread"])
def test_an_exception_keeps_its_type_attributes_traceback_and_cause(backend):
    class Awkward(OSError):
        def __init__(self, *, code):
            super().__init__(2, "no luck")
            self.code, self.lock = code, threading.Lock()

    def fail():
        try:
            {}["key"]
        except KeyError as error:
            raise Awkward(code=42) from error

    loader = fl.Loader(at_seven(fail), 4, workers=1, backend=backend)
    with loader, pytest.raises(fl.SampleError, match=r"sample 7\b") as caught:
        list(loader)
    cause = caught.value.__cause__
    assert (caught.value.id, type(cause), cause.code, cause.errno) == (7, Awkward, 42, 2)
    assert isinstance(cause.__cause__, KeyError)
    assert traceback.extract_tb(cause.__traceback__)[-1].line == "raise Awkward(code=42) from error"
    assert '{}["key"]' in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        ("process", StopIteration),
        ("process", GeneratorExit),
        ("thread", StopIteration),
        ("thread", SystemExit),
        ("thread", IndexError),
    ],
)
def test_a_failure_never_looks_like_the_end_of_the_data(backend, kind):
    def fail():
        raise kind

    def collate(samples):
        return fail() if 7 in samples else samples

    for data, options in [(at_seven(fail), {}), (numbers(), {"collate": collate})]:
        with fl.Loader(data, 4, workers=1, backend=backend, **options) as loader, pytest.raises(fl.FeedlineError):
            list(loader)


def test_an_iterator_that_raised_loses_nothing(tmp_path):
    mended = tmp_path / "mended"
    with fl.Loader(at_seven(lambda: mended.exists() or os._exit(1)), 4, workers=2) as loader:
        batches = iter(loader)
        first = next(batches)
        for _ in range(2):
            with pytest.raises(fl.WorkerError):
                next(batches)
        state = loader.state_dict()
        mended.touch()
        loader.load_state_dict(state)
        assert rows([first, *loader]) == list(range(24))


@pytest.mark.parametrize("backend", ["process", "thread"])
def test_worker_init_runs_in_each_worker_before_its_samples(backend, tmp_path):
    def init(index):
        (tmp_path / f"{index} {os.getpid()}-{threading.get_ident()}").touch()

    data = numbers().map(lambda x: len(list(tmp_path.glob(f"* {os.getpid()}-{threading.get_ident()}"))))
    with fl.Loader(data, 2, workers=3, backend=backend, worker_init=init) as loader:
        assert set(rows(loader)) == {1}
        eventually(lambda: sorted(path.name[0] for path in tmp_path.iterdir()) == ["0", "1", "2"])


@pytest.mark.parametrize(
    ("options", "init", "words"),
    [
        ({"workers": 0}, lambda index: 1 / 0, "worker_init failed.*ZeroDivisionError"),
        ({"backend": "thread"}, lambda index: 1 / 0, "worker_init failed.*ZeroDivisionError"),
        ({"backend": "process"}, lambda index: 1 / 0, "worker_init failed.*ZeroDivisionError"),
        ({"backend": "process"}, lambda index: os._exit(9), "while starting.*status 9"),
        ({"backend": "process", "timeout": 0.2}, lambda index: time.sleep(60), "worker_init timed out"),
        ({"backend": "thread", "timeout": 0.1}, lambda index: time.sleep(1), "worker_init timed out"),
    ],
)
def test_a_bad_worker_init_is_reported(options, init, words):
    loader = fl.Loader(numbers(), 4, worker_init=init, **{"workers": 1, **options})
    with loader, pytest.raises(fl.WorkerError, match=words):
        list(itertools.islice(loader, 2))
