import importlib.util
import warnings

import numpy as np
import pytest

import feedline as fl
from tests.frameworks.launch import JOBS, joined, reports, torchrun

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers"),
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    torchrun(2, JOBS / "trainer_fit.py", folder)
    return reports(folder, 2)


@pytest.fixture(scope="module")
def steps():
    loader = fl.Loader(fl.from_sequence(np.arange(40)).shuffle(), 8, workers=0)
    return [batch.tolist() for _ in range(2) for batch in loader]


def flat(batches):
    return [row for batch in batches for row in batch]


@pytest.mark.parametrize("name", ["loader", "dataset", "own", "endless"])
def test_two_ranks_share_each_global_batch_and_nothing_is_sharded_twice(ranks, steps, name):
    assert joined(rank[name]["seen"] for rank in ranks) == steps


@pytest.mark.parametrize("name", ["loader", "accumulated", "dataset", "own", "endless"])
def test_a_resume_sees_exactly_the_remaining_samples_and_reaches_the_same_weights(ranks, name):
    for rank in ranks:
        assert rank[name]["resumed"] and rank[name]["scale"] != 1
        for step, resumed in rank[name]["resumed"].items():
            assert flat(resumed["seen"]) == flat(rank[name]["seen"])[4 * int(step) :]
            assert resumed["scale"] == pytest.approx(rank[name]["scale"], abs=1e-7)


def test_a_resume_reads_no_batch_only_to_skip_it(ranks):
    for rank in ranks:
        resumed = rank["loader"]["resumed"]["7"]
        assert resumed["read"] == flat(resumed["seen"])


def test_a_resume_with_another_batch_size_repeats_and_skips_nothing(ranks, steps):
    assert flat(joined(rank["smaller_batch"]["seen"] for rank in ranks)) == flat(steps[3:])


def test_a_second_train_call_starts_the_data_again(ranks, steps):
    assert joined(rank["twice"] for rank in ranks) == steps[:2] * 2


def test_an_ordinary_dataset_goes_the_usual_way(ranks):
    assert sorted(flat(joined(rank["plain"]["seen"] for rank in ranks))) == list(range(16))


def test_a_checkpoint_without_a_fitting_state_is_refused_unless_skipping_is_waived(ranks, steps):
    for rank in ranks:
        assert "feedline_state.json is missing" in rank["no_state"]["error"]
        for name in ("no_state", "other_data"):
            assert rank[name]["error"].startswith("StateError") and "ignore_data_skip=True" in rank[name]["error"]
    assert joined(rank["afresh"]["seen"] for rank in ranks) == steps[:9]


def test_accumulation_that_disagrees_is_refused(ranks):
    assert "accumulate=2 but gradient_accumulation_steps=1" in ranks[0]["misaligned"]["error"]


@pytest.mark.parametrize("name", ["dataset", "uneven", "padded"])
def test_evaluation_counts_each_row_once(ranks, name):
    for rank in ranks:
        result = rank["evaluations"][name]
        assert result["calls"] == [[list(range(13)), [row % 2 for row in range(13)], True]]
        assert result["loss"] == pytest.approx(6)


def test_metrics_by_batch_are_told_of_the_last_one(ranks):
    rows, _, last = zip(*ranks[0]["by_batch"]["calls"], strict=True)
    assert flat(rows) == list(range(13)) and last == (False, False, True)


def test_predictions_come_in_the_order_of_the_data(ranks):
    assert ranks[0]["predicted"] == ranks[1]["predicted"] == list(range(13))


@pytest.mark.parametrize("axis", ["tp", "cp"])
def test_a_loader_that_gives_parallel_peers_different_rows_is_refused(ranks, axis):
    for rank in ranks:
        assert ['mesh=fl.Mesh({"dp": 1, "tp": 2})' in error for error in rank["peers"][axis]] == [True, True]


def test_a_loader_with_the_mesh_gives_parallel_peers_the_same_rows(ranks, steps):
    assert [rank["peers"]["mesh"] for rank in ranks] == [[steps[:1]] * 2] * 2


def test_the_mixin_is_refused_where_trainer_would_hide_it():
    from transformers import Trainer

    with pytest.raises(fl.ConfigError, match=r"class Late\(TrainerMixin, Trainer\)"):

        class Late(Trainer, fl.torch.TrainerMixin):
            pass


@pytest.mark.parametrize("as_loader", [False, True])
@pytest.mark.parametrize("renamed", [False, True])
def test_dropping_the_boundaries_of_packed_rows_gets_a_warning(as_loader, renamed, tmp_path):
    import torch
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, tokens, position_ids=None):
            return {"loss": super().forward(tokens.float()).sum()}

    data = fl.from_sequence([{"tokens": np.arange(3)}] * 8).measure(lambda row: 3).pack(6)
    if renamed:
        data = data.map(lambda row: {"position_ids" if name == "positions" else name: row[name] for name in row})
    arguments = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to="none", save_strategy="no")
    trainer = type("Ours", (fl.torch.TrainerMixin, Trainer), {})(
        Model(6, 1), arguments, train_dataset=fl.Loader(data, 2, workers=0) if as_loader else data
    )
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        trainer.train()
    assert any("segment_ids" in str(warning.message) for warning in shown) != renamed


def test_label_becomes_labels_with_pad_collate_when_all_columns_are_kept(tmp_path):
    import torch
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, tokens, labels):
            return {"loss": super().forward(tokens.float()).sum()}

    arguments = TrainingArguments(
        tmp_path, max_steps=1, use_cpu=True, report_to="none", save_strategy="no", remove_unused_columns=False
    )
    data = fl.from_sequence([{"tokens": [1, 2], "label": 1}] * 8)
    ours = type("Ours", (fl.torch.TrainerMixin, Trainer), {})
    assert ours(Model(4, 1), arguments, fl.pad_collate(length=4), data).train().global_step == 1
