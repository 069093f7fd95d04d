"""A real S3 server on loopback, with made-up credentials."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

from .corpora import CHECKOUT

WEED = CHECKOUT / ".venv-seaweedfs" / "bin" / "weed"
KEY, SECRET = "MADEUPKEY", "made/up+secret-7f3a"

_PORTS = [
    f"-{server}.port{kind}"
    for server in ("master", "volume", "filer", "s3")
    for kind in ("", ".grpc")
]


def free_ports(count):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def s3_server(folder):
    """Yields the environment in which clients reach this server, and look for no other."""
    assert WEED.exists(), f"{WEED} is missing: `make test-interop` installs it"
    ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
    credentials = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    command = [
        *(WEED, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-s3.port.iceberg=0", "-master.electionTimeout=1s"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=64", "-volume.minFreeSpace=0"),
        *(f"-{server}.localSocket={server}.sock" for server in ("filer", "s3")),
        *(f"{flag}={port}" for flag, port in ports.items()),
    ]
    log = folder / "log.txt"
    with log.open("wb") as output:
        server = subprocess.Popen(
            command, cwd=folder, env=os.environ | credentials, stdout=output, stderr=output
        )
    try:
        _wait_for(server, ports["-s3.port"], log)
        yield credentials | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['-s3.port']}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
    finally:
        server.kill()
        server.wait()


def _wait_for(server, port, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    raise AssertionError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")
