"""Runs the tests of `extract --ray` in a network namespace that has only loopback."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from support.network import isolation

CASES = Path(__file__).parent / "isolated" / "ray_cases.py"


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
