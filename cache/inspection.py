"""What a cache holds and what made it, from its records alone."""

import msgspec

from ..core.store import Location, Store
from .files import CheckedFile
from .manifest import SEAL, SHARD_RECORDS, VERIFIER_RECORD, CacheManifest, shard_number
from .records import SetAside, Shard, ShardRecord, VerifierRecord, read_seal
from .sizes import ITEM_BYTES
from .threads import in_threads


class CacheReport(msgspec.Struct, frozen=True, kw_only=True):
    """Of an unfinished cache, the counts are those of the shards that it has."""

    finished: bool
    fingerprint: str | None
    model: str
    revision: str | None
    prepared: str
    """The prepared data's fingerprint."""
    engine: str
    layers: tuple[int, ...]
    hidden_size: int
    dtype: str
    codec: str
    earlier_codecs: tuple[str, ...]
    shards: int
    planned_shards: int
    samples: int
    tokens: int
    supervised_tokens: int
    stored_tokens: int
    bytes: int
    """Of the shards and the index."""
    plain_bytes: int
    """What every sample's states would take in the stored dtype, with nothing shared."""
    verifier_bytes: int
    codec_error: dict[str, float]
    """The mean relative error a token, as measured on writing, in each tap and in `final`."""
    set_aside: list[SetAside]


def inspect_cache(location: Location) -> CacheReport:
    store = Store(location)
    manifest = CacheManifest.read(store)
    seal = read_seal(store, manifest) if store.exists(SEAL) else None
    shards = seal.shards if seal else _committed(store, manifest)
    tokens, stored = sum(s.tokens for s in shards), sum(s.stored_tokens for s in shards)
    slots, hidden = manifest.state_shape
    return CacheReport(
        finished=seal is not None,
        fingerprint=seal.fingerprint if seal else None,
        model=manifest.verifier.model,
        revision=manifest.verifier.revision,
        prepared=manifest.prepared,
        engine=manifest.engine,
        layers=manifest.layers,
        hidden_size=hidden,
        dtype=manifest.dtype,
        codec=manifest.codec,
        earlier_codecs=manifest.earlier_codecs,
        shards=len(shards),
        planned_shards=manifest.shards,
        samples=sum(shard.samples for shard in shards),
        tokens=tokens,
        supervised_tokens=sum(shard.supervised_tokens for shard in shards),
        stored_tokens=stored,
        bytes=sum(shard.file.size for shard in shards) + (seal.index.size if seal else 0),
        plain_bytes=tokens * slots * hidden * ITEM_BYTES[manifest.dtype],
        verifier_bytes=sum(file.size for file in _verifier_files(store, manifest)),
        codec_error={
            name: sum(shard.errors[slot] for shard in shards) / max(stored, 1)
            for slot, name in enumerate(manifest.slot_names)
        },
        set_aside=sorted(sample for shard in shards for sample in shard.set_aside),
    )


def _committed(store: Store, manifest: CacheManifest) -> list[Shard]:
    numbers = [shard_number(name) for name in store.glob(SHARD_RECORDS)]
    return list(in_threads(lambda n: ShardRecord.numbered(store, manifest, n).shard, numbers))


def _verifier_files(store: Store, manifest: CacheManifest) -> list[CheckedFile]:
    if not store.exists(VERIFIER_RECORD):
        return []
    record = VerifierRecord.read(store, VERIFIER_RECORD, manifest.origin)
    return [record.weights, *record.files]
