"""A folder of files, on disk or at any fsspec location."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, cast

from .atomic import atomic_file, write_error
from .remote import RemoteFolder
from .remote import without_secrets as without_secrets

Location = str | os.PathLike[str]


def expanded(path: Location) -> Path:
    """With `~` as the home folder. Unlike in pathlib, a `~name` that is no user's stays a name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


class Store:
    """Names are relative, with `/` between folders. A file appears whole or not at all."""

    def __init__(self, location: Location) -> None:
        self.location = os.fspath(location)
        on_disk = self.location.removeprefix("file://")
        self.folder = None if "://" in on_disk else expanded(on_disk)

    def __str__(self) -> str:
        return without_secrets(self.location)

    def describe(self, name: str) -> str:
        return f"{str(self).rstrip('/')}/{name}"

    def exists(self, name: str) -> bool:
        if self.folder:
            return (self.folder / name).exists()
        return self._remote.info(name) is not None

    def size(self, name: str) -> int:
        if self.folder:
            return (self.folder / name).stat().st_size
        if info := self._remote.info(name):
            return int(info["size"])
        raise FileNotFoundError(self.describe(name))

    def glob(self, *patterns: str) -> list[str]:
        """The files that match, sorted within each pattern. A wildcard never matches a `/`."""
        return [name for pattern in patterns for name in sorted(self._matches(pattern))]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        """A file's bytes, or those of a range that it has. A missing one: FileNotFoundError."""
        if self.folder:
            with (self.folder / name).open("rb") as file:
                file.seek(start)
                return file.read(-1 if stop is None else stop - start)
        return self._remote.read(name, start, stop)

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        with atomic_file(self.folder / name) if self.folder else self._remote.writing(name) as file:
            yield cast(BinaryIO, file)

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as file:
            file.write(data)

    def create(self, name: str, data: bytes) -> bool:
        """Write a file unless it exists. Of several racing writers, one gets True."""
        if not self.folder:
            return self._remote.create(name, data)
        try:
            with atomic_file(self.folder / name, replace=False) as file:
                file.write(data)
        except FileExistsError:
            return False
        return True

    def delete(self, name: str) -> None:
        if not self.folder:
            self._remote.delete(name)
            return
        try:
            (self.folder / name).unlink(missing_ok=True)
        except OSError as error:
            raise write_error(self.describe(name), error) from error

    def free_bytes(self) -> int | None:
        """None where there is no telling, as in an object store."""
        if not self.folder:
            return None
        folder = self.folder.absolute()
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        return shutil.disk_usage(nearest).free

    def _matches(self, pattern: str) -> Iterable[str]:
        if self.folder:
            found = (path for path in self.folder.glob(pattern) if path.is_file())
            return [path.relative_to(self.folder).as_posix() for path in found]
        return self._remote.glob(pattern)

    @cached_property
    def _remote(self) -> RemoteFolder:
        return RemoteFolder(self.location)
