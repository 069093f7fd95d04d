"""Holds bytes for a while: in memory up to a limit, and past it in a file with no name."""

import os
import tempfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from ...core.atomic import write_error
from ...core.errors import DraftcacheError
from ..files import Bytes, read_into

# A shard of the default size fits, for an 8B verifier with three taps.
MEMORY_LIMIT = 2 << 30


class ScratchFile:
    """The system removes it when it is closed, or when the process is killed."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self.size = 0

    def append(self, data: Any) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            view = memoryview(data)
            while view:
                written = os.pwrite(self._file.fileno(), view, self.size)
                self.size, view = self.size + written, view[written:]
        except OSError as error:
            if self._folder:
                raise write_error(f"a temporary file in {self._folder}", error) from error
            raise DraftcacheError(
                f"Could not write a temporary file in {tempfile.gettempdir()}: {error.strerror}.",
                "Free some space there, or set TMPDIR to a folder that has more.",
            ) from error

    def read(self, offset: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        if not (self._file and read_into(self._file.fileno(), offset, data.data)):
            raise ValueError("These bytes were never written.")
        return data

    def close(self) -> None:
        if self._file:
            self._file.close()

    __del__ = close


class Spool:
    """Numbered pieces. Once all are in, any thread may take them out in any order."""

    def __init__(self, folder: Path | None) -> None:
        self._held: dict[int, Bytes] = {}
        self._room = MEMORY_LIMIT
        self._spilled: dict[int, tuple[int, int]] = {}
        self._file = ScratchFile(folder)

    def __contains__(self, key: int) -> bool:
        return key in self._held or key in self._spilled

    def put(self, key: int, data: Bytes) -> None:
        if len(data) <= self._room:
            self._held[key] = data
            self._room -= len(data)
        else:
            self._spilled[key] = self._file.size, len(data)
            self._file.append(data)

    def get(self, key: int) -> Bytes:
        return self._held[key] if key in self._held else self._file.read(*self._spilled[key])

    def take(self, key: int) -> Bytes:
        data = self.get(key)
        self._held.pop(key, None)
        return data
