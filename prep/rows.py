"""A source's rows, and their accounts: each is kept, or rejected with its place and reason."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from ..core.errors import DraftcacheError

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


class Rejection(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Why a row can't be used."""

    reason: str
    """A few fixed words, to count by."""
    detail: str
    """A sentence about this row, with the remedy if there is one."""
    place: Place | None = None
    """Added by whoever knows which row it is."""

    def at(self, place: Place) -> "Rejection":
        return type(self)(self.reason, self.detail, place)

    def __str__(self) -> str:
        return f"{self.place}, {self.reason}: {self.detail}"


class LeftOut(Rejection, frozen=True):
    """A row with nothing wrong with it, which the user doesn't want."""


FILTERED = LeftOut("filtered", "")
EXCLUDED = LeftOut("excluded", "")


class Rejected(DraftcacheError):
    """Ends the work on one row. Where no row is to blame, it ends the run as any error does."""

    def __init__(self, reason: str, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.args = (reason, cause, remedy)  # What pickle passes back to __init__.
        self.rejection = Rejection(reason, f"{cause} {remedy}" if remedy else cause)


BROKEN_JSON = "broken JSON"
TOO_LARGE = Rejection("too large", f"The row is larger than {MAX_ROW_BYTES // 2**20} MiB.")
TOO_DEEP = Rejection("nested too deeply", f"The row nests more than {MAX_NESTING} levels deep.")

Data = bytes | dict[str, Any] | Rejection | LeftOut
"""The text of a JSON row, or the cells of a table's row as JSON values."""


class RawRow(msgspec.Struct, frozen=True, array_like=True):
    number: int
    """The row's place among all the sources' rows, from 0: what a mapping holds."""
    place: Place
    data: Data
    source: int = 0
    """Which of the sources it is from, counted from 0."""

    def size(self) -> int:
        """In bytes, roughly."""
        return len(msgspec.msgpack.encode(self.data))


class SourceShare(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    rows: int
    """Those that were kept."""
    supervised_tokens: int | None = None


class Counts(msgspec.Struct, frozen=True, kw_only=True):
    """Numbers of source rows."""

    read: int
    kept: int
    rejected: int
    reasons: dict[str, int]
    repairs: dict[str, int]
    filtered: int = 0
    """By --where."""
    excluded: int = 0
    """By --exclude."""
    sources: list[SourceShare] = []
    """Empty unless there are several."""
    ran_out: str | None = None
    """The source whose last row ended a mix."""

    def lines(self) -> Iterator[str]:
        left_out = {"filtered out": self.filtered, "excluded": self.excluded}
        apart = "".join(f", {how} {count:,}" for how, count in left_out.items() if count)
        yield f"Read {self.read:,} rows: kept {self.kept:,}, rejected {self.rejected:,}{apart}."
        for label, counts in (("Rejected", self.reasons), ("Repaired", self.repairs)):
            for name, count in counts.items():
                yield f"  {label}, {name}: {count:,}"
        yield from self.source_lines()
        if self.ran_out:
            yield f"The mix ended when {self.ran_out} ran out."

    def source_lines(self) -> Iterator[str]:
        supervised = sum(source.supervised_tokens or 0 for source in self.sources)
        for source in self.sources if self.kept else ():
            line = f"  From {source.name}: {source.rows:,} rows ({source.rows / self.kept:.1%})"
            if (tokens := source.supervised_tokens) is not None:
                line += f", {tokens:,} supervised tokens ({tokens / supervised:.1%})"
            yield line


class Tally:
    """Counts rows, and gives `rejects` a line of JSON for each one that is rejected."""

    def __init__(
        self,
        sources: Sequence[str] = (),
        *,
        strict: bool = False,
        rejects: Callable[[bytes], object] | None = None,
    ) -> None:
        self._sources = sources if len(sources) > 1 else ()
        self._strict, self._rejects = strict, rejects
        self._examples: dict[str, Rejection] = {}
        self.kept = 0
        self.kept_from: dict[int, int] = defaultdict(int)
        self.ran_out: str | None = None
        self._left_out = dict.fromkeys((FILTERED.reason, EXCLUDED.reason), 0)
        self.reasons: Counter[str] = Counter()
        self.repairs: Counter[str] = Counter()

    @property
    def rejected(self) -> int:
        return self.reasons.total()

    @property
    def read(self) -> int:
        return self.kept + self.rejected + sum(self._left_out.values())

    def keep(self, repairs: Iterable[str] = (), source: int = 0) -> None:
        self.kept += 1
        self.kept_from[source] += 1
        for repair in set(repairs):
            self.repairs[repair] += 1

    def reject(self, rejection: Rejection) -> None:
        if type(rejection) is LeftOut:
            self._left_out[rejection.reason] += 1
            return
        if self._strict:
            raise strict_error(rejection)
        self.reasons[rejection.reason] += 1
        self._examples.setdefault(rejection.reason, rejection)
        if self._rejects:
            entry = msgspec.to_builtins(rejection.place)
            entry |= {"reason": rejection.reason, "detail": rejection.detail}
            self._rejects(json.dumps(entry).encode() + b"\n")

    def require_kept(self) -> None:
        """Keeping nothing is a failure."""
        if self.kept:
            return
        if self.ran_out and not self.read:
            raise DraftcacheError(f"{self.ran_out} holds no rows.", "Check its path and the split.")
        if not self.read:
            raise DraftcacheError("The sources hold no rows.", "Check the paths and the split.")
        counts = self.counts().reasons
        lost = {name: count for name, count in self._left_out.items() if count} | counts
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in lost.items())
        raise DraftcacheError(
            f"No row was kept{f' from {self.ran_out}' if self.ran_out else ''}, "
            f"of {self.read:,} read ({reasons}).",
            f"For example, {self._examples[next(iter(counts))]}"
            if counts
            else "Loosen --where or --exclude, or read more rows.",
        )

    def counts(self) -> Counts:
        return Counts(
            read=self.read,
            kept=self.kept,
            rejected=self.rejected,
            reasons=_commonest_first(self.reasons),
            repairs=_commonest_first(self.repairs),
            filtered=self._left_out[FILTERED.reason],
            excluded=self._left_out[EXCLUDED.reason],
            sources=[
                SourceShare(name, self.kept_from[at]) for at, name in enumerate(self._sources)
            ],
            ran_out=self.ran_out,
        )


def _commonest_first(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def strict_error(rejection: Rejection) -> DraftcacheError:
    return DraftcacheError(
        f"Rejected {rejection}", "Mend that row, or leave out --strict to go on without it."
    )


def read_rejection(line: bytes) -> Rejection | None:
    """None unless `Tally` wrote this line."""
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        entry = json.loads(line)
        return Rejection(entry.pop("reason"), entry.pop("detail"), Place(**entry))
    return None
