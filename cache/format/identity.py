"""Knows a cache by what it holds, and not by its bytes, which a repair or a recode may change."""

from typing import Any

from ...core.parallel import ordered_map
from ...core.records import fingerprint
from ...core.store import Store
from ...prep.prepared.format import combined
from .manifest import CacheManifest
from .records import IndexRecord, ShardRecord
from .shard import content_of


def content_fingerprint(store: Store, manifest: CacheManifest, index: IndexRecord) -> str:
    """Of the samples, the verifier, the taps, and all that changed the states beyond rounding."""

    def read_content(number: int) -> str:
        return content_of(store, ShardRecord.numbered(store, manifest, number))

    recorded = [shard.content for shard in index.shards if shard.content]
    unrecorded = [number for number, shard in enumerate(index.shards) if not shard.content]
    samples = combined([*recorded, *ordered_map(read_content, unrecorded)])
    states = manifest.layers, manifest.dtype, manifest.lossy_codecs, changes_to_states(manifest)
    return fingerprint([samples, manifest.verifier.identity, *states])


def changes_to_states(manifest: CacheManifest) -> dict[str, Any]:
    """The engine's settings that do more than round differently."""
    return {name: value for name, value in manifest.arithmetic.items() if name != "compute_dtype"}


def version1_names(manifest: CacheManifest, index: IndexRecord) -> dict[str, int]:
    """As `CacheManifest.formerly`, with the name that a version 1 cache has now."""
    if manifest.prepared_by == "content":
        return manifest.formerly
    return {index.fingerprint: sum(shard.samples for shard in index.shards)} | manifest.formerly
