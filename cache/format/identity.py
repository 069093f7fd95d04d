"""Knows a cache by what it holds, and not by its bytes, which a repair or a recode may change."""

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
    arithmetic = {k: v for k, v in manifest.arithmetic.items() if k != "compute_dtype"}
    states = manifest.layers, manifest.dtype, manifest.lossy_codecs, arithmetic
    return fingerprint([samples, manifest.verifier.identity, *states])


def version1_names(manifest: CacheManifest, index: IndexRecord) -> dict[str, int]:
    """As `CacheManifest.formerly`, with the name that a version 1 cache has now."""
    if manifest.prepared_by == "content":
        return manifest.formerly
    return {index.fingerprint: sum(shard.samples for shard in index.shards)} | manifest.formerly
