"""Reads from a stand-in for the Hub in one process, and prints what each case gave. `test_hub_limits.py` runs it."""

import collections
import json
import os
import shutil
import sys
import warnings
from pathlib import Path
from unittest import mock

import feedline as fl
from tests.servers import running
from tests.sources.hub import Hub
from tests.tars import indexed_elsewhere

LIMIT = {"RateLimit": '"api";r=0;t=1'}


def numbers(data):
    return [int(number) for number in data.column("n")]


def ends(data):
    return [data[0]["n"], data[len(data) - 1]["n"], len(data)]


def observed(server, work, limited=None):
    server.asked.clear()
    server.limited = dict(limited or {})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = work()
        except fl.FeedlineError as error:
            result = str(error)
    said = [str(warning.message) for warning in caught if warning.category is UserWarning]
    return {"result": result, "said": said, "asked": collections.Counter(server.asked), "unmet": len(server.limited)}


def tars_with_no_cache(server):
    data = indexed_elsewhere("hf://datasets/ann/private-tars/train.tar")
    server.asked.clear()
    found = [data[index]["cls"] for index in range(0, 40, 2)]
    server.signature += 1
    return found + [data[index]["cls"] for index in range(1, 40, 2)]


def downloaded_by_timm():
    """The names in each of the two caches that a download might go to."""
    from feedline.compat.timm import ReaderHfids

    caches = {"given": Path(os.environ["HF_HOME"], "given"), "default": Path(os.environ["HF_HUB_CACHE"])}
    ReaderHfids("ann/carded", root=str(caches["given"]), download=True, input_key="n", target_key="n")
    return {kind: sorted(p.name for p in cache.glob("*--carded/snapshots/*/*")) for kind, cache in caches.items()}


def with_datasets_offline(server, work):
    with mock.patch.dict(os.environ, HF_DATASETS_OFFLINE="1"):
        return observed(server, lambda: numbers(work()))


def online(server):
    import huggingface_hub

    folder = "hf://datasets/ann/shards/data"
    shards = folder + "/train-{00000..00199}-of-00200.parquet"
    cases = {
        "read_hf": observed(server, lambda: ends(fl.read_hf("ann/shards"))),
        "braces": observed(server, lambda: ends(fl.read_parquet(shards))),
        "stream": observed(server, lambda: fl.read_hf("ann/shards", stream=True) is not None),
        "pattern": observed(server, lambda: fl.read_parquet(f"{folder}/train-*.parquet", stream=True) is not None),
        "limited braces": observed(server, lambda: len(fl.read_parquet(shards)), {1: LIMIT}),
        "limited read_hf": observed(server, lambda: numbers(fl.read_hf("ann/small")), {0: LIMIT}),
    }
    cases["timm"] = observed(server, downloaded_by_timm)
    url, options = "hf://datasets/ann/unfetched/train-*.jsonl", {"token": server.token}  # these get a new client
    cases["datasets offline"] = {
        "name": with_datasets_offline(server, lambda: fl.read_hf("ann/unfetched")),
        "url": with_datasets_offline(server, lambda: fl.read_jsonl(url, storage_options=options)),
    }
    server.large = 10_000
    cases["tars"] = observed(server, lambda: tars_with_no_cache(server)) | {"token": server.cdn_got_token}
    huggingface_hub.snapshot_download("ann/small", repo_type="dataset")
    for name, files in ("part", ["train-00000-of-00002.jsonl"]), ("loose", ["train-a.jsonl"]):
        for file in files:
            huggingface_hub.hf_hub_download(f"ann/{name}", file, repo_type="dataset")
    huggingface_hub.snapshot_download("ann/listed", repo_type="dataset", allow_patterns=["train-a*", "test*"])
    return cases | {"records listings": hasattr(huggingface_hub, "get_cached_repo_tree")}


def offline(server):
    works = {
        name: lambda name=name: fl.read_hf(f"ann/{name}") for name in ("small", "part", "loose", "listed", "absent")
    }
    works["whole split"] = lambda: fl.read_hf("ann/listed", split="test")
    works["url"] = lambda: fl.read_jsonl("hf://datasets/ann/small/train-*.jsonl")
    works["other revision"] = lambda: fl.read_hf("ann/small", revision="v2")
    cases = {name: observed(server, lambda work=work: numbers(work())) for name, work in works.items()}
    max(Path(os.environ["HF_HUB_CACHE"]).glob("*--small/snapshots/*/train-*")).resolve().unlink()
    return cases | {name: observed(server, lambda: numbers(works["small"]())) for name in ("purged", "purged again")}


def each_request_limited(server):
    """Opens a small dataset afresh once for each request that this takes, and has that request refused."""
    import huggingface_hub

    def afresh():
        huggingface_hub.HfFileSystem.clear_instance_cache()
        for name in ("HF_HUB_CACHE", "FEEDLINE_CACHE"):
            shutil.rmtree(os.environ[name], ignore_errors=True)
        return numbers(fl.read_hf("ann/small"))

    count = min(sum(observed(server, afresh)["asked"].values()), 12)  # later ones are more reads of the same kind
    return [observed(server, afresh, {number: {"Retry-After": "0"}}) for number in range(count)]


if __name__ == "__main__":
    folder, home, mode = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    with running(Hub(folder, "hf_dummy_token")) as hub, hub.serve_cdn():
        environment = hub.environment(home) | {"HF_HUB_OFFLINE": str(int(mode == "offline"))}
        os.environ.clear()
        os.environ.update(environment, HF_TOKEN=hub.token, HF_HUB_CACHE=f"{home}/hub", FEEDLINE_CACHE=f"{home}/cache")
        print(json.dumps(globals()[mode](hub), default=int))
