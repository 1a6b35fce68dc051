import json

import pytest


@pytest.fixture(scope="session")
def reference(media):
    """Output observed from the five original loaders, by class name."""
    path = media.parent / "compat-reference.json"
    if not path.exists():
        pytest.skip("there is no compat-reference.json beside FEEDLINE_TEST_MEDIA")
    return json.loads(path.read_text())
