"""The checkpoint formats that servers read."""

from ...cache.verifier import VerifierInfo
from ...core.store import Location
from ..saved import SavedDrafter


def named_verifier(location: Location) -> str | None:
    raise NotImplementedError


def read_checkpoint(location: Location, verifier: VerifierInfo) -> SavedDrafter:
    raise NotImplementedError
