"""Samples are stored in the order of their tokens. Prefix sharing and `--reuse` both rest on it."""

SortKey = tuple[bool, bytes]


def sort_key(input_ids: bytes, longest_shared: int | None) -> SortKey:
    """Of little-endian int32 ids. Samples that are too long to share anything come last."""
    return longest_shared is not None and len(input_ids) // 4 > longest_shared, input_ids
