"""How much some shards hold, and how large they are under each codec. Imports no torch."""

from collections.abc import Collection
from typing import Any, Self

import msgspec

from .codecs import CODECS
from .codecs.sizes import States
from .format.records import Shard
from .format.shard import HEADER_BYTES

_BYTES_PER_SAMPLE = 370
_BYTES_PER_SHARD = HEADER_BYTES + 900
_BYTES_PER_CACHE = 4000
_TEXT_BYTES_PER_TOKEN = 6


class Totals(msgspec.Struct, frozen=True, kw_only=True):
    """What some shards hold, or will."""

    shards: int
    samples: int
    tokens: int
    stored_tokens: int
    """With each shared prefix counted once."""
    text_bytes: int
    """About what the samples' ids and token ids take, written out."""

    @classmethod
    def of(cls, shards: Collection[Shard]) -> Self:
        tokens = sum(shard.tokens for shard in shards)
        return cls(
            shards=len(shards),
            samples=sum(shard.samples for shard in shards),
            tokens=tokens,
            stored_tokens=sum(shard.stored_tokens for shard in shards),
            text_bytes=_TEXT_BYTES_PER_TOKEN * tokens,
        )

    def counts(self) -> dict[str, Any]:
        """Those that reports show."""
        return {
            name: getattr(self, name) for name in ("shards", "samples", "tokens", "stored_tokens")
        }

    def bytes_by_codec(
        self, shape: tuple[int, int], dtype: str, computed_in: str = "float32"
    ) -> dict[str, int]:
        """The shards, their records and the index. `shape` is one token's: taps + 1, and hidden."""
        states = States(*shape, dtype, computed_in)
        sizes = {name: codec.size(states) for name, codec in CODECS.items()}
        return {
            name: round(self.stored_tokens * size.per_token)
            + self.samples * (size.per_sample + _BYTES_PER_SAMPLE)
            + self.shards * (size.per_shard + _BYTES_PER_SHARD)
            + self.text_bytes
            + _BYTES_PER_CACHE
            for name, size in sizes.items()
        }


def calibration_bytes(shape: tuple[int, int], dtype: str) -> dict[str, int]:
    """For each codec that is fitted to a cache."""
    states = States(*shape, dtype, dtype)
    return {name: codec.size(states).calibration for name, codec in CODECS.items() if codec.fitted}
