import numpy as np
import pytest

import feedline as fl
from tests.frameworks.launch import JOBS, joined, reports, torchrun


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.heavy
def test_a_run_stopped_on_two_ranks_and_resumed_on_three_reaches_the_unbroken_weights(torch, tmp_path):
    from tests.frameworks.jobs import ddp

    model = ddp.make_model()
    start = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    with ddp.make_loader() as loader:
        unbroken = ddp.train(model, loader, 1)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    assert len(unbroken) == 15 and not np.allclose(weights, start, atol=0.05)

    torchrun(2, JOBS / "ddp.py", tmp_path, 7)
    before = reports(tmp_path, 2)
    assert joined(rank["seen"] for rank in before) == unbroken[:7]
    assert before[0]["state"] == before[1]["state"]

    torchrun(3, JOBS / "ddp.py", tmp_path)
    after = reports(tmp_path, 3)
    assert joined(rank["seen"] for rank in after) == unbroken[7:]
    for rank in after:
        np.testing.assert_allclose(rank["weights"], weights, atol=1e-5)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_carries_a_mix_whose_sources_changed(torch, tmp_path):
    import torch.distributed.checkpoint as dcp

    def make(*names):
        parts = {name: fl.from_sequence([f"{name}{i}" for i in range(10)]).shuffle() for name in names}
        return fl.Loader(fl.mix(parts, weights=dict.fromkeys(names, 1)), 4, workers=0)

    saved = make("web", "code")
    saved.skip(3)
    dcp.save({"loader": saved}, checkpoint_id=tmp_path)
    loaded, direct = make("web", "books"), make("web", "books")
    dcp.load({"loader": loaded}, checkpoint_id=tmp_path)
    direct.load_state_dict(saved.state_dict())
    assert loaded.state_dict() == direct.state_dict()
    assert next(iter(loaded)) == next(iter(direct)) != next(iter(make("web", "books")))


@pytest.mark.heavy
def test_tensor_parallel_peers_on_a_device_mesh_get_the_same_bytes(torch, tmp_path):
    from tests.frameworks.jobs import device_mesh

    whole = device_mesh.load(rank=0, world_size=1)
    torchrun(4, JOBS / "device_mesh.py", tmp_path)
    ranks = reports(tmp_path, 4)

    def across(run, field, *which):
        return joined(ranks[rank][run][field] for rank in which)

    for run in ("default", "submesh"):
        assert ranks[0][run] == ranks[1][run] and ranks[2][run] == ranks[3][run]
        assert across(run, "ids", 0, 2) == whole["ids"]
        assert ["".join(step) for step in across(run, "noise", 0, 2)] == whole["noise"]
    assert ranks[0]["tp_first"] == ranks[2]["tp_first"] == ranks[0]["default"]
    assert ranks[1]["tp_first"] == ranks[3]["tp_first"] == ranks[2]["default"]
    assert across("both", "ids", 0, 1, 2, 3) == across("by_field", "ids", 0, 1, 2, 3) == whole["ids"]
    for rank in ranks:
        assert rank["by_field"]["noise"] == rank["default"]["noise"]
        assert rank["default"]["state"] == whole["state"]
        for run in ("default", "both"):
            assert rank[run]["read"] == sorted(row for batch in rank[run]["ids"] for row in batch)
