"""Counts and hashes a source's rows, so that a recipe can tell when they have changed."""

import hashlib
import json
from typing import Any

from ...core.console import Progress
from ..parsing.values import Unusable, value_of
from ..rows import Data
from .order import Shards
from .source import Source


def rows_and_sha256(source: Source) -> tuple[int, str]:
    """The same however the rows are sharded, spaced or stored. Recipes hold it, so it is fixed."""
    shards, digest, count = Shards(source.shards), hashlib.sha256(), 0
    with Progress("Hashing the source", shards.stated_count(None), "rows") as progress:
        for row in progress.track(shards.in_turn(None, list)):
            digest.update(_canonical_line(row.data))
            count += 1
    return count, digest.hexdigest()


def _canonical_line(data: Data) -> bytes:
    try:
        value = _as_a_table_holds(value_of(data))
    except Unusable:
        value = None
    return json.dumps(value, sort_keys=True).encode() + b"\n"


def _as_a_table_holds(value: Any) -> Any:
    """A table can't tell a null from a missing field, nor 1 from 1.0."""
    if isinstance(value, dict):
        return {name: _as_a_table_holds(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_a_table_holds(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
