"""A file of conversations, with the manifest and the rejects that stand beside it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from ...core.errors import DraftcacheError, UsageError
from ...core.manifest import Manifest, differences
from ...core.parallel import batched_by
from ...core.store import Location, atomic_file, expanded, remove_abandoned
from ..conversation import Conversation
from ..rows import Counts, Tally, rejects_file

_OTHER_OUT = "Choose another --out, or add --overwrite to replace it."
_ROW_GROUP_BYTES = 8 * 2**20
_BYTES_PER_WRITE = 2**18
_FUNCTION = pa.struct({"name": pa.string(), "arguments": pa.string()})
_CALL = pa.struct({"id": pa.string(), "type": pa.string(), "function": _FUNCTION})
_MESSAGE = pa.struct(
    {
        "role": pa.string(),
        "content": pa.string(),
        "reasoning_content": pa.string(),
        "tool_calls": pa.list_(_CALL),
        "tool_call_id": pa.string(),
        "name": pa.string(),
        "weight": pa.int8(),
        "finish_reason": pa.string(),
        "follow_up": pa.bool_(),
    }
)
# Tools are JSON text, because no one column type fits every tool's parameters.
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "messages": pa.list_(_MESSAGE),
        "tools": pa.string(),
        "category": pa.string(),
    }
)


class SelectionContents(Counts, frozen=True, kw_only=True):
    size: int
    sha256: str
    """Of the file."""
    jsonl_sha256: str
    """Of its rows as JSON Lines, whichever form the file has. Recipes pin this one."""


class SelectionManifest(Manifest, frozen=True, kw_only=True):
    KIND = "selection"
    FILES = ()
    INFORMATIVE = ("sources", "contents")

    command: str
    inputs: dict[str, Any]
    sources: list[str]
    contents: SelectionContents | None = None


class SelectSummary(Counts, frozen=True, kw_only=True):
    out: Path
    sha256: str
    rejects: Path | None
    up_to_date: bool
    """True if the file was there already, made from the same inputs."""

    def lines(self) -> Iterator[str]:
        yield from super().lines()
        if self.rejects:
            yield f"Each rejected row's place and reason are in {self.rejects}."
        yield f"{self.out} is up to date." if self.up_to_date else f"Wrote {self.out}."


def manifest_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.manifest.json")


def read_manifest(path: Path) -> SelectionManifest | None:
    sidecar = manifest_path(path)
    if not sidecar.exists():
        return None
    return SelectionManifest.from_bytes(sidecar.read_bytes(), str(sidecar))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def refuse_inputs(path: Path, inputs: Iterable[Path]) -> None:
    if path.exists() and any(path.samefile(each) for each in inputs):
        raise UsageError(
            f"{path} is one of the inputs, and is never replaced.",
            "Write to another file, outside the folders that are read.",
        )


class SelectionFile:
    """Call `claim`, and then `write` unless the work is done."""

    def __init__(self, out: Location) -> None:
        self.path = expanded(out)
        if self.path.suffix.lower() not in WRITERS or self.path.is_dir() or "://" in str(out):
            raise UsageError(
                f"--out can't be {out}.", "Name a local file that ends in .jsonl or .parquet."
            )
        self.rejects = self.path.with_name(f"{self.path.name}.rejects.jsonl")

    def claim(
        self, wanted: SelectionManifest, inputs: list[Path], *, overwrite: bool
    ) -> SelectionContents | None:
        """What the file holds if it is just what `wanted` describes; None if it is to be made."""
        for path in (self.path, self.rejects, manifest_path(self.path)):
            refuse_inputs(path, inputs)
        remove_abandoned(self.path.parent, recursive=False)
        try:
            return self._finished(wanted)
        except DraftcacheError:
            if overwrite:
                return None
            raise

    def write(
        self,
        wanted: SelectionManifest,
        lines: Callable[[Tally], Iterable[bytes]],
        *,
        strict: bool = False,
        check: Callable[[SelectionContents], None] | None = None,
    ) -> SelectionContents:
        """`lines` gives the rows as JSON Lines, and counts them. `check` may refuse the result."""
        digest = hashlib.sha256()

        def hashed(tally: Tally) -> Iterator[bytes]:
            for line in lines(tally):
                digest.update(line)
                yield line

        suffix = self.path.suffix.lower()
        with atomic_file(self.path) as file, rejects_file(self.rejects) as rejects:
            tally = Tally(strict=strict, rejects=rejects)
            WRITERS[suffix](file, hashed(tally))
            tally.require_kept()
            file.flush()
            contents = SelectionContents(
                **msgspec.structs.asdict(tally.counts()),
                size=file.tell(),
                sha256=digest.hexdigest() if suffix == ".jsonl" else sha256_of(Path(file.name)),
                jsonl_sha256=digest.hexdigest(),
            )
            if check:
                check(contents)
            # The manifest goes first, so that a kill never leaves a file that looks like another's.
            with atomic_file(manifest_path(self.path)) as sidecar:
                sidecar.write(msgspec.structs.replace(wanted, contents=contents).to_bytes())
        return contents

    def summary(self, contents: SelectionContents, *, up_to_date: bool) -> SelectSummary:
        return SelectSummary(
            **{name: getattr(contents, name) for name in Counts.__struct_fields__},
            out=self.path,
            sha256=contents.sha256,
            rejects=self.rejects if contents.rejected else None,
            up_to_date=up_to_date,
        )

    def _finished(self, wanted: SelectionManifest) -> SelectionContents | None:
        found = read_manifest(self.path)
        if not self.path.exists():
            return None
        if found is None or found.contents is None:
            raise DraftcacheError(
                f"{self.path} exists, and draftcache did not write it.", _OTHER_OUT
            )
        if changes := differences(found, wanted):
            said = "; ".join(change.removeprefix("inputs.") for change in changes)
            raise DraftcacheError(f"{self.path} was made with other inputs: {said}.", _OTHER_OUT)
        if sha256_of(self.path) != found.contents.sha256:
            raise DraftcacheError(f"{self.path} has changed since it was written.", _OTHER_OUT)
        return found.contents


def as_line(conversation: Conversation) -> bytes:
    return msgspec.json.encode(conversation) + b"\n"


def _write_jsonl(file: BinaryIO, lines: Iterable[bytes]) -> None:
    file.writelines(map(b"".join, batched_by(lines, len, _BYTES_PER_WRITE)))


def _write_parquet(file: BinaryIO, lines: Iterable[bytes]) -> None:
    with pq.ParquetWriter(file, _SCHEMA, compression="zstd", use_dictionary=False) as writer:
        for group in batched_by(lines, len, _ROW_GROUP_BYTES):
            writer.write_table(pa.Table.from_pylist([*map(_cells, group)], _SCHEMA))


def _cells(line: bytes) -> dict[str, Any]:
    row: dict[str, Any] = msgspec.json.decode(line)
    if "tools" in row:
        row["tools"] = msgspec.json.encode(row["tools"]).decode()
    return row


WRITERS: dict[str, Callable[[BinaryIO, Iterable[bytes]], None]] = {
    ".jsonl": _write_jsonl,
    ".parquet": _write_parquet,
}
