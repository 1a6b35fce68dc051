"""`feedline.torch.prepare`, and Accelerate's own `prepare`, on real processes."""

import functools
import importlib.util
import json

import pytest

from tests.frameworks.launch import JOBS, reports, torchrun

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs accelerate"),
]

RESUMABLE = [
    "loader",
    "streamed file",
    "drop-in",
    "seedable",
    "sampler",
    "stream",
    "undispatched stream",
    "hugging face",
]


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    """Each process's report from a job of some size. The others resume from the checkpoints of the job of 2."""
    folder = tmp_path_factory.mktemp("accelerate")
    (folder / "rows.jsonl").write_text("".join(json.dumps({"n": n}) + "\n" for n in range(400)))

    @functools.cache
    def launch(ranks):
        torchrun(ranks, JOBS / "accelerate_loops.py", folder, FEEDLINE_CACHE=str(folder / "cache"))
        return reports(folder / f"on{ranks}", ranks)

    launch(2)
    return launch


def warned(outcome, words):
    return any(words in message for message in outcome["warnings"])


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", RESUMABLE)
def test_a_run_resumed_on_other_processes_sees_the_rest_and_reaches_the_same_weights(on, name, ranks):
    whole = on(2)[0]["train"][name]
    assert len(whole["steps"]) == 15
    if name != "streamed file":
        epochs = [sum(whole["steps"][start : start + 5], []) for start in (0, 5, 10)]  # noqa: RUF017
        assert all(sorted(epoch) == list(range(30)) for epoch in epochs)
        assert name == "hugging face" or epochs[0] != epochs[1] != epochs[2]
    for report in on(ranks):
        assert report["train"][name]["steps"] == whole["steps"][7:]
        assert report["train"][name]["weights"] == pytest.approx(whole["weights"], abs=1e-5)


@pytest.mark.parametrize("ranks", [1, 3])
def test_torchs_distributed_sampler_refuses_another_number_of_processes(on, ranks):
    for report in on(ranks):
        assert "use feedline.torch.DistributedSampler" in report["train"]["torch's sampler"]


def test_processes_that_read_shards_of_their_own_each_resume_theirs_and_only_as_many(on):
    assert [report["own_shards"] for report in on(2)] == [[[6, 7, 8], [9, 10, 11]], [[18, 19, 20], [21, 22, 23]]]
    assert all(report["own_shards"].startswith("StateError") for report in [*on(1), *on(3)])


def test_a_process_that_joins_at_a_resume_accumulates_in_step_with_the_others(on):
    assert [report["accumulation_phase"] for report in on(3)] == [[True, False, True]] * 3


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_gather_for_metrics_gives_21_samples_once_and_in_order(on, ranks):
    expected = {key: list(range(21)) for key in ("tensor", "nested", "text", "dict", "ragged")} | {"loss": [1.0] * 21}
    for report in on(ranks):
        assert len(report["metrics"]) == 26
        assert {name: found for name, found in report["metrics"].items() if found != expected} == {}


def test_rows_that_are_padded_to_one_length_are_gathered_once(on):
    assert [report["hazards"]["padded rows"] for report in on(2)] == [{"result": [*range(13)], "warnings": []}] * 2


@pytest.mark.parametrize("ranks", [2, 3])
def test_map_style_data_is_sharded_as_by_accelerate(on, ranks):
    assert [report["parity"] for report in on(ranks)] == [{"differing": [], "cases": {2: 168, 3: 84}[ranks]}] * ranks


def test_streams_are_sharded_as_by_accelerate(on):
    for report in on(2):
        for theirs, ours in report["stream_parity"]:
            assert ours == theirs and ours[0] != ours[1]


def test_gradients_sync_at_an_epochs_short_end(on):
    for report in on(2):
        assert report["syncs"] == dict.fromkeys(report["syncs"], [False, False, True, False, True] * 2)


def test_skip_first_batches_works_as_a_method_and_as_a_function(on):
    for report in on(2):
        skips = dict(report["skips"])
        theirs = [rows[:13] for rows in skips.pop("accelerate")]  # before 1.16, its gather then keeps the padding
        assert theirs == [list(range(8, 21))] * 2
        assert skips == dict.fromkeys(["loader", "drop-in", "stream"], theirs)


@pytest.mark.parametrize(
    "case", ["sampler", "torch's sampler", "torch's loader", "dispatched wrapper", "sharded wrapper", "our wrapper"]
)
def test_sharding_twice_gets_a_warning(on, case):
    outcomes = [report["hazards"][case] for report in on(2)]
    assert sum(len(batch) for outcome in outcomes for batch in outcome["result"]) == 8
    assert warned(outcomes[0], "sharded twice")


@pytest.mark.parametrize("case", ["own plain", "our sampler", "our unsharded wrapper", "split scheduler"])
def test_sharding_once_gives_all_samples_and_no_warning(on, case):
    outcomes = [report["hazards"][case] for report in on(2)]
    assert sorted(row for outcome in outcomes for batch in outcome["result"] for row in batch) == list(range(16))
    assert [outcome["warnings"] for outcome in outcomes] == [[], []]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("loader", "leaves a fl.Loader as it is"),
        ("original", "a copy that accelerator.prepare made"),
        ("scheduler", "advances a prepared scheduler 2 times"),
        ("measured", "makes an epoch of this loader 4 steps"),
        ("padded batches", "pad_across_processes(dim=0)"),
    ],
)
def test_what_accelerate_would_get_wrong_in_silence_gets_a_warning(on, case, words):
    assert all(warned(report["hazards"][case], words) for report in on(2))


@pytest.mark.parametrize(
    ("case", "words"),
    [("rank seeded", "another order"), ("foreign sampler", "of 4, but"), ("unlike shapes", "pad_across_processes")],
)
def test_processes_that_disagree_all_raise(on, case, words):
    assert all(words in report["hazards"][case]["result"] for report in on(2))


def test_tensor_parallel_peers_get_the_same_rows_and_count_them_once(on):
    for report in on(2):
        *fed, refused = report["peers"]
        assert fed == [[[rows, rows] for rows in ([0, 1], [2, 3], [4])]] * 3
        assert "need the same rows" in refused


def test_a_process_whose_uneven_epoch_was_over_resumes_with_no_batch(on):
    assert [report["uneven_end"] for report in on(2)] == [
        [[[8, 9]], [[0, 1], [4, 5], [8, 9]]],
        [[], [[2, 3], [6, 7]]],
    ]
