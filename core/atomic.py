"""Local files that appear whole or not at all."""

import errno
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import DraftcacheError

_HOST = re.sub(r"\W", "_", socket.gethostname())
_PARTIAL = re.compile(r"\..+\.(?P<host>\w+)-(?P<pid>\d+)-[0-9a-f]{8}\.partial")
_SECONDS_UNTIL_ABANDONED = 24 * 3600

_REMEDIES = {
    errno.ENOSPC: "Free some space and run the same command again; finished work is kept.",
    errno.EDQUOT: "Raise the quota or free some space, and run the same command again.",
    errno.EFBIG: "Raise the limit on a file's size, and run the same command again.",
}


def write_error(target: object, error: OSError) -> DraftcacheError:
    remedy = _REMEDIES.get(error.errno or 0, "Choose an output location that you can write to.")
    return DraftcacheError(f"Could not write {target}: {error.strerror or error}.", remedy)


@contextmanager
def atomic_file(path: Path, *, replace: bool = True) -> Iterator[BinaryIO]:
    """Write beside `path`, then move into place.

    With `replace=False`, a file that is already there raises FileExistsError and stays.
    """
    partial = path.with_name(f".{path.name}.{_HOST}-{os.getpid()}-{secrets.token_hex(4)}.partial")
    try:
        with suppress(FileExistsError):  # A file in the folder's place fails better in open().
            path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if replace:
            partial.replace(path)
        else:
            _move_if_absent(partial, path)
    except FileExistsError:
        raise
    except OSError as error:
        # The caller's block may fail to read some other file, which is no fault of this one.
        if error.filename and not partial.is_relative_to(os.fsdecode(error.filename)):
            raise
        raise write_error(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _move_if_absent(partial: Path, path: Path) -> None:
    try:
        os.link(partial, path)
    except OSError:
        if path.exists():
            raise FileExistsError(path) from None
        partial.replace(path)  # Some file systems have no hard links.


def remove_abandoned(folder: Path, *, recursive: bool = True) -> None:
    """Delete the partial files of writers that were killed, and spare those of live ones."""
    for path in folder.glob("**/.*.partial" if recursive else ".*.partial"):
        writer = _PARTIAL.fullmatch(path.name)
        with suppress(OSError):
            if writer and not _may_be_in_use(path, writer["host"], int(writer["pid"])):
                path.unlink()


def _may_be_in_use(path: Path, host: str, pid: int) -> bool:
    if host != _HOST:
        return time.time() - path.stat().st_mtime < _SECONDS_UNTIL_ABANDONED
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    # A dead process keeps its id until it is reaped, which for an orphan can take seconds.
    with suppress(OSError):
        return b"\nState:\tZ" not in Path(f"/proc/{pid}/status").read_bytes()
    return True
