import importlib.util
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import feedline as fl
from tests.frameworks.launch import JOBS, free_port, joined, reports, run

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs jax")]


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("jax"), f"127.0.0.1:{free_port()}"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda host: run(JOBS / "jax_host.py", folder, address, host, XLA_FLAGS=""), range(2)))
    return reports(folder, 2)


@pytest.fixture(scope="module")
def steps():
    return [batch.tolist() for batch in fl.Loader(fl.from_sequence(np.arange(42)).shuffle(), 8, workers=0)]


def merged(hosts, name):
    return [np.maximum(*step).tolist() for step in zip(*(host[name]["ids"] for host in hosts), strict=True)]


@pytest.mark.parametrize(("name", "first_host"), [("whole", [0, 1, 2, 3]), ("interleaved", [0, 1, 4, 5])])
def test_a_host_loads_only_the_rows_that_it_addresses(hosts, steps, name, first_host):
    assert merged(hosts, name) == steps
    second_host = sorted(set(range(8)) - set(first_host))
    for host, rows in zip(hosts, (first_host, second_host), strict=True):
        # The last two rows do not divide over four devices, so every device holds both.
        assert host[name]["read"] == [step[row] for step in steps[:-1] for row in rows] + steps[-1]


def test_a_resume_on_another_sharding_sees_exactly_the_remaining_samples(hosts, steps):
    assert hosts[0]["stopped"]["state"] == hosts[1]["stopped"]["state"]
    assert merged(hosts, "stopped") + merged(hosts, "resumed") == steps


def test_without_a_sharding_each_host_is_a_rank(hosts, steps):
    assert joined(host["by_host"] for host in hosts) == steps
