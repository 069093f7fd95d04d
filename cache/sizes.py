"""How large a cache will be, known before the verifier loads. Imports no torch."""

from typing import get_args

import msgspec

from .options import CodecName

HEADER_BYTES = 512
Q8_GROUP = 32
ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}

# Only a value's top byte compresses, to about this many bytes. The rest is mantissa.
_TOP_BYTE = {"bfloat16": 0.365, "float16": 0.72, "float32": 0.365}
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


def bytes_by_codec(volume: Volume, shape: tuple[int, int], dtype: str) -> dict[str, int]:
    """The shards, their records and the index. `shape` is one token's: taps + 1, and hidden."""
    beside_states = (
        volume.text_bytes
        + volume.samples * _BYTES_A_SAMPLE
        + volume.shards * _BYTES_A_SHARD
        + _BYTES_A_CACHE
    )
    return {
        codec: beside_states + round(_state_bytes(codec, volume, shape, dtype))
        for codec in get_args(CodecName)
    }


def _state_bytes(codec: str, volume: Volume, shape: tuple[int, int], dtype: str) -> float:
    values = shape[0] * shape[1]
    if codec == "raw":
        return volume.stored_tokens * values * ITEM_BYTES[dtype]
    if codec == "lossless":
        a_token = values * (ITEM_BYTES[dtype] - 1 + _TOP_BYTE[dtype])
        return volume.stored_tokens * a_token + volume.samples * _LOSSLESS_BYTES_A_SAMPLE
    calibration = volume.shards * 4 * values
    return volume.stored_tokens * sum(row_sections(codec, *shape)) + calibration
