"""One split of a hub data set, at one commit."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsspec.utils import glob_translate

from ...core.errors import DraftcacheError
from ...core.records import fingerprint
from . import hub_client
from .hub_client import Listing
from .splits import (
    default_split,
    has_data_suffix,
    is_bookkeeping,
    named_after,
    no_such_split,
    splits_by_name,
)


@dataclass(frozen=True)
class HubFile:
    listing: Listing
    filename: str

    @property
    def name(self) -> str:
        return f"{self.listing.dataset}/{self.filename}"

    def path(self) -> Path:
        return hub_client.download(self.listing, self.filename)

    def stated_rows(self) -> int | None:
        is_parquet = self.filename.lower().endswith(".parquet")
        return hub_client.rows_in_footer(self.listing, self.filename) if is_parquet else None


@dataclass(frozen=True)
class HubSource:
    name: str
    commit: str
    split: str
    files: Sequence[HubFile]

    def identity(self) -> dict[str, Any]:
        names = fingerprint([file.filename for file in self.files])[:32]
        return {"dataset": self.name, "revision": self.commit, "split": self.split, "files": names}


def open_hub(
    dataset: str, split: str | None, revision: str | None, patterns: Mapping[str, str] | None
) -> HubSource:
    """`patterns` gives each split's files, in place of the data set's card and file names."""
    listing = hub_client.list_dataset(dataset, revision or "main")
    names = sorted(name for name in listing.sizes if has_data_suffix(name))
    names = [name for name in names if not is_bookkeeping(name)]
    if not names:
        raise DraftcacheError(
            f"{dataset} holds no parquet, Arrow, JSON or JSON Lines files.",
            "Convert it to one of those, or try --revision refs/convert/parquet.",
        )
    declared = _matching(patterns.items() if patterns else _card_patterns(listing.configs), names)
    splits = declared or splits_by_name(names) or {"train": names}
    split = split or default_split(dataset, splits)
    files = splits.get(split) or ([] if declared else named_after(split, names))
    if not files:
        raise no_such_split(dataset, split, splits)
    return HubSource(dataset, listing.commit, split, [HubFile(listing, file) for file in files])


def _matching(patterns: Iterable[tuple[str, str]], names: list[str]) -> dict[str, list[str]]:
    splits: dict[str, set[str]] = {}
    for split, pattern in patterns:
        matches = re.compile(glob_translate(re.sub(r"(^|/)\./", r"\1", pattern))).match
        splits.setdefault(split, set()).update(filter(matches, names))
    return {split: sorted(files) for split, files in splits.items() if files}


def _card_patterns(configs: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """The splits that a card declares. Outside its default subset they are named SUBSET/SPLIT."""
    marked = [each for each in configs if each.get("default")]
    marked += [each for each in configs if each.get("config_name") == "default"]
    for config in configs:
        is_default = len(configs) == 1 or [config] == marked[:1]
        prefix = "" if is_default else f"{config.get('config_name')}/"
        folder = f"{str(config['data_dir']).strip('/')}/" if config.get("data_dir") else ""
        for split, paths in _card_entries(config.get("data_files") or (folder and "**")):
            for path in paths if isinstance(paths, list) else [paths]:
                yield f"{prefix}{split}", f"{folder}{path}"


def _card_entries(files: Any) -> Iterator[tuple[str, Any]]:
    for entry in files if isinstance(files, list) else [files]:
        if isinstance(entry, dict) and "path" in entry:
            yield entry.get("split", "train"), entry["path"]
        elif isinstance(entry, dict):
            yield from entry.items()
        elif entry:
            yield "train", entry
