"""Reads what `train` wrote: its drafter, its report, and whether it is whole."""

from typing import Any

import msgspec
import safetensors.torch

from ...core.console import warn
from ...core.errors import DamageError, DraftcacheError
from ...core.manifest import kind_of
from ...core.records import Checksums, damage_in
from ...core.store import Location, Store
from ..drafters import drafter_class
from ..drafters.saved import SavedDrafter
from ..metrics import Metrics, read_metrics
from ..options import Hyperparameters
from . import checkpoints
from .checkpoints import record_name, saved_steps
from .manifest import (
    BASE,
    CHECKSUMS,
    FROZEN,
    HELD_OUT,
    VERIFIER_FOLDER,
    RunExportManifest,
    RunManifest,
)


class HeldOut(msgspec.Struct, frozen=True):
    """A sample that training never saw."""

    id: str
    input_ids: list[int]
    answer_starts: list[int]


class Run:
    """Reads what `train` wrote."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.manifest = RunManifest.read(store)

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
        config = drafter_class(manifest.drafter).config_class.checked(manifest.config)
        tensors = safetensors.torch.load(self._read(FROZEN)) | checkpoint.weights
        return SavedDrafter(manifest.drafter, config, tensors), checkpoint.step

    def verifier_files(self) -> dict[str, bytes]:
        """Its config and tokenizer, by file name."""
        paths = Checksums.at(self.store, BASE).checksums
        return {
            path.removeprefix(VERIFIER_FOLDER): self._read(path)
            for path in paths
            if path.startswith(VERIFIER_FOLDER)
        }

    def held_out(self) -> list[HeldOut]:
        return msgspec.json.decode(self._read(HELD_OUT), type=list[HeldOut])

    def _read(self, path: str) -> bytes:
        return Checksums.at(self.store, BASE).read(self.store, path)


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
