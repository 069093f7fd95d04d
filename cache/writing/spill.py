"""Prepared samples in a temporary file, from which any one can be read. Parquet can't do that."""

from array import array
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple, Self

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...core.scratch import ScratchFile


class Row(msgspec.Struct, array_like=True, gc=False):
    id: str
    conversation: str
    input_ids: bytes
    """Little-endian int32."""
    loss_mask: bytes


class Batch(NamedTuple):
    """Some prepared samples. The arrays hold their tokens end to end."""

    rows: list[Row]
    input_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]

    @classmethod
    def of(cls, batch: pa.RecordBatch) -> Self:
        ids = np.asarray(batch["input_ids"].flatten(), "<i4")
        mask = np.asarray(batch["loss_mask"].flatten(), np.bool_)
        edges = pairwise([0, *np.cumsum(batch["input_ids"].value_lengths()).tolist()])
        names = batch["id"].to_pylist(), batch["conversation"].to_pylist()
        rows = [
            Row(name, conversation, ids[start:stop].tobytes(), mask[start:stop].tobytes())
            for name, conversation, (start, stop) in zip(*names, edges, strict=True)
        ]
        return cls(rows, ids, mask)


class Spill:
    def __init__(self) -> None:
        self._file = ScratchFile()
        self._offsets = array("q", [0])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, number: int) -> Row:
        start, stop = self._offsets[number : number + 2]
        return msgspec.msgpack.decode(self._file.read(start, stop - start).data, type=Row)

    def extend(self, rows: Iterable[Row | None]) -> None:
        """None takes a row's number, and no room."""
        encoded = [msgspec.msgpack.encode(row) if row else b"" for row in rows]
        for each in encoded:
            self._offsets.append(self._offsets[-1] + len(each))
        self._file.append(b"".join(encoded))
