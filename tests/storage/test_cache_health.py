import errno
import fcntl
import os

import pytest

from feedline.storage._cache_health import describe_cache


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / f"feedline-{os.geteuid()}"


def test_a_sound_cache_has_no_fault(cache_dir):
    health = describe_cache()
    assert (health.folder, health.writable, health.locks) == (str(cache_dir), True, True)
    assert health.scratch is health.fault is None
    assert health.free_bytes > 0


def test_a_folder_that_cannot_be_written_names_its_scratch(tmp_path, scratch, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "file" / "cache"))
    health = describe_cache()
    assert (health.writable, health.scratch) == (False, str(scratch))
    assert health.fault == "cannot be written (Not a directory)"


def test_a_folder_without_locks_is_told_from_one_that_cannot_be_written(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr("feedline.storage._cache_folder._TEMPORARY_FOLDERS", ())
    health = describe_cache()
    assert (health.writable, health.locks, health.scratch) == (True, False, None)


@pytest.mark.parametrize(
    ("mounted", "node_local", "replaced"),
    [
        ("lustre rw,flock", False, False),
        ("lustre rw,localflock", True, False),
        ("nfs4 rw,local_lock=none", False, False),
        ("nfs rw,nolock,local_lock=all", True, True),
    ],
)
def test_the_mount_table_gives_the_type_and_the_reach_of_locks(tmp_path, monkeypatch, mounted, node_local, replaced):
    table = [
        f"server:/ {tmp_path}/my\\040home {mounted} 0 0\n",
        "disk / ext4 rw 0 0\n",
        f"a {tmp_path}/my xfs rw 0 0\n",
    ]
    monkeypatch.setattr("feedline.storage._mounts._mount_table", lambda: table)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my home"))
    monkeypatch.delenv("FEEDLINE_CACHE")
    health = describe_cache()
    assert (health.file_system, health.node_local_locks) == (mounted.split()[0], node_local)
    assert (health.scratch is not None) == replaced
