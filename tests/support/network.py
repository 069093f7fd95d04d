"""For programs that would listen on every interface, or call home."""

import functools
import os
import shutil
import subprocess
import sys

import pytest


@functools.cache
def isolation():
    """The start of a command that runs its rest with no network but loopback."""
    if shutil.which("unshare") and shutil.which("ip"):
        for flags in (["--net"], ["--net", "--map-root-user"]):
            prefix = ["unshare", *flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
            if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode == 0:
                return prefix
    return pytest.skip("This runs only in a network namespace, and `unshare` can't make one here")


def torchrun(ranks, *command, status=0):
    launcher = [
        *isolation(),
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        ranks,
    ]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    done = subprocess.run(
        [*map(str, [*launcher, "--local-addr", "127.0.0.1", *command])],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert done.returncode == status, done.stderr
    return done
