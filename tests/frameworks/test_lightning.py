import importlib.util
import warnings

import numpy as np
import pytest

import feedline as fl
from tests.frameworks.launch import JOBS, free_port, joined, reports, run

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs lightning"),
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    run(JOBS / "lightning_fit.py", folder, MASTER_PORT=str(free_port()))
    return reports(folder, 2)


def epochs():
    loader = fl.Loader(fl.from_sequence(np.arange(20)).shuffle(), 4, workers=0)
    return [[batch.tolist() for batch in loader] for _ in range(3)]


def seen(ranks, name, resumed=None):
    return joined((rank[name] if resumed is None else rank[name]["resumed"][resumed])["seen"] for rank in ranks)


def test_two_ranks_share_each_global_batch_and_nothing_is_sharded_twice(ranks):
    assert [rank["every_step"]["length"] for rank in ranks] == [5, 5]
    assert seen(ranks, "every_step") == [batch for epoch in epochs() for batch in epoch]


def test_limit_train_batches_takes_the_start_of_each_epoch(ranks):
    assert seen(ranks, "limited") == [batch for epoch in epochs() for batch in epoch[:3]]


def test_endless_data_runs_on_across_epochs(ranks):
    assert seen(ranks, "endless") == [batch for epoch in epochs() for batch in epoch][:9]


@pytest.mark.parametrize(
    "name",
    [
        "every_step",
        "epoch_end",
        "no_validation",
        "validation_end",
        "mid_epoch_validation",
        "max_steps",
        "limited",
        "endless",
        "endless_max_steps",
        "endless_max_steps_no_validation",
    ],
)
def test_a_resume_sees_exactly_the_remaining_samples(ranks, name):
    assert ranks[0][name]["resumed"]
    for step in ranks[0][name]["resumed"]:
        assert seen(ranks, name, step) == seen(ranks, name)[int(step) :], step


def test_the_empty_epoch_that_lightning_counts_after_some_resumes_leaves_the_next_ones_whole(ranks):
    batches = seen(ranks, "max_steps_epoch_end", "5")
    for epoch in (batches[:5], batches[5:]):
        assert sorted(row for batch in epoch for row in batch) == list(range(20))


def test_a_resume_under_gradient_accumulation_sees_exactly_the_remaining_samples(ranks):
    for step, batches in {"1": 2, "3": 5, "4": 7}.items():
        assert seen(ranks, "accumulated", step) == seen(ranks, "accumulated")[batches:], step


@pytest.mark.parametrize(("name", "count"), [("every_step", 3), ("mid_epoch_validation", 6)])
def test_each_validation_after_the_sanity_check_counts_every_sample_once(ranks, name, count):
    sanity, *full = (joined(run) for run in zip(*(rank[name]["validations"] for rank in ranks), strict=True))
    assert sanity == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert full == [[*sanity, [8, 9, 10, 11], [12]]] * count


def warnings_of_fit(loader, **options):
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            return (self.scale * batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    trainer = lightning.Trainer(accelerator="cpu", logger=False, **options)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        trainer.fit(Model(), loader)
    return " ".join(str(warning.message) for warning in shown)


@pytest.mark.parametrize("steps_per_epoch", [None, 5])
def test_a_checkpoint_that_would_lose_a_batch_gets_a_warning(steps_per_epoch, tmp_path):
    loader = fl.Loader(
        fl.from_sequence(range(9)).repeat(), 2, output="torch", workers=0, steps_per_epoch=steps_per_epoch
    )
    shown = warnings_of_fit(loader, max_steps=3, default_root_dir=tmp_path)
    assert ("one batch ahead" in shown) == (steps_per_epoch is None)


def test_an_epoch_that_stops_at_the_length_of_the_first_gets_a_warning(tmp_path):
    data = fl.from_sequence(range(4)).measure([1, 1, 2, 2]).order(lambda epoch, *_: [0, 2, 1, 3] if epoch else range(4))
    loader = fl.Loader(data, batch_tokens=2, output="torch", workers=0)
    assert "epoch 1 stopped after the 3 steps" in warnings_of_fit(loader, max_epochs=3, default_root_dir=tmp_path)


def test_lightnings_ranks_divide_the_cpus(ranks):
    alone = fl.Loader(range(8), 4).report().workers
    assert [rank["epoch_end"]["workers"] for rank in ranks] == [max(1, alone // 2)] * 2


def test_tensor_parallel_peers_get_the_same_rows_or_an_error(ranks):
    for rank in ranks:
        refusal, rows = rank["tensor_parallel"]
        assert 'split_by="data_parallel"' in refusal and rows == [[0, 1, 2, 3], [4, 5, 6, 7]]
