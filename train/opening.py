"""Opens whatever a user names as a drafter."""

from dataclasses import replace

from ..cache.verifier import VerifierInfo
from ..core.console import warn
from ..core.manifest import MANIFEST
from ..core.store import Location, Store
from .drafters.base import EMBEDDING, HEAD
from .formats import read_checkpoint
from .formats.files import CONFIG
from .run import BASE
from .saved import Run, SavedDrafter


def open_run(location: Location) -> Run | None:
    """None for a server's checkpoint. Any other stage's output is refused by name."""
    store = Store(location)
    is_checkpoint = store.exists(CONFIG) and not store.exists(BASE)
    return Run(store) if store.exists(MANIFEST) and not is_checkpoint else None


def open_drafter(location: Location, verifier: VerifierInfo) -> SavedDrafter:
    run = open_run(location)
    saved = run.drafter()[0] if run else read_checkpoint(location, verifier)
    saved.check_fits(verifier)
    return saved


def open_to_tune(location: Location, verifier: VerifierInfo) -> SavedDrafter:
    """What a run only borrowed from its verifier is borrowed anew, since this may be another."""
    saved, run = open_drafter(location, verifier), open_run(location)
    if run is None or run.manifest.verifier.weights == verifier.weights:
        return saved
    warn(f"{run.store} was trained for another verifier, {run.manifest.verifier.model}.")
    borrowed = {EMBEDDING, HEAD} - {*run.manifest.own_ends}
    return replace(saved, tensors={k: v for k, v in saved.tensors.items() if k not in borrowed})
