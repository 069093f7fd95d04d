"""A source's row before it is parsed, and the limits on one."""

from typing import Any

import msgspec

MAX_ROW_BYTES = 32 * 2**20  # About eight million tokens.
MAX_NESTING = 64


class Place(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where a person would look for a row. Both numbers start at 1."""

    file: str
    row: int
    line: int | None = None

    def __str__(self) -> str:
        if self.line == self.row:
            return f"{self.file}, line {self.line}"
        return f"{self.file}, row {self.row}" + (f" (line {self.line})" if self.line else "")


class Fault(msgspec.Struct, frozen=True, array_like=True):
    """Why a row can't be used: a reason to count it under, and the particulars."""

    reason: str
    detail: str


TOO_LARGE = Fault("too large", f"The row is larger than {MAX_ROW_BYTES // 2**20} MiB.")
TOO_DEEP = Fault("nested too deeply", f"The row nests more than {MAX_NESTING} levels deep.")


Data = bytes | dict[str, Any] | Fault
"""The text of a JSON row, or the cells of a table's row as JSON values."""


class RawRow(msgspec.Struct, frozen=True, array_like=True):
    number: int
    """The row's place among all the sources' rows, from 0: what a mapping holds."""
    place: Place
    data: Data

    def size(self) -> int:
        """In bytes, roughly."""
        return len(msgspec.msgpack.encode(self.data))
