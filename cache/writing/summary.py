"""What `extract` and `recode` report."""

from typing import Self

import msgspec

from ...core.store import Store
from ..manifest import CacheManifest
from ..records import Seal, SetAside
from ..sizes import Volume
from .output import Output


class CacheSummary(msgspec.Struct, frozen=True, kw_only=True):
    """Until the cache is finished, the counts are those planned for all of it."""

    out: str
    layers: tuple[int, ...]
    dtype: str
    codec: str
    samples: int
    tokens: int
    stored_tokens: int
    """With each shared prefix counted once."""
    shards: int
    estimated_bytes: dict[str, int]
    """Under each codec, without the verifier's files."""
    verifier_bytes: int
    """About what those add."""
    free_bytes: int | None
    """Before the run. None for an object store."""
    shards_written: int = 0
    """By this run."""
    finished: bool = False
    bytes: int | None = None
    """Of the shards and the index, once finished."""
    set_aside: tuple[SetAside, ...] = ()

    @classmethod
    def planned(
        cls,
        store: Store,
        manifest: CacheManifest,
        volume: Volume,
        sizes: dict[str, int],
        verifier_bytes: int,
    ) -> Self:
        return cls(
            out=str(store),
            layers=manifest.layers,
            dtype=manifest.dtype,
            codec=manifest.codec,
            samples=volume.samples,
            tokens=volume.tokens,
            stored_tokens=volume.stored_tokens,
            shards=volume.shards,
            estimated_bytes=sizes,
            verifier_bytes=verifier_bytes,
            free_bytes=store.free_bytes(),
        )

    def space_needed(self) -> dict[str, int]:
        return {codec: size + self.verifier_bytes for codec, size in self.estimated_bytes.items()}

    def after(self, output: Output, seal: Seal | None) -> Self:
        """With the results of a run."""
        shards = seal.shards if seal else output.shards.values()
        set_aside = sorted(each for shard in shards for each in shard.set_aside)
        summary = msgspec.structs.replace(
            self, shards_written=len(output.written), set_aside=tuple(set_aside)
        )
        if seal is None:
            return summary
        return msgspec.structs.replace(
            summary,
            finished=True,
            samples=sum(shard.samples for shard in shards),
            tokens=sum(shard.tokens for shard in shards),
            stored_tokens=sum(shard.stored_tokens for shard in shards),
            bytes=seal.index.size + sum(shard.file.size for shard in shards),
        )
