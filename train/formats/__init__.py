"""The checkpoint formats that servers read. Each one's tables drive import and export alike."""

from .reading import named_verifier, read_checkpoint

__all__ = ["named_verifier", "read_checkpoint"]
