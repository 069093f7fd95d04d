"""A file of conversations, with the manifest and the rejects that stand beside it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from ..core.atomic import atomic_file, remove_abandoned
from ..core.errors import DraftcacheError, UsageError
from ..core.manifest import Manifest, differences
from ..core.store import Location, expanded
from .accounting import Counts, Tally, rejects_file
from .selection_formats import WRITERS

_OTHER_OUT = "Choose another --out, or add --overwrite to replace it."


class Contents(Counts, frozen=True, kw_only=True):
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
    contents: Contents | None = None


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
    ) -> Contents | None:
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
        check: Callable[[Contents], None] | None = None,
    ) -> Contents:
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
            contents = Contents(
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

    def summary(self, contents: Contents, *, up_to_date: bool) -> SelectSummary:
        return SelectSummary(
            **{name: getattr(contents, name) for name in Counts.__struct_fields__},
            out=self.path,
            sha256=contents.sha256,
            rejects=self.rejects if contents.rejected else None,
            up_to_date=up_to_date,
        )

    def _finished(self, wanted: SelectionManifest) -> Contents | None:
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
