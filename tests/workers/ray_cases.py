"""The Ray backend on a real cluster. `test_ray.py` runs this file inside a network namespace."""

import contextlib
import fcntl
import inspect
import json
import os
import random
import socket
import struct
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import feedline as fl
from feedline.cli._main import main
from tests.workers.helpers import alive, eventually, script

if [name for _, name in socket.if_nameindex()] != ["lo"] or "RAY_TMPDIR" not in os.environ:
    pytest.exit("Ray may start only in a network namespace with nothing but loopback; run test_ray.py", 1)

NODE_CACHES = Path(os.environ["RAY_TMPDIR"], "caches")
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    # With 0, Ray takes loopback for a node's address instead of looking for the route to a public name server.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_health_check_initial_delay_ms="0",
    RAY_health_check_period_ms="500",
    RAY_enable_worker_prestart="0",
    RAY_prestart_worker_first_driver="0",
)


def add_node(cluster, name, cpus=2):
    with pytest.MonkeyPatch.context() as inherited:
        inherited.setenv("NODE_NAME", name)
        inherited.setenv("FEEDLINE_CACHE", str(NODE_CACHES / name))
        # A stated count of TPUs keeps Ray from looking for them, which can involve a cloud's metadata server.
        resources = {"num_cpus": cpus, "num_gpus": 0, "resources": {"TPU": 0}}
        return cluster.add_node(**resources, include_dashboard=False, no_monitor=True)


@pytest.fixture(scope="module")
def cluster():
    """The trainer's node, which has no CPUs to offer, and two that have."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    import ray
    from ray._private import services
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    with pytest.MonkeyPatch.context() as patch:
        # The API server probes metadata addresses and sends a report, even with statistics and the dashboard off.
        patch.setattr(Node, "start_api_server", lambda *args, **kwargs: None)
        has_tokens = "enable_token_auth" in inspect.signature(Cluster).parameters
        cluster = Cluster(enable_token_auth=False) if has_tokens else Cluster()
        trainer = add_node(cluster, "trainer", 0)
        if not has_tokens:
            # An old Ray also attaches a driver to any node that has its address, and here all of them have.
            own = services.get_node(cluster.address, trainer.node_id)
            patch.setattr(services, "get_node_to_connect_for_driver", lambda *args, **kwargs: own)
        cluster.named = {name: add_node(cluster, name) for name in "ab"}
        yield cluster
    ray.shutdown()
    cluster.shutdown()


def loader_processes():
    found = []
    for process in alive(psutil.process_iter()):
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if "feedline.workers.process._fork_server" in command or command.startswith("ray::Host"):
                found.append(process)
    return found


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    eventually(lambda: not loader_processes(), 20)


def test_without_a_cluster_none_is_started():
    with pytest.raises(fl.ConfigError, match="no running cluster"):
        list(fl.Loader(range(4), 2, workers=1, backend="ray"))
    assert not psutil.Process().children()


def blocks():
    class Blocks:
        block_sizes = (10,) * 32

        def __len__(self):
            return 320

        def read(self, ids):
            if 13 in ids:
                raise ValueError("unreadable")
            return [{"id": i, "node": os.environ.get("NODE_NAME", "")} for i in ids.tolist()]

    def augment(sample):
        return sample | {"image": np.random.random((40, 200)) + random.random()}

    return fl.Dataset(Blocks()).shuffle(lanes=8, window=2).map(augment)


def until_both_nodes_work(loader):
    eventually(lambda: {"a", "b"} <= {node for batch, _ in loader for node in batch["node"]}, 60)


def epoch_on_both_nodes(loader, local):
    """Also moves `local` to the start of that epoch."""
    until_both_nodes_work(loader)
    list(loader)  # planned ahead, perhaps for one node
    local.set_epoch(loader.epoch)
    return list(loader)


def assert_same(got, expected):
    assert len(got) == len(expected)
    for (batch, info), (model, model_info) in zip(got, expected, strict=True):
        np.testing.assert_array_equal(batch["image"], model["image"])
        assert (info.ids.tolist(), info.valid.tolist()) == (model_info.ids.tolist(), model_info.valid.tolist())
        assert batch["image"].flags.writeable


def test_lanes_stay_on_one_node_and_losing_a_node_changes_no_batch(cluster):
    options = {"batch_size": 16, "on_error": "replace", "with_info": True}
    local = fl.Loader(blocks(), workers=0, **options)
    with fl.Loader(blocks(), workers=4, backend="ray", **options) as loader:
        got = epoch_on_both_nodes(loader, local)
        assert_same(got, list(local))
        readers = {
            (i // 10, node)
            for batch, info in got
            for i, node, ok in zip(info.ids, batch["node"], info.valid, strict=True)
            if ok
        }
        assert {node for _, node in readers} == {"a", "b"}
        assert len(readers) == 32
        assert {"reading", "transform `augment`", "collation"} == {stage.name for stage in loader.report().stages}

        got = []
        for step, batch in enumerate(loader):
            got.append(batch)
            if step == 5:
                cluster.remove_node(cluster.named["b"], allow_graceful=False)
        assert_same(got, list(local))

        cluster.named["b"] = add_node(cluster, "b")
        list(loader)
        until_both_nodes_work(loader)


def test_faults_of_samples_and_workers_are_handled_as_they_are_locally(cluster, tmp_path):
    def fragile(x):
        if x == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        if x == 2 and not (tmp_path / "host died").exists():
            (tmp_path / "host died").touch()
            psutil.Process().parent().parent().kill()
            time.sleep(60)
        if x == 7:
            os._exit(1)
        if x == 9:
            time.sleep(600)
        if x == 11:
            raise KeyError(x)
        return x

    def init(index):
        (tmp_path / f"worker {index}").touch()

    data = fl.from_sequence(range(12)).map(fragile)
    with fl.Loader(data, 2, workers=2, backend="ray", timeout=3, worker_init=init) as loader:
        assert [loader.batch_at(0, step).tolist() for step in range(3)] == [[0, 1], [2, 3], [4, 5]]
        with pytest.raises(fl.WorkerError, match=r"sample 7\b.*killed 3 workers"):
            loader.batch_at(0, 3)
        with pytest.raises(fl.WorkerError, match=r"sample 9\b.*timed out"):
            loader.batch_at(0, 4)
        with pytest.raises(fl.SampleError, match=r"sample 11\b") as caught:
            loader.batch_at(0, 5)
        assert isinstance(caught.value.__cause__, KeyError)
        eventually(lambda: {path.name for path in tmp_path.glob("worker *")} == {"worker 0", "worker 1"})


def test_a_worker_takes_batches_in_the_order_that_they_are_needed(cluster):
    data = fl.from_sequence(range(600)).map(lambda x: time.monotonic_ns())
    with fl.Loader(data, 1, workers=1, backend="ray", collate=min) as loader:
        started = list(loader)
    assert started == sorted(started)


def test_a_dataset_that_a_node_cannot_load_is_reported(cluster):
    class Local:
        def __reduce__(self):
            return open, ("/only/on/the/trainer",)

    local = Local()
    with pytest.raises(fl.WorkerError, match=r"could not start: FileNotFoundError.*Every machine needs"):
        list(fl.Loader(fl.from_sequence(range(4)).map(lambda x: local), 2, workers=1, backend="ray"))


def test_filter_and_measure_run_on_the_cluster(cluster):
    data = fl.from_sequence(range(300)).filter(lambda x: "NODE_NAME" in os.environ and x % 3 == 0, backend="ray")
    assert [data[i] for i in range(len(data))] == list(range(0, 300, 3))
    documents = data.map(lambda x: {"tokens": np.arange(4)})
    assert len(documents.measure(lambda x: 4 * ("NODE_NAME" in os.environ), backend="ray").pack(8)) == 50


def test_what_is_built_on_the_cluster_serves_every_machine(cluster, tmp_path, cache_dir, capsys, monkeypatch):
    def stored(*folders):
        return sorted(path for folder in folders for path in folder.rglob("*.*") if path.is_file())

    monkeypatch.setenv("FEEDLINE_SHARED_INDEXES", str(shared := tmp_path / "shared"))
    private = stored(NODE_CACHES, cache_dir)
    for shard in range(4):
        (tmp_path / f"{shard}.jsonl").write_text("".join(json.dumps({"n": 5 * shard + i}) + "\n" for i in range(5)))
    assert main(["index", str(tmp_path / "*.jsonl"), "--backend", "ray", "--workers", "2"]) == 0
    assert "20 samples" in capsys.readouterr().out
    built, data = stored(shared), fl.read_jsonl(tmp_path / "*.jsonl")
    with fl.Loader(data, 20, backend="ray") as loader:
        assert next(iter(loader))["n"].tolist() == list(range(20))
    assert built and stored(shared) == built

    assert len(data.filter(lambda row: row["n"] < 5, cache_key="few", backend="ray")) == 5
    assert stored(NODE_CACHES, cache_dir) == private
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "another machine"))
    assert len(data.filter(lambda row: 1 / 0, cache_key="few")) == 5


def test_videos_are_indexed_on_the_cluster(cluster, tmp_path, capsys):
    pytest.importorskip("av")
    from tests.video.clips import write_video

    write_video(tmp_path / "a.mp4")
    assert main(["index", str(tmp_path), "--backend", "ray"]) == 0
    assert "indexed 1 video of 40 frames" in capsys.readouterr().out


def test_a_killed_trainer_leaves_nothing_on_the_cluster(cluster, tmp_path):
    code = """
        import time, feedline as fl
        data = fl.from_sequence(range(9)).map(lambda x: x and time.sleep(600))
        for batch in fl.Loader(data, 1, backend="ray", workers=1):
            print("running")
    """
    with script(tmp_path, code, env=os.environ | {"RAY_ADDRESS": cluster.address}) as trainer:
        assert "running\n" in trainer.stdout
        assert loader_processes()


def test_map_batch_sees_a_whole_yield_whose_lanes_were_loaded_apart(cluster):
    def noted(batch, info):
        return batch | {"seen": [info.ids.tolist(), info.valid.tolist(), info.keys.tolist()]}

    options = {"batch_size": 16, "on_error": "replace", "with_info": True, "map_batch": noted}
    local = fl.Loader(blocks(), workers=0, **options)
    with fl.Loader(blocks(), workers=2, backend="ray", **options) as loader:
        got = epoch_on_both_nodes(loader, local)
        assert "map_batch" in [stage.name for stage in loader.report().stages]
    assert all(len(set(batch["node"])) == 2 for batch, _ in got)
    assert [batch["seen"] for batch, _ in got] == [batch["seen"] for batch, _ in local]
