"""What every kind of source offers: files of rows, in order, and its identity."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol


class Shard(Protocol):
    """One file of rows."""

    @property
    def name(self) -> str:
        """What messages call it."""

    def path(self) -> Path:
        """Where it is on disk, after a download if need be."""

    def stated_rows(self) -> int | None:
        """The count in its footer, if it has one. This never downloads the file."""


class Source(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def split(self) -> str | None: ...

    @property
    def shards(self) -> Sequence[Shard]: ...

    def identity(self) -> dict[str, Any]:
        """Changes when the rows do, and not when the files move."""
