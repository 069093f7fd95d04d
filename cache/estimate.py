"""The size of the cache that prepared data would give by default. Imports no torch."""

from ..prep.prepared import Prepared
from .options import ExtractOptions
from .sizes import bytes_by_codec
from .taps import default_taps
from .writing.plan import Plan


def estimate_cache(
    prepared: Prepared, num_layers: int, hidden_size: int
) -> tuple[int, dict[str, int]]:
    """The tokens that would be stored, and the bytes under each codec without the verifier's."""
    options = ExtractOptions()
    volume = Plan(prepared, options.shard_tokens).volume()
    shape = len(default_taps(options.drafter, num_layers)) + 1, hidden_size
    return volume.stored_tokens, bytes_by_codec(volume, shape, options.dtype)
