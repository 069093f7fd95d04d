"""--where: polars judges the rows, a batch at a time, and no verdict depends on the batch."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, product
from typing import Any

import polars as pl
import pyarrow as pa

from ...core.errors import DraftcacheError
from ..parsing.values import as_json, brief, fold, unwrapped, value_of
from ..rows import FILTERED, Data, Rejected, Rejection
from ..sources import Source
from ..sources.reading import Reading, Verdicts
from .condition import POLARS_ERRORS, Condition, Path, first_line

ROWS_TO_FIND_A_COLUMN = 100_000
UNFIT = "unfit for --where"

_ROWS_TO_JUDGE_BY = 1024
_TRY_CAST = "TRY_CAST(x AS DOUBLE) makes a number of a value, or else NULL."
_MOST_TRIES = 1024
_NUMBER = re.compile(r"\s*[-+]?(?:(\d{1,18})|(?:\d++\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*", re.I | re.A)
_DTYPES = {bool: pl.Boolean, int: pl.Int64, float: pl.Float64, str: pl.String}
# A missing value has no type, and any that suits the condition gives the same verdict.
_TYPES_OF_NULL = (pl.Null, pl.String, pl.List(pl.String), pl.Float64, pl.List(pl.Int64), pl.Boolean)


class Where:
    def __init__(self, text: str) -> None:
        self._condition = Condition(text)
        self._paths = self._condition.paths
        self._roots = {
            fold(name) for whole, path in self._paths.items() for name in (whole, str(path[0]))
        }
        self._missing: dict[str, dict[str, None]] = {}
        """Each column that no row has shown yet, with the names that stood where it might have."""
        self._columns: dict[str, None] = {}

    def check(self, sources: Sequence[Source]) -> None:
        """A column that a source lacks would drop all of its rows, and is mostly a misspelling."""
        missing = [self._missing_from(source) for source in sources]
        for source, lacking in zip(sources, missing, strict=True):
            for name, real in lacking.items():
                is_elsewhere = any(name not in each for each in missing)
                if not (is_elsewhere and self._condition.expects_nulls):
                    raise DraftcacheError(
                        f"--where names {brief(name)}, which {source.name} does not have. "
                        f"It has: {', '.join(real)}.",
                        f"To keep that source's rows, add: OR {name} IS NULL"
                        if is_elsewhere
                        else "Use one of those. Text goes in single quotes, as in lang = 'en'.",
                    )

    def _missing_from(self, source: Source) -> dict[str, list[str]]:
        self._missing, self._columns = {name: {} for name in self._paths}, {}
        reading = Reading(lambda _: [], self)
        rows = (data for file in source.files for _, data in file.read(reading))
        opening = list(islice(rows, _ROWS_TO_JUDGE_BY))
        unfit = [row for row in opening if isinstance(row, Rejection) and row.reason == UNFIT]
        for _ in islice(rows, ROWS_TO_FIND_A_COLUMN - len(opening)):
            if not self._missing:
                break
        missing, self._missing = self._missing, {}
        none_passed = all(isinstance(row, Rejection) for row in opening)
        if none_passed and 2 * len(unfit) > len(opening) and not missing:
            raise DraftcacheError(f"--where doesn't suit {source.name}.", unfit[0].detail)
        return {n: [*(real or self._columns)] for n, real in missing.items() if self._columns}

    def columns(self, names: list[str]) -> list[str]:
        if self._missing:
            self._columns |= dict.fromkeys(names)
        return [name for name in names if fold(name) in self._roots]

    def of_table(self, batch: pa.RecordBatch) -> Verdicts | None:
        if not (names := self.columns(batch.schema.names)):
            return self.of_rows([{}]) * len(batch)
        try:
            table = {each.name: each for each in pl.DataFrame(batch.select(names))}
            columns = {name: self._column(table, name) for name in self._paths}
            if any(column is None for column in columns.values()):
                return None
            return self._verdicts(pl.DataFrame(columns))
        except POLARS_ERRORS:
            return None

    def _column(self, table: dict[str, pl.Series], name: str) -> pl.Series | None:
        column = None
        for step in _path_among(table, name, self._paths[name]):
            if column is not None and isinstance(step, int) and column.dtype == pl.List and step:
                column = column.list.get(step - 1, null_on_oob=True)
                continue
            if column is not None:
                is_struct = column.dtype == pl.Struct
                table = {each.name: each for each in column.struct.unnest()} if is_struct else {}
            if (key := _key_among(table, step)) is None:
                return None
            column = table[key]
        self._missing.pop(name, None)
        if column is not None and column.dtype.is_float():
            return column.fill_nan(None)  # polars takes NaN for the largest number.
        return column

    def of_rows(self, rows: list[Data], *, is_csv: bool = False) -> Verdicts:
        """Rows are grouped by the types of their values. One that is broken passes, to be named."""
        groups = defaultdict(list)
        for at, data in enumerate(rows):
            with suppress(Rejected):
                row = unwrapped(value_of(data))
                row = row if isinstance(row, dict) else {"messages": row}
                readings = [_readings(self._value(row, name), is_csv) for name in self._paths]
                types = tuple(tuple(map(_type_of, each)) for each in readings)
                groups[types].append((at, readings))
        verdicts: Verdicts = [None] * len(rows)
        for types, group in groups.items():
            found = self._of_group(types, [readings for _, readings in group])
            for (at, _), verdict in zip(group, found, strict=True):
                verdicts[at] = verdict
        return verdicts

    def _value(self, row: dict[str, Any], name: str) -> Any:
        value: Any = row
        path = _path_among(row, name, self._paths[name])
        for depth, step in enumerate(path):
            value = unwrapped(value)
            if isinstance(step, int) and isinstance(value, list) and 0 < step <= len(value):
                value = value[step - 1]
            elif isinstance(value, dict) and (key := _key_among(value, step)) is not None:
                value = value[key]
            else:
                if name in self._missing:
                    self._columns |= dict.fromkeys(row)
                    self._missing[name] |= dict.fromkeys(_names_within(path[:depth], value))
                return None
        self._missing.pop(name, None)
        return value

    def _of_group(self, types: tuple[tuple[Any, ...], ...], rows: list[list[Any]]) -> Verdicts:
        """By the first reading of each column that suits the condition."""
        choices = [
            list(_as_series(name, own, [row[at] for row in rows]))
            for at, (name, own) in enumerate(zip(self._paths, types, strict=True))
        ]
        errors = []
        for columns in islice(product(*choices), _MOST_TRIES):
            frame = pl.DataFrame(columns)
            try:
                self._verdicts(frame.clear(1))
            except POLARS_ERRORS as error:
                errors.append(error)
            else:
                return self._each_alone_if_need_be(frame)
        return [self._unfit(errors[0], (each[0] for each in row)) for row in rows]

    def _each_alone_if_need_be(self, frame: pl.DataFrame) -> Verdicts:
        try:
            return self._verdicts(frame)
        except POLARS_ERRORS as error:
            if len(frame) == 1:
                return [self._unfit(error, frame.row(0))]
        halves = frame[: len(frame) // 2], frame[len(frame) // 2 :]
        return list(chain.from_iterable(map(self._each_alone_if_need_be, halves)))

    def _verdicts(self, frame: pl.DataFrame) -> Verdicts:
        return [None if holds else FILTERED for holds in self._condition.holds_in(frame)]

    def _unfit(self, error: BaseException, values: Iterable[Any]) -> Rejection:
        held = brief(dict(zip(self._paths, values, strict=True)))
        cause = f"On {held}, --where fails: {first_line(error)}."
        is_about_numbers = re.search(r"numeric|[if]64", cause)
        return Rejection(UNFIT, f"{cause} {_TRY_CAST}" if is_about_numbers else cause)


def _path_among(names: Collection[str], name: str, path: Path) -> Path:
    """A flattened table has a column that is called `a.b`."""
    return (name,) if len(path) > 1 and name in names else path


def _key_among(names: Collection[str], step: str | int) -> str | None:
    if step in names or isinstance(step, int):
        return step if isinstance(step, str) else None
    return next((name for name in names if fold(name) == fold(step)), None)


def _names_within(path: Path, value: Any) -> list[str]:
    prefix = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]
    return [f"{prefix}.{name}" for name in value] if path and isinstance(value, dict) else []


def _readings(value: Any, is_csv: bool) -> tuple[Any, ...]:
    """What a value may stand for. Text can spell another type, and in CSV it mostly does."""
    if type(value) is not str:
        return (_typed(value),)
    if number := _NUMBER.fullmatch(value):
        other: Any = int(value) if number[1] else float(value)
    elif len(value) < 6 and value.lower() in ("true", "false"):
        other = value.lower() == "true"
    elif value[:1] == "[" and isinstance(listed := unwrapped(value), list):
        return value, _typed(listed)
    else:
        return (value,)
    return (other, value) if is_csv else (value, other)


def _typed(value: Any) -> Any:
    """As a column can hold it. What has no one type becomes JSON text."""
    if type(value) is list:
        kinds = {type(_scalar(item)) for item in value} - {type(None)}
        convert = _scalar if len(kinds) < 2 else float if kinds == {int, float} else as_json
        return [None if item is None else convert(item) for item in value]
    return _scalar(value)


def _scalar(value: Any) -> Any:
    if type(value) is int and abs(value) >= 2**63:
        return float(str(value))
    return as_json(value) if isinstance(value, list | dict) else value


def _type_of(value: Any) -> Any:
    if type(value) is list:
        return list, next((type(item) for item in value if item is not None), None)
    return None if value is None else type(value)


def _as_series(name: str, types: tuple[Any, ...], rows: list[Any]) -> Iterator[pl.Series]:
    for at, kind in enumerate(types):
        dtypes: Iterable[Any]
        if isinstance(kind, tuple):
            dtypes = map(pl.List, [_DTYPES[kind[1]]] if kind[1] else _DTYPES.values())
        else:
            dtypes = [_DTYPES[kind]] if kind else _TYPES_OF_NULL
        for dtype in dtypes:
            yield pl.Series(name, [readings[at] for readings in rows], dtype)
