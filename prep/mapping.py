"""Mapping files: lists of row numbers."""

import hashlib
import io
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..core.errors import DamageError, DraftcacheError
from ..core.store import expanded
from .mapping_text import column_of_numbers, whole_number

Numbers = NDArray[np.int64]

_REMEDY = "A mapping holds whole row numbers, counted from 0."


@dataclass(frozen=True)
class Mapping:
    path: Path
    sha256: str
    numbers: Numbers
    lines: Sequence[int] | None
    """The line that each entry is on, in a text file."""

    def check_range(self, total: int) -> None:
        if len(beyond := np.flatnonzero(self.numbers >= total)):
            raise DraftcacheError(
                f"{self.place(beyond[0])} asks for row {self.numbers[beyond[0]]}, "
                f"but the sources have {total:,} rows, numbered from 0.",
                "Check that the sources, --split and --revision are those it was made for.",
            )

    def place(self, index: int) -> str:
        where = f"line {self.lines[index]}" if self.lines else f"entry {index + 1}"
        return f"{self.path}, {where}"


def read_mapping(path: Path) -> Mapping:
    path = expanded(path)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DraftcacheError(
            f"Could not read the mapping {path}: {error.strerror}.", "Check the path."
        ) from error
    lines = None
    if data.startswith(b"\x93NUMPY"):
        numbers = _from_npy(path, data)
    elif (text := _as_text(data, path.suffix.lower())) is None:
        numbers = _from_int32(path, data)
    else:
        numbers, lines = _from_text(path, text)
    mapping = Mapping(path, hashlib.sha256(data).hexdigest(), numbers, lines)
    if not len(numbers):
        raise DraftcacheError(f"The mapping {path} has no entries.", _REMEDY)
    if len(negative := np.flatnonzero(numbers < 0)):
        raise _bad_entry(mapping.place(negative[0]), numbers[negative[0]])
    return mapping


def _from_int32(path: Path, data: bytes) -> Numbers:
    if len(data) % 4:
        raise DamageError(
            f"{path} is cut short in entry {len(data) // 4 + 1}: "
            f"{len(data):,} bytes are not a whole number of 4-byte entries.",
            "Copy or download it again.",
        )
    numbers = np.frombuffer(data, "<i4").astype(np.int64)
    if len(numbers) >= 10 and len(numbers) % 2 == 0 and numbers.any() and not numbers[1::2].any():
        raise DraftcacheError(
            f"Every second entry of {path} is 0, so it seems to hold int64.",
            "Save it as little-endian int32, or as .npy.",
        )
    return numbers


def _from_npy(path: Path, data: bytes) -> Numbers:
    try:
        values = np.load(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # Its header is a Python literal, which fails in many ways.
        raise DamageError(f"Could not read {path}: {error}.", "Save it again.") from error
    if values.dtype.kind not in "iuf" or sum(size > 1 for size in values.shape) > 1:
        raise DraftcacheError(
            f"{path} holds {values.dtype} in the shape {values.shape}, not a list of numbers.",
            _REMEDY,
        )
    values = values.ravel()
    with np.errstate(invalid="ignore"):
        numbers: Numbers = values.astype(np.int64)
    if len(wrong := np.flatnonzero(numbers != values)):
        raise _bad_entry(f"{path}, entry {wrong[0] + 1}", values[wrong[0]])
    return numbers


def _as_text(data: bytes, suffix: str) -> str | None:
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    text = data.decode(encoding, errors="replace")
    is_binary = suffix == ".bin" or ("\0" in text and suffix not in (".txt", ".csv", ".tsv"))
    return None if is_binary else text


def _from_text(path: Path, text: str) -> tuple[Numbers, Sequence[int]]:
    numbers, lines = array("q"), array("q")
    for line, cell in column_of_numbers(path, text):
        number = whole_number(cell)
        if number is None or abs(number) >= 2**63:
            raise _bad_entry(f"{path}, line {line}", repr(cell[:40]))
        numbers.append(number)
        lines.append(line)
    return np.array(numbers, np.int64), lines


def _bad_entry(place: str, value: object) -> DraftcacheError:
    return DraftcacheError(f"{place} holds {value}, which is not a row number.", _REMEDY)
