"""A folder of files, on disk or at any fsspec location."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from .atomic import atomic_file, write_error
from .errors import DraftcacheError

Location = str | os.PathLike[str]


def without_secrets(location: str) -> str:
    """Drop a URL's credentials and query, so that it can be shown or stored."""
    if "://" not in location:
        return location
    return re.sub(r"://[^/@]*@", "://", location).partition("?")[0]


class Store:
    """Names are relative, with `/` between folders. A file appears whole or not at all."""

    def __init__(self, location: Location) -> None:
        self.location = os.fspath(location)
        on_disk = self.location.removeprefix("file://")
        self.folder = None if "://" in on_disk else Path(on_disk).expanduser()

    def __str__(self) -> str:
        return without_secrets(self.location)

    def describe(self, name: str) -> str:
        return f"{str(self).rstrip('/')}/{name}"

    def exists(self, name: str) -> bool:
        if self.folder:
            return (self.folder / name).exists()
        with self._remote(name) as (files, path):
            return bool(files.exists(path))

    def size(self, name: str) -> int:
        if self.folder:
            return (self.folder / name).stat().st_size
        with self._remote(name) as (files, path):
            return int(files.size(path))

    def glob(self, pattern: str) -> list[str]:
        """The sorted names of the files that match."""
        if self.folder:
            found = (path for path in self.folder.glob(pattern) if path.is_file())
            return sorted(path.relative_to(self.folder).as_posix() for path in found)
        with self._remote(pattern) as (files, path):
            entries = files.glob(path, detail=True).items()
        root = path.removesuffix(pattern)
        return sorted(name.removeprefix(root) for name, info in entries if info["type"] == "file")

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        """A file's bytes, or a range of them. A missing file raises FileNotFoundError."""
        if self.folder:
            with (self.folder / name).open("rb") as file:
                file.seek(start)
                return file.read(-1 if stop is None else stop - start)
        with self._remote(name) as (files, path):
            return bytes(files.cat_file(path, start=start or None, end=stop))

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        if self.folder:
            with atomic_file(self.folder / name) as file:
                yield file
            return
        with self._remote(name) as (files, path):
            files.makedirs(path.rpartition("/")[0], exist_ok=True)
            upload = files.open(path, "wb", autocommit=False)
        try:
            yield upload
            with self._remote(name):
                upload.close()
                upload.commit()
        except BaseException:
            with suppress(Exception):
                upload.discard()
            raise

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as file:
            file.write(data)

    def create(self, name: str, data: bytes) -> bool:
        """Write a file unless it exists. Of several racing writers, one gets True."""
        try:
            if self.folder:
                with atomic_file(self.folder / name, replace=False) as file:
                    file.write(data)
            else:
                with self._remote(name) as (files, path):
                    files.makedirs(path.rpartition("/")[0], exist_ok=True)
                    files.pipe_file(path, data, mode="create")
        except FileExistsError:
            return False
        return True

    def delete(self, name: str) -> None:
        if self.folder:
            try:
                (self.folder / name).unlink(missing_ok=True)
            except OSError as error:
                raise write_error(self.describe(name), error) from error
            return
        with suppress(FileNotFoundError), self._remote(name) as (files, path):
            files.rm_file(path)

    def free_bytes(self) -> int | None:
        """None where there is no telling, as in an object store."""
        if not self.folder:
            return None
        folder = self.folder.absolute()
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        return shutil.disk_usage(nearest).free

    @contextmanager
    def _remote(self, name: str) -> Iterator[tuple[Any, str]]:
        import fsspec

        try:
            # Looked up each time: fsspec keeps one client a process, which makes forking safe.
            files, root = fsspec.url_to_fs(self.location)
        except (ImportError, ValueError) as error:
            raise DraftcacheError(
                f"Could not open {self}: {error}.",
                "Check the address, and install its fsspec driver (the s3 extra for s3://).",
            ) from error
        files.invalidate_cache()  # Other workers write here too.
        try:
            yield files, f"{root.rstrip('/')}/{name}"
        except (FileNotFoundError, FileExistsError, DraftcacheError):
            raise
        except Exception as error:  # Each driver has errors of its own.
            raise DraftcacheError(
                f"Could not reach {self.describe(name)}: {error}.",
                "Check the address, the credentials and the network, then run the command again.",
            ) from error
