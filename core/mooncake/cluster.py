"""Reaches a Mooncake cluster, and says what is wrong with it within a few seconds."""

import json
import mmap
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from ..errors import DraftcacheError

SHARED_BYTES = 32 << 20
HTTP_PORT = "MOONCAKE_HTTP_PORT"
REBUILD = "run the `extract` or `recode` that made the cache again: it rebuilds only what was lost."

_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER = 3, 10
_MOST_HELPERS = 4


class Helper:
    def __init__(self, cluster: "Cluster", own_address: str) -> None:
        self._cluster = cluster
        protocol = os.environ.get("MOONCAKE_PROTOCOL", "tcp")
        defaults = {"MC_STORE_CLIENT_METRIC": "0"}
        if protocol == "tcp":
            defaults |= {"MC_MS_AUTO_DISC": "0", "MC_TCP_BIND_ADDRESS": own_address}
        self._socket, theirs = socket.socketpair()
        with theirs, os.fdopen(os.memfd_create("draftcache"), "r+b") as memory:
            memory.truncate(SHARED_BYTES)
            self.shared = memoryview(mmap.mmap(memory.fileno(), 0))
            passed = theirs.fileno(), memory.fileno()
            process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("helper.py"), *map(str, passed)],
                env=defaults | dict(os.environ),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=None if "MC_LOG_LEVEL" in os.environ else subprocess.DEVNULL,
                pass_fds=passed,
                start_new_session=True,  # A trainer that is told to stop still reads, to save.
            )
        self.close = weakref.finalize(self, _end, process, os.getpid())
        self._socket.settimeout(_SECONDS_TO_ANSWER)
        self._replies = self._socket.makefile("rb")
        self._connect(
            local_hostname=own_address,
            master_server_addr=str(cluster),
            protocol=protocol,
            rdma_devices=os.environ.get("MOONCAKE_DEVICE", ""),
            metadata_server=os.environ.get("MOONCAKE_TE_META_DATA_SERVER", "P2PHANDSHAKE"),
        )

    def call(self, *request: object) -> Any:
        try:
            self._socket.sendall(json.dumps(request).encode() + b"\n")
            return json.loads(self._replies.readline())
        except (OSError, ValueError) as error:
            raise self._cluster.failure("no answer came in time") from error

    def _connect(self, **settings: str) -> None:
        if isinstance(answer := self.call("connect", settings), str):
            raise DraftcacheError(
                f"mooncake:// needs Mooncake's client, which could not be imported: {answer}.",
                "Install draftcache's mooncake extra: pip install '.[mooncake]' in its checkout. "
                "It needs the system's libibverbs, libnuma and libcurl.",
            )
        if answer:
            raise self._cluster.failure(f"its client did not start, with code {answer}")


def _end(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:  # A forked child has copies of its parent's helpers.
        process.kill()
        process.wait()


class Cluster:
    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self._idle: list[Helper] = []
        self._failure: DraftcacheError | None = None
        self._turns = threading.Semaphore(_MOST_HELPERS)

    def __str__(self) -> str:
        return f"[{self._host}]:{self._port}" if ":" in self._host else f"{self._host}:{self._port}"

    @contextmanager
    def helper(self) -> Iterator[Helper]:
        """For one thread. One that has failed is not used again."""
        known = self._failure
        with self._turns:
            if self._failure and self._failure is not known:  # It came while this thread queued.
                raise self._failure
            helper = self._take()
            try:
                yield helper
            except BaseException:
                helper.close()
                self._idle.clear()  # They may have lost the same master.
                raise
            self._idle.append(helper)

    def all_keys(self) -> list[str]:
        return self._listed("/get_all_keys")

    def holders(self) -> list[str]:
        if not (found := self._listed("/get_all_segments")):
            raise DraftcacheError(
                f"The Mooncake master at {self} has no holder, so whatever it stored is lost.",
                f"Start one with mooncake_client, then {REBUILD}",
            )
        return sorted(found)

    def failure(self, what: str) -> DraftcacheError:
        """Blames the master if that can't be reached, and otherwise a holder."""
        self._own_address()
        self._failure = DraftcacheError(
            f"Mooncake at {self} failed: {what}. A holder may have gone, or the master may hang.",
            f"Check both. The master notices a lost holder within ten seconds; then {REBUILD}",
        )
        return self._failure

    def _take(self) -> Helper:
        try:
            return self._idle.pop()
        except IndexError:
            return Helper(self, self._own_address())

    def _own_address(self) -> str:
        """Mooncake's client would try for a minute and a half to reach a master that is gone."""
        try:
            with socket.create_connection((self._host, self._port), _SECONDS_TO_CONNECT) as probe:
                return str(probe.getsockname()[0])
        except OSError as error:
            raise DraftcacheError(
                f"No Mooncake master answers at {self}: {error.strerror or error}.",
                f"Check the address. A restarted master has forgotten everything, so {REBUILD}",
            ) from None

    def _listed(self, path: str) -> list[str]:
        """The client can't list, and the master's web server can."""
        self._own_address()
        port = os.environ.get(HTTP_PORT, "9003")
        with (
            suppress(OSError, HTTPException, ValueError, OverflowError),
            closing(HTTPConnection(self._host, int(port), _SECONDS_TO_ANSWER)) as connection,
        ):
            connection.request("GET", path)
            if (response := connection.getresponse()).status == 200:
                return [*filter(None, response.read().decode(errors="replace").split("\n"))]
        raise DraftcacheError(
            f"The Mooncake master at {self} lists nothing on its HTTP port, taken to be {port}.",
            f"Set {HTTP_PORT} to its --metrics_port, and check that it is not hanging.",
        )


@cache
def cluster_at(host: str, port: int) -> Cluster:
    return Cluster(host, port)


os.register_at_fork(after_in_child=cluster_at.cache_clear)
