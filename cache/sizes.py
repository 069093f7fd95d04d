"""How large a cache will be, known before the verifier loads. Imports no torch."""

import msgspec

HEADER_BYTES = 512
Q8_GROUP = 32
ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}

# Mantissas don't compress. A sign and an exponent together come down to about this many bits.
_SIGN_AND_EXPONENT_BITS = 4.05
_MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23}
_LOSSLESS_BYTES_A_SAMPLE = 100
_BYTES_A_SAMPLE = 330
_BYTES_A_SHARD = HEADER_BYTES + 900
_BYTES_A_CACHE = 4000


class Volume(msgspec.Struct, frozen=True, kw_only=True):
    """What some shards hold."""

    shards: int
    samples: int
    tokens: int
    stored_tokens: int
    """With each shared prefix counted once."""
    text_bytes: int
    """The samples' ids and token ids, written out."""


def row_sections(codec: str, slots: int, hidden: int) -> list[int]:
    """The bytes in each of the three sections of a token's row, under a lossy codec."""
    if codec == "q8":
        return [2 * slots, slots * -(-hidden // Q8_GROUP), slots * hidden]
    return [2 * slots, -(-slots * hidden // 2), -(-hidden // 4)]


def bytes_by_codec(
    volume: Volume, shape: tuple[int, int], dtype: str, computed_in: str = "float32"
) -> dict[str, int]:
    """The shards, their records and the index. `shape` is one token's: taps + 1, and hidden."""
    values = shape[0] * shape[1]
    bits = _SIGN_AND_EXPONENT_BITS + min(_MANTISSA_BITS[dtype], _MANTISSA_BITS[computed_in])
    tokens, calibration = volume.stored_tokens, volume.shards * 4 * values
    states = {
        "raw": tokens * values * ITEM_BYTES[dtype],
        "lossless": round(tokens * values * bits / 8) + volume.samples * _LOSSLESS_BYTES_A_SAMPLE,
        "q8": tokens * sum(row_sections("q8", *shape)) + calibration,
        "q4": tokens * sum(row_sections("q4", *shape)) + calibration,
    }
    beside_states = (
        volume.text_bytes
        + volume.samples * _BYTES_A_SAMPLE
        + volume.shards * _BYTES_A_SHARD
        + _BYTES_A_CACHE
    )
    return {codec: size + beside_states for codec, size in states.items()}
