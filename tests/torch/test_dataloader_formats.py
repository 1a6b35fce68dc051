"""The drop-in's stored states. The fixtures are never regenerated."""

import json
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from feedline.torch import DataLoader  # noqa: E402
from tests.torch import samplers, stateful  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "error:the IterableDataset")
FIXTURES = Path(__file__).parent.parent / "fixtures"
# The dataset and the loader's options. Each state was saved after 3 batches.
RECIPES = {
    "stream": (stateful.CountsEpochs, {}),
    "iterators": (stateful.StateInIterator, {"num_workers": 3}),
    "map-style": (stateful.Noisy, {"num_workers": 2}),
}


def make(name):
    kind, options = RECIPES[name]
    return DataLoader(kind(), batch_size=2, collate_fn=list, **options)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_gives_the_batches_and_the_reads_that_it_gave_then(version, name):
    """Version 1 knows nothing of a dataset's own state: it replays a stream, and leaves map-style data as it is."""
    case = json.loads((FIXTURES / f"format-dataloader-{version}.json").read_text())[name]
    loader = make(name)
    loader.load_state_dict(case["state"])
    stateful.reads()
    assert case["state"]["version"] == version
    assert (list(loader), stateful.reads()) == (case["batches"], case["reads"])


@pytest.mark.parametrize("kind", [samplers.StateInBoth, samplers.NoPosition, samplers.ShufflesWithNumpy])
def test_a_stored_start_of_a_samplers_pass_gives_the_batches_that_it_gave_then(kind):
    """Each state was saved after 2 batches of the second pass."""
    case = json.loads((FIXTURES / "format-dataloader-2.json").read_text())[kind.__name__]
    loader = DataLoader(range(samplers.N), batch_size=3, sampler=kind(), collate_fn=list)
    loader.load_state_dict(case["state"])
    assert [*loader, *loader] == case["batches"]
