import os

import pytest

from feedline.workers._cpus import quotas, usable_cpus
from tests.topology.machines import simulate_system


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/job/step", {"job/cpu.max": "300000 100000", "job/step/cpu.max": "max 100000"}, [3]),
        ("0::/seen/from/the/host", {"cpu.max": "10000 100000"}, [1]),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"}, [4]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
        ("", {}, []),
    ],
)
def test_container_quotas_are_read(membership, files, expected, tmp_path, monkeypatch):
    groups = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    simulate_system(monkeypatch, tmp_path, {"proc/self/cgroup": membership, **groups})
    assert list(quotas()) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_affinity_mask_limits_the_count():
    mask = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [min(mask)])
        assert usable_cpus() == 1
    finally:
        os.sched_setaffinity(0, mask)
