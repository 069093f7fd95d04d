"""The other programs that tests run, each in the environment that `make` gives it."""

import os
import subprocess

from .corpora import CHECKOUT

VLLM_PYTHON = CHECKOUT / ".venv-vllm" / "bin" / "python"
PEERS_PYTHON = CHECKOUT / ".venv-peers" / "bin" / "python"

# Keeps vLLM on loopback, with its usage statistics off.
VLLM_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def run_python(python, *arguments, timeout=900):
    """Run a script or module there, and return its stdout."""
    assert python.exists(), f"{python} is missing: `make test-interop` installs it"
    done = subprocess.run(
        [python, *map(str, arguments)],
        env=os.environ | VLLM_ENV,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout
