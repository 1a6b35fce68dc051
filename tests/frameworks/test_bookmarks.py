"""A stream's bookmarks reach rank 0 through the framework's key-value store."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import streams
from tests.frameworks.jobs import stream_pairs, stream_rank
from tests.frameworks.launch import JOBS, free_port, joined, reports, run, torchrun
from tests.streams import documents, write
from tests.support import take

pytestmark = pytest.mark.heavy
STEPS = 150  # which take about 9,000 documents


@pytest.fixture
def unbroken(tmp_path):
    write(tmp_path / "data", "jsonl", documents(4000), 8)
    return [batch["tokens"].tolist() for batch in take(stream_rank.make_loader(tmp_path), STEPS + 2)]


def test_rank_0s_state_from_four_ranks_resumes_on_three_without_counting_again(unbroken, tmp_path):
    pytest.importorskip("torch")
    torchrun(4, JOBS / "stream_rank.py", tmp_path, STEPS)
    assert joined(rank["rows"] for rank in reports(tmp_path, 4)) == unbroken[:STEPS]
    torchrun(3, JOBS / "stream_rank.py", tmp_path, 2)
    after = reports(tmp_path, 3)
    assert joined(rank["rows"] for rank in after) == unbroken[STEPS:]
    assert max(rank["tokenised"] for rank in after) < 2000


def test_one_jax_hosts_state_has_the_bookmarks_of_both(unbroken, tmp_path):
    pytest.importorskip("jax")
    arguments = JOBS / "stream_rank.py", tmp_path, STEPS, f"127.0.0.1:{free_port()}"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda host: run(*arguments, host, XLA_FLAGS=""), range(2)))
    resumed = stream_rank.make_loader(tmp_path)
    resumed.load_state_dict(json.loads((tmp_path / "state.json").read_text()))
    stream_rank.seen.clear()
    assert next(iter(resumed))["tokens"].tolist() == unbroken[STEPS]
    assert len(stream_rank.seen) < 4000


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_streams_that_look_alike_never_take_each_others_bookmarks(tmp_path):
    pytest.importorskip("torch")
    write(tmp_path / "train", "jsonl", documents(2000), 4)
    write(tmp_path / "val", "jsonl", documents(200), 4)
    torchrun(2, JOBS / "stream_pairs.py", tmp_path)
    states = json.loads((tmp_path / "states.json").read_text())
    for data, state in zip(stream_pairs.make_datasets(tmp_path), states, strict=True):
        assert len(state["bookmarks"][0][2]) == 4
        assert streams.run(data, 8, 1, 2, state)[0] == streams.run(data, 8, 1, 72)[0][-16:]
