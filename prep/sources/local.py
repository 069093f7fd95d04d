"""Files, folders and globs on this machine."""

import glob
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from ...core.console import Progress, note, warn
from ...core.errors import DraftcacheError
from ...core.manifest import fingerprint
from .files import is_parquet, looks_like_rows, row_count
from .splits import (
    default_split,
    has_data_suffix,
    is_bookkeeping,
    named_after,
    no_such_split,
    splits_by_name,
)


@dataclass(frozen=True)
class LocalShard:
    name: str
    file: Path

    def path(self) -> Path:
        return self.file

    def stated_rows(self) -> int | None:
        return row_count(self.file, self.name) if is_parquet(self.file) else None


@dataclass(frozen=True)
class LocalSource:
    name: str
    shards: Sequence[LocalShard]

    def identity(self) -> dict[str, Any]:
        sizes = [shard.file.stat().st_size for shard in self.shards]
        digests = []
        with Progress("Fingerprinting", sum(sizes) // 10**6, "MB", visible=sum(sizes) > 1e9) as bar:
            for shard, size in zip(self.shards, sizes, strict=True):
                with shard.file.open("rb") as file:
                    digests.append(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())  # type: ignore[arg-type]
                bar.advance(size // 10**6)
        return {"content": fingerprint(digests)[:32]}


def open_local(name: str, split: str | None) -> LocalSource | None:
    """None if nothing on disk goes by this name."""
    pattern = os.path.expanduser(name)  # noqa: PTH111  It may be a glob.
    if os.path.lexists(pattern):
        files = _files_at(Path(pattern), split)
    else:
        matches = [Path(match) for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207
        kept = (path for path in matches if not is_bookkeeping(path.name))
        files = sorted({file for path in kept for file in _files_at(path, split)}, key=_posix)
        if not matches:
            return None
    if not files:
        raise DraftcacheError(
            f"{name} holds no data files.", "Give parquet, Arrow, JSON or JSON Lines files."
        )
    return LocalSource(name, [LocalShard(_showable(file), file) for file in files])


def _files_at(path: Path, split: str | None) -> list[Path]:
    if path.is_dir():
        return [path / name for name in _of_split(path, _data_files(path), split)]
    if not path.is_file():
        raise DraftcacheError(
            f"{path} is a pipe, a device or a broken link.",
            "Save the rows to a file, and give that: sources are read more than once.",
        )
    return [path]


def _data_files(folder: Path) -> list[str]:
    found = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207  It follows links.
    names = sorted(Path(name).as_posix() for name in found if not (folder / name).is_dir())
    data = []
    for name in names:
        if is_bookkeeping(name) or _is_datasets_scratch(folder / name):
            continue
        if has_data_suffix(name) or _holds_rows(folder / name):
            data.append(name)
        else:
            note(f"Left out {folder / name}, which is not a data file.")
    return data


def _holds_rows(path: Path) -> bool:
    is_other = path.suffix in (".md", ".toml", ".ini", ".cfg", ".ipynb", ".log")
    return path.is_file() and not is_other and looks_like_rows(path)


def _is_datasets_scratch(path: Path) -> bool:
    """`Dataset.map` leaves its results beside a saved data set's own files."""
    return path.match("cache-*.arrow") and path.with_name("state.json").exists()


def _of_split(folder: Path, names: list[str], split: str | None) -> list[str]:
    splits = splits_by_name(names)
    if split is None and (folder / "dataset_dict.json").exists() and splits:
        split = default_split(str(folder), splits)
        note(f"Taking the split {split} of {folder}.")
    if split is None:
        return names
    if chosen := splits.get(split) or named_after(split, names):
        return chosen
    if splits.keys() - {"data", "part"}:
        raise no_such_split(str(folder), split, splits)
    warn(f"{folder} has no splits, so all of it is read.")
    return names


def _posix(path: Path) -> str:
    return path.as_posix()


def _showable(path: Path) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
