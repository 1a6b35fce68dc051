import gc
import os
from pathlib import Path

import pytest

# Set before any library is imported, and inherited by every process that a test starts: tests talk to loopback only.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    DO_NOT_TRACK="1",
    RAY_USAGE_STATS_ENABLED="0",
    JAX_PLATFORMS="cpu",
    GLOO_SOCKET_IFNAME="lo",
)


@pytest.fixture(autouse=True)
def short_collections():
    """With every framework loaded, a full garbage collection takes up to a second, which outlasts tests' timeouts."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """Gives each test an empty cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FEEDLINE_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def media():
    """A folder of public test files: `photos`, `odd-images`, `videos` and `shards`."""
    folder = os.environ.get("FEEDLINE_TEST_MEDIA")
    if not folder:
        pytest.skip("FEEDLINE_TEST_MEDIA is not set")
    return Path(folder)
