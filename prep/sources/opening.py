"""Tells from its name what kind of source the user means."""

from importlib import resources
from pathlib import Path

from ...core.errors import DraftcacheError
from .local import LocalShard, LocalSource, open_local
from .source import Source

BUNDLED = Path(str(resources.files("draftcache.mappings")))
SAMPLE = "draftcache:sample"


def open_source(name: str, split: str | None, revision: str | None) -> Source:
    if name == SAMPLE:
        return LocalSource(name, [LocalShard(name, BUNDLED / "sample.jsonl")])
    if local := open_local(name, split):
        return local
    raise DraftcacheError(f"{name} does not exist.", "Check the path.")
