"""What a run holds, and whether it is whole."""

from typing import Any

import msgspec

from ..core.errors import DamageError
from ..core.manifest import kind_of
from ..core.store import Location, Store
from .checkpoints import record_name, saved_steps
from .exporting import RunExportManifest
from .formats.files import CHECKSUMS
from .metrics import Metrics, read_metrics
from .run import BASE, Recipe, RunManifest, damage_in


class RunReport(msgspec.Struct, frozen=True, kw_only=True):
    drafter: str
    verifier: str
    caches: tuple[str, ...]
    step: int
    """Of the newest checkpoint."""
    steps: int
    config: dict[str, Any]
    recipe: Recipe
    train: Metrics | None
    held_out: Metrics | None


def inspect_run(location: Location) -> RunReport:
    store = Store(location)
    manifest = RunManifest.read(store)
    latest = {entry.split: entry for entry in read_metrics(store.folder)} if store.folder else {}
    return RunReport(
        drafter=manifest.drafter,
        verifier=manifest.verifier.model,
        caches=manifest.cache_locations,
        step=max(saved_steps(store), default=0),
        steps=manifest.steps,
        config=manifest.config,
        recipe=manifest.recipe,
        train=latest.get("train"),
        held_out=latest.get("held_out"),
    )


def verify_run(location: Location) -> list[str]:
    """The damage found in a run or in its export, a sentence a file."""
    store = Store(location)
    try:
        if kind_of(store) == RunExportManifest.KIND:
            return damage_in(store, CHECKSUMS)
        steps = RunManifest.read(store).steps
    except DamageError as error:
        return [error.cause]
    saved = saved_steps(store)
    damage = [each for name in (BASE, *map(record_name, saved)) for each in damage_in(store, name)]
    if steps not in saved:
        damage.append(f"{store} is unfinished: it has {max(saved, default=0)} of {steps} steps.")
    return damage
