import multiprocessing
import os
import shutil
import subprocess
import sys

import pytest

from draftcache.core import DraftcacheError
from draftcache.core.store import atomic_file, remove_abandoned


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def fail_halfway():
        with atomic_file(tmp_path / "file") as file:
            file.write(b"new")
            raise OSError(28, "No space left on device")

    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(DraftcacheError, match="Free some space"):
        fail_halfway()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_file_in_the_folders_place_is_named(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(DraftcacheError, match="Not a directory"), atomic_file(tmp_path / "taken/f"):
        pass


def test_only_a_dead_writers_partial_file_is_removed(tmp_path):
    def die_writing():
        with atomic_file(tmp_path / "dead"):
            os._exit(0)

    child = multiprocessing.get_context("fork").Process(target=die_writing)
    child.start()
    child.join()
    (tmp_path / ".mine.partial").touch()
    with atomic_file(tmp_path / "alive"):
        assert len(list(tmp_path.iterdir())) == 3
        remove_abandoned(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".mine.partial", "alive"]


def test_a_dead_writer_counts_as_dead_before_it_is_reaped(tmp_path):
    if not (child := os.fork()):
        with atomic_file(tmp_path / "lost"):
            os._exit(0)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    assert list(tmp_path.iterdir())
    remove_abandoned(tmp_path)
    os.waitpid(child, 0)
    assert not list(tmp_path.iterdir())


def test_a_writer_in_a_container_with_its_own_process_ids_is_left_alone(tmp_path):
    sweep = "from draftcache.core.store import *; remove_abandoned(Path(input()))"
    container = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"], check=False).returncode:
        pytest.skip("this system lets no process have process ids of its own")
    with atomic_file(tmp_path / "alive") as file:
        file.write(b"work")
        subprocess.run([*container, sys.executable, "-c", sweep], input=bytes(tmp_path), check=True)
    assert (tmp_path / "alive").read_bytes() == b"work"
