"""Runs the tests of `extract --ray` in a network namespace that has only loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

CASES = Path(__file__).parent / "isolated" / "ray_cases.py"


def isolation():
    """The start of a command that runs its rest with no network but loopback."""
    if shutil.which("unshare") and shutil.which("ip"):
        for flags in (["--net"], ["--net", "--map-root-user"]):
            prefix = ["unshare", *flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
            if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode == 0:
                return prefix
    return pytest.skip("Ray runs only in a network namespace, and `unshare` can't make one here")


def test_extraction_on_real_clusters(tmp_path):
    command = [
        *isolation(),
        sys.executable,
        "-m",
        "pytest",
        "-v",
        "--durations=5",
        f"--basetemp={tmp_path}",
        CASES,
    ]
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # Sockets go here, and need short paths.
        done = subprocess.run(
            command,
            env=inherited | {"RAY_TMPDIR": short, "RAY_py_gcs_connect_timeout_s": "10"},
            capture_output=True,
            text=True,
            timeout=900,
            check=False,
        )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
