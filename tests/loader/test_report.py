import json
import re
import time

import numpy as np
import pytest

import feedline as fl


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
    report = report_with_delay_in(place, **options)
    assert report.bottleneck == place
    assert place in report.verdict
    if place != "training step":
        assert max(report.stages, key=lambda stage: stage.share).name == place
        assert int(re.search(r"about (\d+) workers would keep up", report.verdict)[1]) > options["workers"]


def test_the_slowest_samples_are_named():
    data = fl.from_sequence(range(40)).shuffle().map(lambda x: time.sleep({7: 0.2, 30: 0.1}.get(x, 0)) or x)
    with fl.Loader(data, 1, workers=0) as loader:
        list(loader)
        slowest = loader.report().slowest
    assert [slow.sample for slow in slowest[:2]] == ["sample 7", "sample 30"]
    assert slowest[0].seconds >= 0.2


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
    for a in spans:  # Perfetto drops spans of one track that overlap without nesting
        for b in spans:
            assert not (a["tid"] == b["tid"] and a["ts"] < b["ts"] < a["ts"] + a["dur"] < b["ts"] + b["dur"])
