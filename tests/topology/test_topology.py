import collections

import numpy as np
import pytest

import feedline as fl
from tests.support import epoch, loader, numbers, take

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("variables", "rows"),
    [
        ("", [0, 1, 2, 3]),
        ("RANK=1 WORLD_SIZE=2", [2, 3]),
        ("PADDLE_TRAINER_ID=1 PADDLE_TRAINERS_NUM=4", [1]),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4", [3]),
        ("PMI_RANK=0 PMI_SIZE=2", [0, 1]),
        ("SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_NTASKS=4", [2, 3]),
        ("SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_NTASKS=4", [0, 1, 2, 3]),
        ("SLURM_JOB_ID=9 SLURM_STEP_ID=4294967290 SLURM_PROCID=0 SLURM_NTASKS=4", [0, 1, 2, 3]),
        ("SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=2 RANK=2 WORLD_SIZE=4", [2]),
    ],
)
def test_the_launcher_is_detected_when_the_loop_starts(variables, rows, monkeypatch):
    source = loader(range(4), 4)
    assert len(source) == 1
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert epoch(source) == [rows]


def test_variables_that_name_no_rank_are_an_error(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(fl.ConfigError, match="RANK=2 and WORLD_SIZE=2"):
        epoch(loader(range(4), 4))


def test_peers_on_other_axes_get_the_same_bytes():
    data = numbers(8).shuffle().random_map(lambda value, rng: value + rng.random())
    got = [epoch(loader(data, 4, mesh=fl.Mesh({"pp": 2, "dp": 2, "tp": 2}, rank=rank))) for rank in range(8)]
    assert got[0] == got[1] == got[4] == got[5] != got[2] == got[3] == got[6] == got[7]
    assert [a + b for a, b in zip(got[0], got[2], strict=True)] == epoch(loader(data, 4))


@pytest.mark.parametrize(
    ("split_by", "rows"),
    [
        (None, [4, 5]),
        ("tp", [4, 5, 6, 7]),
        (("tp", "dp_shard"), [4, 5]),
        (("dp_replicate", "dp_shard", "tp"), [5]),
        ((), list(range(8))),
    ],
)
def test_split_by_names_the_axes_that_split_rows(split_by, rows):
    mesh = fl.Mesh({"dp_replicate": 2, "dp_shard": 2, "tp": 2}, rank=5)
    assert epoch(loader(range(8), 8, mesh=mesh, split_by=split_by)) == [rows]


def by_field(data, rank, batch=8, **options):
    mesh = fl.Mesh({"dp": 2, "tp": 2}, rank=rank)
    return loader(data, batch, mesh=mesh, split_by={"image": ("dp", "tp"), "prompt": ()}, **options)


def fields(count):
    return fl.from_arrays(image=np.arange(count), prompt=np.arange(count), label=np.arange(count))


def listed(batch):
    return {name: np.asarray(values).tolist() for name, values in batch.items()}


@pytest.mark.parametrize(
    "options",
    [{}, {"on_error": "replace"}, {"collate": lambda rows: {name: [row[name] for row in rows] for name in rows[0]}}],
)
def test_each_field_keeps_its_own_rows(options):
    (batch, info), (tail, _) = by_field(fields(10), 3, with_info=True, **options)
    assert listed(batch) == {"image": [6, 7], "prompt": list(range(8)), "label": [4, 5, 6, 7]}
    assert info.ids.tolist() == [4, 5, 6, 7]
    assert listed(tail) == {"image": [], "prompt": [8, 9], "label": [9]}


def test_a_micro_batchs_fields_belong_together():
    first, _ = by_field(fields(8), 2, accumulate=2)
    assert listed(first) == {"image": [4], "prompt": [0, 1, 4, 5], "label": [4, 5]}


def test_a_rank_reads_and_decodes_only_what_it_keeps():
    calls = collections.defaultdict(list)

    def noted(name):
        return lambda value: calls[name].append(value) or value

    list(by_field(fields(8).map(noted("decode"), field="image"), 1))
    pairs = numbers(8).map(noted("read")).map(lambda value: (value, -value))
    [(left, right)] = loader(pairs, 8, mesh=fl.Mesh({"dp": 1, "tp": 4}, rank=1), split_by={0: "tp", 1: "tp"})
    assert (left.tolist(), right.tolist(), calls) == ([2, 3], [-2, -3], {"decode": [2, 3], "read": [2, 3]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"mesh": fl.Mesh({"tp": 2}, rank=0)}, "no data axis.*split_by="),
        (lambda: {"mesh": fl.Mesh({"dp": 2}, rank=2)}, "use 0 to 1"),
        (lambda: {"mesh": fl.Mesh({"dp": 2})}, "2 ranks, but the job has 1"),
        (lambda: {"mesh": fl.Mesh({"dp": 2}, rank=0), "split_by": "cp"}, r"'cp', but the mesh's axes are \['dp'\]"),
        (lambda: {"mesh": fl.Mesh({"dp": 2}, rank=0), "rank": 0, "world_size": 2}, "not both"),
        (lambda: {"split_by": {"imag": ()}}, r"'imag', but the fields are \['image'"),
    ],
)
def test_a_topology_that_cannot_work_is_refused(options, message):
    with pytest.raises(fl.ConfigError, match=message):
        take(loader(fields(8), 4, **options()), 1)
