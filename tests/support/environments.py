"""The other programs that tests run, each in the environment that `make` gives it."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx

from .corpora import CHECKOUT

VLLM_PYTHON = CHECKOUT / ".venv-vllm" / "bin" / "python"
SGLANG_PYTHON = CHECKOUT / ".venv-sglang" / "bin" / "python"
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


@contextmanager
def http_server(command, environment, ready_url, log):
    """Runs until the block ends, with every process that it starts."""
    with log.open("w") as output:
        server = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 900
        while not _is_up(ready_url):
            assert server.poll() is None, log.read_text()[-6000:]
            assert time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(1)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _is_up(url):
    with suppress(httpx.HTTPError):
        return httpx.get(url, trust_env=False).is_success
    return False
