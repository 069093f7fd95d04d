"""Where a run may go, and what it finds there."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import safetensors.torch
import torch
from torch import Tensor

from ..core.atomic import write_error
from ..core.errors import DamageError, DraftcacheError, UsageError
from ..core.manifest import MANIFEST
from ..core.store import Store
from ..prep.checkpoint import holds_a_model
from .run import BASE, FROZEN, Files, Recipe, RunManifest


def check_home(store: Store, init: str | None) -> Path:
    """Refuse a wrong --out before any slow work, and before anything is written there."""
    folder, remedy = store.folder, "Give --out a new folder on disk."
    if folder is None:
        raise UsageError(f"A run can't be written to {store}.", remedy)
    if init and (source := Store(init).folder) and source.resolve() == folder.resolve():
        raise UsageError(f"{store} is both --init and --out, so training would destroy it.", remedy)
    if store.exists(MANIFEST):
        with suppress(DamageError):  # --overwrite may yet replace it.
            RunManifest.read(store)
    elif holds_a_model(store):
        raise DraftcacheError(f"{store} holds a model.", remedy)
    return folder


def earlier_vocabulary(
    store: Store, drafter: str, recipe: Recipe, caches: tuple[str, ...]
) -> Tensor | None:
    """That of the run being resumed, which saves counting every token again."""
    with suppress(DraftcacheError):
        found = RunManifest.read(store)
        if (found.drafter, found.recipe, found.caches, found.init) == (
            drafter,
            recipe,
            caches,
            None,
        ):
            offsets = safetensors.torch.load(Files.at(store, BASE).read(store, FROZEN))["d2t"]
            return offsets + torch.arange(len(offsets))
    return None


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise DraftcacheError(
            f"Another process is training in {folder}.", "Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise write_error(folder, error) from error
    try:
        yield
    finally:
        lock.release()
