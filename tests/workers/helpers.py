"""Watching the processes that a loader starts."""

import contextlib
import multiprocessing
import subprocess
import sys
import textwrap
import time

import psutil


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def despite_load(check):
    """For a check of measured times, which a busy machine can spoil now and then. A fault fails every try."""
    for _ in range(4):
        with contextlib.suppress(AssertionError):
            return check()
    return check()


def alive(processes):
    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if running(process)]


class Family:
    """The descendants that this process has gained since the object was made."""

    def __init__(self):
        self._before = set(psutil.Process().children())

    def fork_servers(self):
        return alive(set(psutil.Process().children()) - self._before)

    def workers(self):
        return alive(worker for server in self.fork_servers() for worker in server.children())

    def all(self):
        return self.fork_servers() + self.workers()


@contextlib.contextmanager
def script(folder, code, **options):
    """Runs `code` as a program with no `__main__` guard."""
    path = folder / "train.py"
    path.write_text(textwrap.dedent(code))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-u", path], cwd=folder, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(folder, code, **options):
    with script(folder, code, **options) as process:
        out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    return out.strip()


def in_forked_child(action):
    """What `action` returns or raises in a fork of this process, as text."""
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()

    def report():
        try:
            theirs.send(repr(action()))
        except Exception as error:
            theirs.send(f"{type(error).__name__}: {error}")

    child = fork.Process(target=report)
    child.start()
    try:
        assert ours.poll(60), "the child hangs"
        return ours.recv()
    finally:
        child.join(5)
        child.kill()
        child.join()
