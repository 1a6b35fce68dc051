import json
import sys

import pytest

from feedline.cli._main import main
from tests.workers.helpers import despite_load

RECIPE = """
import time
import feedline as fl

def augment(x):
    time.sleep(0.005)
    return x

def make(): return fl.Loader(fl.from_sequence(range(8)).map(augment), 4, workers=1)
def inline(): return print("chatter") or fl.Loader(range(8), 4, workers=0)
def noisy(): return fl.Loader(fl.from_sequence(range(8)).map(lambda x: print(x) or x), 4, workers=1)
def number(): return 3
def needy(path): pass
"""


@pytest.fixture(autouse=True)
def recipe(tmp_path, monkeypatch):
    (tmp_path / "profiled.py").write_text(RECIPE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("profiled", "__profiled__"):
        sys.modules.pop(name, None)


def test_it_names_the_slow_stage_and_saves_a_trace(capsys, tmp_path):
    assert main(["profile", "profiled:make", "--seconds", "0.2", "--trace", "trace.json"]) == 0
    assert "transform `augment` takes" in capsys.readouterr().out
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_it_takes_a_file_runs_over_epochs_and_prints_json(capsys):
    def check():
        assert main(["profile", "profiled.py:inline", "--batches", "5", "--step-ms", "50", "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert (report["batches"], report["bottleneck"]) == (5, "training step")

    despite_load(check)


@pytest.mark.parametrize("name", ["random.py", "train.v2.py"])
def test_a_script_of_any_name_may_parse_its_arguments_and_print_in_workers(name, capfd, tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / name).write_text("import argparse; argparse.ArgumentParser().parse_args()" + RECIPE)
    assert main(["profile", f"scripts/{name}:noisy", "--batches", "2", "--json"]) == 0
    out, err = capfd.readouterr()
    assert json.loads(out)["batches"] == 2
    assert "7\n" in err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["profiled"], "write MODULE:FUNCTION"),
        (["absent.module:make"], "no module 'absent.module'"),
        (["./profiled:make"], "no module's name"),
        (["absent.py:make"], "absent.py does not exist"),
        (["profiled:absent"], "no function 'absent'"),
        (["profiled:needy"], "must work without arguments"),
        (["profiled:number"], "must return a feedline.Loader"),
        (["profiled:make", "--batches", "0"], "--batches is 0"),
        (["profiled:make", "--seconds", "nan"], "--seconds is nan"),
        (["profiled:make", "--trace", "absent/trace.json"], "cannot write a trace"),
    ],
)
def test_bad_arguments_get_one_clear_line(arguments, words, capsys):
    assert main(["profile", *arguments]) == 2
    assert words in capsys.readouterr().err
