"""An engine in a process of its own, so that every wait for it can be cut short."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ....core.exhaustion import is_out_of_room, tmpdir_error
from ....core.scratch import explaining_temporary_files

_STDERR = 2
_SECONDS_TO_LEAVE = 10


class EngineLost(Exception):
    """The engine failed, died or took too long. Its process has been ended."""


class ChildProcess:
    """Runs a script that speaks lines of JSON over the socket that its one argument numbers."""

    def __init__(
        self, script: Path, setup: Mapping[str, Any], environment: Mapping[str, str], timeout: float
    ) -> None:
        with explaining_temporary_files():
            self.folder = Path(tempfile.mkdtemp(prefix=f"draftcache-{script.parent.name}-"))
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # With -P, the script's neighbours can't shadow the engine's own modules.
                [sys.executable, "-P", script, str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # Engines log to stdout, which is kept for --json.
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # One group, with its tensor-parallel workers.
            )
        self._replies = self._socket.makefile("rb")
        self._kill = weakref.finalize(self, _kill, self._process, self.folder)
        self.send({**setup, "folder": str(self.folder)}, timeout)
        self.longest: int = self.receive(timeout)["longest"]
        """The most tokens that a sample may have."""

    @property
    def is_alive(self) -> bool:
        return self._kill.alive

    def send(self, message: Mapping[str, Any], timeout: float) -> None:
        """A failure to send shows in the `receive` that follows."""
        self._socket.settimeout(timeout)
        with suppress(OSError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, timeout: float) -> dict[str, Any]:
        self._socket.settimeout(timeout)
        try:
            reply: dict[str, Any] = json.loads(self._replies.readline())
        except TimeoutError:
            reply = {"error": f"it timed out after {timeout:g} seconds"}
        except (OSError, ValueError):
            reply = {"error": "its process died"}
        if "error" in reply:
            self.close(patient=False)
            lost = EngineLost(" ".join(reply["error"].split()).rstrip("."))
            # No restart would mend that, and no sample is to blame.
            raise tmpdir_error(lost) if is_out_of_room(lost) else lost
        return reply

    def close(self, patient: bool = True) -> None:
        if patient and self.is_alive:
            with suppress(OSError, subprocess.TimeoutExpired):
                self._socket.shutdown(socket.SHUT_WR)
                self._process.wait(_SECONDS_TO_LEAVE)
        self._kill()
        self._replies.close()
        self._socket.close()


def _kill(process: subprocess.Popen[bytes], folder: Path) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_LEAVE)
    shutil.rmtree(folder, ignore_errors=True)
