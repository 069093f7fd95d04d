"""Reads what `train` wrote: its drafter, its report, and whether it is whole."""

from typing import Any

import msgspec

from ...core.console import warn
from ...core.errors import DamageError, DraftcacheError
from ...core.records import damage_in
from ...core.store import Location, Store
from ..drafters.saved import SavedDrafter
from ..metrics import Metrics, read_metrics
from ..options import Hyperparameters
from . import BASE, MANIFEST_COPY, checkpoints, output_kind
from .base import BaseFiles
from .checkpoints import record_name, saved_steps
from .manifest import CHECKSUMS, ManifestLost, RunExportManifest, RunManifest


class Run(BaseFiles):
    def __init__(self, store: Store) -> None:
        super().__init__(store)
        try:
            self.manifest = RunManifest.read(store)
        except ManifestLost as error:
            if (copy := RunManifest.read_copy(store)) is None:
                raise
            warn(f"{error.cause} Using its copy, {MANIFEST_COPY}.")
            self.manifest = copy

    def drafter(self) -> tuple[SavedDrafter, int]:
        """The newest whole checkpoint, and its step."""
        manifest = self.manifest
        checkpoint = checkpoints.newest(self.store, with_optimizer=False)
        if checkpoint is None:
            raise DraftcacheError(
                f"{self.store} has no usable checkpoint.",
                "Run the same `draftcache train` command until it finishes.",
            )
        if checkpoint.step < manifest.steps:
            warn(f"{self.store} is unfinished: using step {checkpoint.step} of {manifest.steps}.")
        config, tensors = manifest.drafter_config, self.frozen() | checkpoint.weights
        saved = SavedDrafter(
            manifest.drafter, config, tensors, manifest.verifier, manifest.own_ends
        )
        return saved, checkpoint.step


class RunReport(msgspec.Struct, frozen=True, kw_only=True):
    drafter: str
    verifier: str
    caches: tuple[str, ...]
    step: int
    """Of the newest checkpoint."""
    steps: int
    config: dict[str, Any]
    recipe: Hyperparameters
    train: Metrics | None
    held_out: Metrics | None


def inspect_run(location: Location) -> RunReport:
    store = Store(location)
    manifest = Run(store).manifest
    latest = {entry.split: entry for entry in read_metrics(store.folder)} if store.folder else {}
    return RunReport(
        drafter=manifest.drafter,
        verifier=manifest.verifier.model,
        caches=manifest.cache_locations,
        step=max(saved_steps(store), default=0),
        steps=manifest.steps,
        config=manifest.config,
        recipe=manifest.hyperparameters,
        train=latest.get("train"),
        held_out=latest.get("held_out"),
    )


def verify_run(location: Location) -> list[str]:
    """The damage found in a run or in its export, a sentence a file."""
    store = Store(location)
    try:
        if output_kind(store) == RunExportManifest.KIND:
            return damage_in(store, CHECKSUMS)
        steps = RunManifest.read(store).steps
    except DamageError as error:
        return [error.cause]
    saved = saved_steps(store)
    damage = [each for name in (BASE, *map(record_name, saved)) for each in damage_in(store, name)]
    if store.exists(MANIFEST_COPY) and not RunManifest.read_copy(store):
        damage.append(f"{store.describe(MANIFEST_COPY)} is damaged.")
    if steps not in saved:
        damage.append(f"{store} is unfinished: it has {max(saved, default=0)} of {steps} steps.")
    return damage
