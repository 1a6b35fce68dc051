"""A trainer that forks in the middle of a loop."""

import pytest

import feedline as fl
from tests.support import epoch, numbers
from tests.workers.helpers import in_forked_child

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
BATCHES = [[row, row + 1] for row in range(0, 12, 2)]


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (numbers(12), {"workers": 1, "backend": "thread"}),
        (numbers(12), {"workers": 1, "backend": "process"}),
        (fl.from_iterable(lambda: iter(range(12))), {"workers": 0}),
    ],
    ids=["thread", "process", "stream"],
)
def test_a_child_cannot_go_on_with_its_parents_loop(data, options):
    with fl.Loader(data, 2, **options) as loader:
        batches = iter(loader)
        first = next(batches)
        for take in (batches.__next__, batches.poll):
            assert in_forked_child(take).startswith("WorkerError: this loop and its workers belong to the process")
        assert epoch([first, *batches]) == BATCHES


def test_a_child_can_look_at_a_batch_or_start_a_loop_of_its_own():
    with fl.Loader(numbers(12), 2, workers=1, backend="thread") as loader:
        next(iter(loader))
        assert in_forked_child(lambda: loader.batch_at(0, 1).tolist()) == "[2, 3]"
        assert in_forked_child(lambda: epoch(loader)) == str(BATCHES)


def test_a_child_can_go_on_with_a_loop_that_has_no_workers():
    batches = iter(fl.Loader(numbers(12), 2, workers=0))
    next(batches)
    assert in_forked_child(lambda: epoch(batches)) == str(BATCHES[1:])


def test_a_child_can_start_a_loop_over_the_drop_in_but_not_go_on_with_its_parents():
    pytest.importorskip("torch")
    loader = fl.torch.DataLoader(range(12), 2, num_workers=1, persistent_workers=True)
    batches = iter(loader)
    assert in_forked_child(lambda: epoch(loader)) == str(BATCHES)
    assert in_forked_child(batches.__next__).startswith("WorkerError")
    assert epoch(batches) == BATCHES
