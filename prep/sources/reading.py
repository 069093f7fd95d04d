"""What a reader of any kind of file is asked for."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...core.parallel import batched_by
from ..rows import Data, Place, Rejection

_BATCH_BYTES, _BATCH_ROWS = 2**22, 2048

Indices = NDArray[np.int64]
Columns = Callable[[list[str]], list[str]]  # Chooses among a table's columns, by name.
Rows = Iterator[tuple[Place, Data]]
Verdicts = list[Rejection | None]  # None for a row that passes.


class RowFilter(Protocol):
    def columns(self, names: list[str]) -> list[str]:
        """Those that it looks at."""

    def of_table(self, batch: pa.RecordBatch) -> Verdicts | None:
        """None if it has to see the rows one by one."""

    def of_rows(self, rows: list[Data], *, is_csv: bool = False) -> Verdicts: ...


class Reading(NamedTuple):
    columns: Columns = list
    where: RowFilter | None = None
    """A row that fails it comes as its verdict."""

    def all_columns(self, names: list[str]) -> list[str]:
        needed = {*self.columns(names), *(self.where.columns(names) if self.where else ())}
        return [name for name in names if name in needed]

    def filtered(self, rows: Iterable[tuple[Place, Data]], *, is_csv: bool = False) -> Rows:
        """For rows that are not a table's."""
        if self.where is None:
            return iter(rows)
        return _filtered(self.where, rows, is_csv)


def _filtered(where: RowFilter, rows: Iterable[tuple[Place, Data]], is_csv: bool) -> Rows:
    for batch in batched_by(rows, _size, _BATCH_BYTES, most=_BATCH_ROWS):
        verdicts = where.of_rows([data for _, data in batch], is_csv=is_csv)
        for (place, data), verdict in zip(batch, verdicts, strict=True):
            yield place, verdict or data


def _size(row: tuple[Place, Data]) -> int:
    _, data = row
    return len(data if isinstance(data, bytes) else msgspec.msgpack.encode(data))
