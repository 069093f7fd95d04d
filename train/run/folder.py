"""Reads what `train` wrote: its drafter, its report, and whether it is whole."""

from typing import Any

import msgspec
from torch import Tensor

from ...core.console import warn
from ...core.errors import DamageError, DraftcacheError, UsageError
from ...core.records import damage_in
from ...core.store import Location, Store
from ..drafters.saved import SavedDrafter
from ..metrics import Metrics, read_metrics
from ..options import Hyperparameters
from . import BASE, MANIFEST_COPY, checkpoints, output_kind
from .base import BaseFiles
from .checkpoints import Checkpoint, best_of, record_names, saved_steps, step_of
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

    def drafter(self, step: int | str | None = None) -> tuple[SavedDrafter, int]:
        """That step's checkpoint, or the `best`, or the newest that is whole. Then its step."""
        manifest = self.manifest
        weights, step = self._newest() if step is None else self._chosen(step)
        config, tensors = manifest.drafter_config, self.frozen() | weights
        saved = SavedDrafter(
            manifest.drafter, config, tensors, manifest.verifier, manifest.own_ends
        )
        return saved, step

    def _newest(self) -> tuple[dict[str, Tensor], int]:
        for name in record_names(self.store):
            try:
                weights, step = Checkpoint.at(self.store, name).weights(), step_of(name)
            except DamageError as error:
                warn(f"{error.cause} Passing over the checkpoint of step {step_of(name):,}.")
                continue
            if step < self.manifest.steps:
                warn(f"{self.store} is unfinished: using step {step} of {self.manifest.steps}.")
            return weights, step
        raise DraftcacheError(
            f"{self.store} has no usable checkpoint.",
            "Run the same `draftcache train` command until it finishes.",
        )

    def _chosen(self, step: int | str) -> tuple[dict[str, Tensor], int]:
        if step != "best" and not str(step).isdecimal():
            raise UsageError(f"--step can't be {step!r}.", "Give a step's number, or best.")
        names = record_names(self.store)
        if step == "best":
            chosen = best_of(checkpoints.saved(self.store, earlier_too=True))
        else:
            alike = [each for each in names if step_of(each) == int(step)]
            chosen = Checkpoint.at(self.store, alike[-1]) if alike else None
            if len(alike) > 1:
                warn(f"The run took step {step} more than once. Using the first: {alike[-1]}.")
        if chosen is None:
            lacking = "that was scored on held-out samples" if step == "best" else f"of step {step}"
            kept = ", ".join(map(str, sorted({*map(step_of, names)}))) or "none yet"
            raise DraftcacheError(
                f"{self.store} has no checkpoint {lacking}.",
                f"Give --step one that it has: {kept}.",
            )
        return chosen.weights(), chosen.step


class RunReport(msgspec.Struct, frozen=True, kw_only=True):
    drafter: str
    verifier: str
    caches: tuple[str, ...]
    step: int
    """Of the newest checkpoint."""
    steps: int
    saved_steps: tuple[int, ...]
    best_step: int | None
    """That of the lowest held-out loss."""
    config: dict[str, Any]
    recipe: Hyperparameters
    train: Metrics | None
    held_out: Metrics | None


def inspect_run(location: Location) -> RunReport:
    store = Store(location)
    manifest = Run(store).manifest
    latest = {entry.split: entry for entry in read_metrics(store.folder)} if store.folder else {}
    best = best_of(checkpoints.saved(store, earlier_too=True))
    return RunReport(
        drafter=manifest.drafter,
        verifier=manifest.verifier.model,
        caches=manifest.cache_locations,
        step=max(saved_steps(store), default=0),
        steps=manifest.steps,
        saved_steps=tuple(sorted({*map(step_of, record_names(store))})),
        best_step=best.step if best else None,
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
    damage = [each for name in (BASE, *record_names(store)) for each in damage_in(store, name)]
    if store.exists(MANIFEST_COPY) and not RunManifest.read_copy(store):
        damage.append(f"{store.describe(MANIFEST_COPY)} is damaged.")
    if steps not in saved:
        damage.append(f"{store} is unfinished: it has {max(saved, default=0)} of {steps} steps.")
    return damage
