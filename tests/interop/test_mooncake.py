"""Mooncake's data ports listen on every interface, so its tests run where only loopback is."""

import subprocess
import sys
from pathlib import Path

from support.network import isolation


def test_caches_in_a_real_mooncake_store():
    cases = Path(__file__).parent / "isolated" / "mooncake_cases.py"
    command = [*isolation(), sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, check=False)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
