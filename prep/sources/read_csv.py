"""Rows of CSV and TSV files, as spreadsheets and data frames save them."""

import ast
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from ...core.errors import DraftcacheError
from ..parsing.values import brief, fold
from ..rows import MAX_ROW_BYTES, TOO_LARGE, Data, Rejection

_DELIMITERS = ",\t;|"
_ROWS_TO_JUDGE_BY = 20
_HEAD_BYTES = 2**20
_USUAL_HEADINGS = {"prompt", "instruction", "question", "problem", "query", "input", "messages"}
_PYTHON_LIST = re.compile(r"\[(?:\{'\w+': |\[?['\"])")
_LISTS = ("messages", "conversations", "conversation", "turns", "tools", "history", "choices")
_PYTHON_MESSAGES = re.compile(r"\[\{'(?:role|from|content)': ")
_BAD_ROW = "broken CSV"


def csv_rows(read: Callable[[int], bytes], name: str) -> Iterator[tuple[int, Data]]:
    """Each row with the line that it starts on. Cells are text, and empty ones are null."""
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_ROW_BYTES))
    stream = io.BufferedReader(_Stream(read), _HEAD_BYTES)
    delimiter, header_line, is_spaced = _find_header(stream.peek().decode(errors="replace"))
    # A bad byte passes through, so that it costs its own row and no other.
    lines = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="")
    headings = None
    for line, cells in _records(lines, delimiter, is_spaced):
        if line == header_line and isinstance(cells, list):
            headings = _headings(cells, name)
        elif headings:
            yield line, cells if isinstance(cells, Rejection) else _row(headings, cells)


class _Stream(io.RawIOBase):
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read, self._held = read, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while len(self._held) < len(buffer) and (more := self._read(len(buffer))):
            self._held += more
        data, self._held = self._held[: len(buffer)], self._held[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)


def _records(
    lines: Iterator[str], delimiter: str, is_spaced: bool = False
) -> Iterator[tuple[int, list[str] | Rejection]]:
    """Those that are not blank. In TSV, a quote that pairs with none is mostly meant as text."""
    reader = csv.reader(
        lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=delimiter != "\t"
    )
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f"The quotes don't pair up in lines {line} to {reader.line_num}: {error}."
            yield line, TOO_LARGE if "limit" in str(error) else Rejection(_BAD_ROW, cause)
        else:
            if any(cell.strip(" \t\x1a") for cell in cells):
                yield line, cells


def _find_header(head: str) -> tuple[str, int, bool]:
    """The delimiter, the header's line, and whether a space follows each of its delimiters."""
    best, found = (False, False, 0, 0), (",", 0, False)
    for delimiter in _DELIMITERS:
        records = islice(_records(io.StringIO(head, newline=""), delimiter), _ROWS_TO_JUDGE_BY)
        rows = [(line, cells) for line, cells in records if isinstance(cells, list)]
        widths = Counter(len(cells) for _, cells in rows)
        for line, cells in rows:  # A title may stand above it.
            is_usual = not _USUAL_HEADINGS.isdisjoint(map(fold, cells))
            is_split = sum(map(bool, cells)) > 1
            if (likeness := (is_usual, is_split, widths[len(cells)], -line)) > best:
                is_spaced = is_split and all(cell.startswith(" ") for cell in cells[1:])
                best, found = likeness, (delimiter, line, is_spaced)
    return found


def _headings(cells: list[str], name: str) -> list[str]:
    headings = [cell.encode(errors="replace").decode().strip() for cell in cells]
    named = Counter(fold(heading) for heading in headings if heading)
    if repeated := [heading for heading, count in named.items() if count > 1]:
        raise DraftcacheError(f"{name} has two columns called {brief(repeated[0])}.", "Rename one.")
    return headings


def _row(headings: list[str], cells: list[str]) -> Data:
    while len(headings) > len(cells) and not headings[-1]:
        headings = headings[:-1]
    if len(cells) < len(headings) or any(cells[len(headings) :]):
        return Rejection(
            _BAD_ROW,
            f"The row has {len(cells)} cells, and the header has {len(headings)}. "
            "Put quotes around any text that holds the separator.",
        )
    try:
        size = len("".join(cells).encode())
    except UnicodeEncodeError:
        return Rejection("bad text", "The row is not valid UTF-8. Save the file as CSV UTF-8.")
    if size > MAX_ROW_BYTES:
        return TOO_LARGE
    return {name: _cell(name, cell) for name, cell in zip(headings, cells, strict=False) if name}


def _cell(name: str, text: str) -> str | None:
    """pandas writes a list as Python spells it. As JSON, it is read like any other."""
    if _PYTHON_MESSAGES.match(text) or (_PYTHON_LIST.match(text) and fold(name) in _LISTS):
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return json.dumps(ast.literal_eval(text))
    return text or None
