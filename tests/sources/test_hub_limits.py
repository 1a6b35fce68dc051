"""The Hub allows a user some hundreds of requests in five minutes, for all ranks together."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sources.test_hf import lay_out, parquet
from tests.tars import numbered, write_tar

pytestmark = pytest.mark.heavy

CARD = "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: train-*\n---\n"


def lines(*names):
    return {f"{name}.jsonl": f'{{"n": {number}}}\n' for number, name in enumerate(names)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    pytest.importorskip("datasets")
    folder, home = tmp_path_factory.mktemp("hub"), tmp_path_factory.mktemp("home")
    pair = lines("train-00000-of-00002", "train-00001-of-00002")
    lay_out(
        folder / "ann/shards/main", {f"data/train-{n:05}-of-00200.parquet": parquet([{"n": n}]) for n in range(200)}
    )
    lay_out(folder / "ann/small/main", {"README.md": CARD, **pair, **lines("other")})
    lay_out(folder / "ann/carded/main", {"README.md": CARD, **pair})
    for name in ("part", "unfetched"):
        lay_out(folder / f"ann/{name}/main", pair)
    for name in ("loose", "listed"):
        lay_out(folder / f"ann/{name}/main", lines("train-a", "train-b", "test"))
    write_tar(lay_out(folder / "ann/private-tars/main", {"README.md": ""}) / "train.tar", numbered(40, size=70_000))

    def run(mode, home=home):
        command = [sys.executable, "-m", "tests.sources.hub_limits", folder, home, mode]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture(scope="module")
def online(run):
    return run("online")


@pytest.fixture(scope="module")
def offline(run, online):
    cases = run("offline")
    assert not any(case["asked"] for case in cases.values())
    return cases


@pytest.mark.parametrize("case", ["read_hf", "stream", "braces", "pattern"])
def test_200_shards_open_with_under_10_api_calls(online, case):
    assert online[case]["result"] == (True if case in ("stream", "pattern") else [0, 199, 200])
    assert online[case]["asked"]["api"] < 10


def test_a_signed_address_is_kept_until_it_expires_and_never_gets_the_token(online):
    tars = online["tars"]
    assert tars["result"] == [*range(0, 40, 2), *range(1, 40, 2)]
    assert tars["asked"]["cdn"] >= 40
    assert tars["asked"]["resolve"] <= 3
    assert "api" not in tars["asked"]
    assert not tars["token"]


@pytest.mark.parametrize(("case", "result"), [("limited read_hf", [0, 1]), ("limited braces", 200)])
def test_a_limit_on_opening_is_waited_out_and_said(online, case, result):
    assert (online[case]["result"], online[case]["unmet"]) == (result, 0)
    assert online[case]["said"] == ["the Hugging Face Hub is limiting requests, and feedline waits 1 s as it asks"]
    assert online["limited braces"]["asked"]["api"] < 10


def test_a_limit_on_any_one_request_changes_nothing(run, tmp_path):
    cases = run("each_request_limited", tmp_path)
    assert len(cases) > 5
    assert [case["result"] for case in cases] == [[0, 1]] * len(cases)


def test_a_download_into_a_given_folder_keeps_the_card_with_the_files(online):
    files = ["README.md", "train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl"]
    assert online["timm"]["result"] == {"given": files, "default": []}


def test_hf_datasets_offline_holds_for_a_datasets_name_and_not_for_a_url(online):
    by_name, by_url = online["datasets offline"]["name"], online["datasets offline"]["url"]
    assert "has no copy of 'ann/unfetched'" in by_name["result"]
    assert "unset HF_DATASETS_OFFLINE" in by_name["result"]
    assert not by_name["asked"]
    assert by_url["result"] == [0, 1]


def test_a_downloaded_dataset_is_read_offline(online, offline):
    assert offline["small"]["result"] == [0, 1]
    assert bool(offline["small"]["said"]) != online["records listings"]
    assert offline["url"]["result"] == [0, 1]
    assert offline["whole split"]["result"] == [2]


def test_a_part_of_a_split_never_passes_for_the_whole_offline(online, offline):
    assert "lacks 1 of the files to read, such as 'train-00001-of-00002.jsonl'" in offline["part"]["result"]
    assert "nothing records whether those are all" in offline["loose"]["said"][0]
    if online["records listings"]:
        assert "such as 'train-b.jsonl'" in offline["listed"]["result"]


def test_a_purged_file_is_missed_every_time_and_the_hubs_cache_is_left_alone(offline):
    assert all("lacks 1 of the files to read" in offline[case]["result"] for case in ("purged", "purged again"))


def test_what_was_not_downloaded_gets_the_command_that_does(offline):
    assert "`hf download ann/absent --repo-type dataset`" in offline["absent"]["result"]
    assert "`hf download ann/small --repo-type dataset --revision v2`" in offline["other revision"]["result"]
