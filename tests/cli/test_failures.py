"""Whatever runs out, and wherever Ctrl-C falls, the user gets a cause and a remedy."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from draftcache.core.store import Store
from support.caches import PrivateDisk, fork, wait
from support.commands import run

SELECT = ("select", "draftcache:sample", "--out")


@pytest.fixture
def failing(monkeypatch, tmp_path):
    """Runs a command whose work is `work`, and returns what it says."""

    def failing(work, status=1):
        monkeypatch.setattr("draftcache.prep.selection.select.select", lambda *_, **__: work())
        return run(*SELECT, tmp_path / "rows.jsonl", status=status).stderr

    return failing


def raising(error, cause=None):
    def work():
        raise error from cause

    return work


@pytest.mark.parametrize(
    "work",
    [
        lambda: bytearray(1 << 60),
        lambda: np.empty(1 << 60, np.uint8),
        lambda: torch.empty(1 << 60, dtype=torch.uint8),
        raising(OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))),
        raising(ImportError("no such model"), MemoryError()),
    ],
)
def test_running_out_of_memory_is_explained(failing, work):
    cause, remedy = failing(work).splitlines()
    assert cause.startswith("Error: Memory ran out")
    assert "--batch-tokens" in remedy


@pytest.mark.parametrize(
    "work",
    [
        raising(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "/a/file")),
        raising(OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))),
        raising(Exception("I/O error: No space left on device (os error 28)")),
        raising(ImportError("torch"), FileNotFoundError(2, "No usable temporary directory found")),
    ],
)
def test_a_full_disk_is_explained(failing, work):
    cause, remedy = failing(work).splitlines()
    assert cause.startswith("Error: Could not write")
    assert "Errno" not in cause
    assert "Free some space" in remedy
    assert "TMPDIR" in remedy


def test_other_failures_are_not_taken_for_those(failing):
    assert "Check the path" in failing(Path("out of memory/No space left on device").read_bytes)
    with pytest.raises(ZeroDivisionError):
        failing(lambda: 1 / 0)


def test_a_full_tmpdir_is_named_on_the_way_to_a_remote_store(failing, tmp_path):
    def work():
        PrivateDisk(tmp_path, "4k")
        tempfile.tempdir = str(tmp_path)
        said = failing(lambda: Store("memory://full").write("file", bytes(1 << 20)))
        assert f"a temporary file in {tmp_path}: No space left" in said

    assert wait(fork(work)) == 0


def test_a_full_disk_while_the_verifier_loads(tiny_prepared, tmp_path, monkeypatch):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", lambda *_, **__: raising(full)())
    assert "Free some space" in run("extract", tiny_prepared, "--out", tmp_path, status=1).stderr


@pytest.mark.parametrize(("presses", "caught"), [(1, "BaseException"), (2, "ImportError")])
def test_ctrl_c_waits_for_an_import_unless_it_is_pressed_again(
    failing, presses, caught, tmp_path, monkeypatch
):
    body = "    signal.raise_signal(signal.SIGINT)\n" * presses
    (tmp_path / "library.py").write_text(f"import signal\ntry:\n{body}except {caught}:\n    pass")
    monkeypatch.syspath_prepend(tmp_path)

    def work():
        __import__("library")
        time.sleep(20)
        pytest.fail("it went on")

    def in_a_terminal():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        assert failing(work).startswith("Error: Interrupted.\nFinished work is kept")
        assert ("library" in sys.modules) == (presses == 1)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)

    assert wait(fork(in_a_terminal)) == 0


INTERRUPTED_IN_NUMPY = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Finder:
    def find_spec(self, name, *_):
        if name == "numpy":
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Finder())
from draftcache.cli import main
main()
"""


def test_ctrl_c_while_torch_loads_numpy_stops_extract(tiny_prepared, tmp_path):
    command = [sys.executable, "-c", INTERRUPTED_IN_NUMPY, "extract", tiny_prepared]
    done = subprocess.run([*command, "--out", tmp_path], capture_output=True, check=False)
    assert done.returncode == 1
    assert b"Error: Interrupted." in done.stderr
    assert not list(tmp_path.iterdir())
