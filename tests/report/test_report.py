import json
import random
import re
import time

import numpy as np
import pytest

import feedline as fl
from tests.workers.helpers import despite_load


def report_with_delay_in(place, **options):
    def pause(here, seconds=0.01):
        if place == here:
            time.sleep(seconds)

    class Source:
        def __len__(self):
            return 48

        def __getitem__(self, i):
            pause("reading")
            return i

    def resize(x):
        return x

    def augment(x):
        pause("transform `augment`")
        return x

    def collate(samples):
        pause("collation", 0.04)
        return np.array(samples)

    data = fl.from_sequence(Source()).map(resize).map(augment)
    with fl.Loader(data, 4, collate=collate, **options) as loader:
        for _ in loader:
            time.sleep(0.05 if place == "training step" else 0.004)
        return loader.report()


@pytest.mark.parametrize("place", ["reading", "transform `augment`", "collation", "training step"])
@pytest.mark.parametrize(
    "options", [{"workers": 2, "backend": "process"}, {"workers": 2, "backend": "thread"}, {"workers": 0}], ids=str
)
def test_the_report_names_the_stage_that_was_slowed(place, options):
    def check():
        report = report_with_delay_in(place, **options)
        assert report.bottleneck == place
        assert place in report.verdict
        if place != "training step":
            assert max(report.stages, key=lambda stage: stage.share).name == place
            needed = re.search(r"about (\d+) workers would keep up", report.verdict)
            assert needed and int(needed[1]) > options["workers"]

    despite_load(check)


def test_the_slowest_samples_are_named():
    def check():
        data = fl.from_sequence(range(40)).shuffle().map(lambda x: time.sleep({7: 0.2, 30: 0.1}.get(x, 0)) or x)
        slowest = report_of(data).slowest
        assert [slow.sample for slow in slowest[:2]] == ["sample 7", "sample 30"]
        assert slowest[0].seconds >= 0.2

    despite_load(check)


def report_of(data):
    with fl.Loader(data, 1, workers=0, collate=list) as loader:
        list(loader)
        return loader.report()


class Sleepy:
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 3

    def __getitem__(self, i):
        return time.sleep(self.seconds) or i


def test_stages_with_one_label_get_names_of_their_own():
    def names(data):
        return sorted(stage.name for stage in report_of(data).stages if stage.name != "collation")

    a, b, same = fl.from_sequence([1, 2]), fl.from_sequence([3, 4]), lambda x: x
    first, second = "transform `<lambda>` #1", "transform `<lambda>` #2"
    assert names(a.select([0]).map(same).map(same)) == ["reading", first, second]
    assert names(fl.zip(x=a.map(same), y=a.map(same)).map(same)) == ["reading", f"{first} (x)", f"{first} (y)", second]
    nested = fl.concat([fl.zip(lq=a, gt=b), a])
    assert names(nested) == ["reading (part 1 / gt)", "reading (part 1 / lq, part 2)"]
    assert names(fl.concat([fl.from_sequence([i]) for i in range(20)])) == ["reading"]


def test_the_verdict_names_the_slow_branch_or_else_the_step_that_all_share():
    def check():
        report = report_of(fl.zip(lq=fl.from_sequence(Sleepy(0)), gt=fl.from_sequence(Sleepy(0.02))))
        assert report.bottleneck == report.slowest[0].stage == "reading (gt)"
        assert "reading (gt) takes" in report.verdict
        sources = {name: fl.from_sequence(Sleepy(0.01)) for name in "abcd"}
        assert report_of(fl.zip(**sources).map(lambda x: time.sleep(0.02))).bottleneck == "reading"

    despite_load(check)


def test_time_between_loops_is_no_training_step():
    with fl.Loader(range(8), 4, workers=0) as loader:
        list(loader)
        time.sleep(0.3)
        list(loader)
        assert loader.report().step_seconds < 0.3


def test_a_report_before_any_batch_says_so():
    report = fl.Loader(range(8), 4).report()
    assert (report.batches, report.bottleneck) == (0, None)
    assert "too few batches" in str(report)


def test_the_report_is_a_table_a_dict_and_a_trace(tmp_path):
    report = report_with_delay_in("reading", workers=2, backend="thread")
    assert re.search(r"^reading +\d+\.\d% +\d+\.\d ms", str(report), re.MULTILINE)
    figures = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (figures["batches"], figures["workers"], figures["backend"]) == (12, 2, "thread")
    assert [stage["name"] for stage in figures["stages"]][:1] == ["reading"]
    assert 0 < figures["cpu_seconds_per_sample"] < 0.01 <= figures["stages"][0]["seconds_per_sample"]
    assert 0 <= figures["queue_fill"] <= 1

    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["args"]["name"] for event in events if event["ph"] == "M"} == {"trainer", "worker 0", "worker 1"}
    spans = [event for event in events if event["ph"] == "X"]
    assert {"wait", "training step", "batch", "reading", "collation"} <= {span["name"] for span in spans}
    assert_nested(spans)


def test_spans_of_a_trace_nest_even_if_the_clock_is_set_back(tmp_path, monkeypatch):
    chance, now = random.Random(0), time.time
    monkeypatch.setattr(time, "time", lambda: now() - chance.random() / 1000)
    report_of(fl.from_sequence(range(100)).map(lambda x: x)).save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert_nested([event for event in events if event["ph"] == "X"])


def assert_nested(spans):
    assert min(span["dur"] for span in spans) >= 0
    for a in spans:  # Perfetto drops spans of one track that overlap without nesting
        for b in spans:
            assert not (a["tid"] == b["tid"] and a["ts"] < b["ts"] < a["ts"] + a["dur"] < b["ts"] + b["dur"])
