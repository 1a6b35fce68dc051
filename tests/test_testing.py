import itertools

import pytest

import feedline as fl
from tests.support import numbers

DATA = numbers(14).shuffle()


@pytest.mark.parametrize(
    "make",
    [
        lambda: fl.Loader(DATA, 4),
        lambda rank, world_size: fl.Loader(DATA, 12 // world_size, rank=rank, world_size=world_size),
        lambda **topology: fl.Loader(DATA, global_batch_size=2, **topology),
    ],
)
def test_a_sound_loader_passes_and_every_topology_is_tried(make):
    made = []

    def counted(*arguments, **topology):
        made.append(make(*arguments, **topology))
        return made[-1]

    counted.__wrapped__ = make
    fl.testing.check_loader(counted)
    assert len(made) > 6


class Forgetful(fl.Loader):
    def load_state_dict(self, state):
        self.set_epoch(state["epoch"])


class Miscounts(fl.Loader):
    def __len__(self):
        return super().__len__() + 1


class Stutters(fl.Loader):
    def __iter__(self):
        for batch, info in super().__iter__():
            info.ids[:] = 0
            yield batch, info


def stateful(**topology):
    counter = itertools.count()
    return fl.Loader(DATA.map(lambda _: next(counter)), global_batch_size=4, backend="thread", **topology)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (stateful, "same rows.*other bytes for sample"),
        (lambda **topology: fl.Loader(DATA, global_batch_size=4, seed=topology["rank"], **topology), "states differ"),
        (lambda **_: fl.Loader(DATA, global_batch_size=4), "same rows: with 2 ranks"),
        (lambda: Forgetful(DATA, 4), "resume: after step 0"),
        (lambda: Miscounts(DATA, 4), r"len\(loader\) is 5, but epoch 0 had 4"),
        (lambda: Stutters(DATA, 4), "each once"),
    ],
)
def test_a_broken_guarantee_is_named(make, message):
    with pytest.raises(AssertionError, match=message):
        fl.testing.check_loader(make)


class Ragged:
    lengths = (9, 1, 2, 3, 4)

    def __len__(self):
        return 5

    def read(self, ids):
        return ids.tolist()


@pytest.mark.parametrize(
    "make",
    [
        lambda: fl.Loader(DATA, 7, mesh=fl.Mesh({"dp": 2, "tp": 2}, rank=3), split_by="dp"),
        lambda: fl.Loader(fl.Dataset(Ragged()), global_batch_tokens=9, tail="pad", with_info=True, backend="thread"),
        lambda: fl.Loader(fl.mix({"a": fl.Dataset(Ragged()).shuffle()}), global_batch_tokens=20, backend="thread"),
    ],
    ids=["mesh", "filler under a budget", "mix under a budget"],
)
def test_meshes_and_token_budgets_raise_no_false_alarm(make):
    fl.testing.check_loader(make, max_steps=13)
