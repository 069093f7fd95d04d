"""Opens whatever a user names as a drafter."""

from ..cache.verifier import VerifierInfo
from ..core.manifest import MANIFEST
from ..core.store import Location, Store
from .formats import read_checkpoint
from .saved import Run, SavedDrafter


def open_run(location: Location) -> Run | None:
    """None for what can only be a server's checkpoint, such as a hub id."""
    store = Store(location)
    return Run(store) if store.exists(MANIFEST) and not store.exists("config.json") else None


def open_drafter(location: Location, verifier: VerifierInfo) -> SavedDrafter:
    run = open_run(location)
    saved = run.drafter()[0] if run else read_checkpoint(location, verifier)
    saved.check_fits(verifier)
    return saved
