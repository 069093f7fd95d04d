"""Gives a run that has lost its manifest, and has no copy, the one that a command describes."""

import math
from pathlib import Path
from typing import Any

import torch

from ...core.console import warn
from ...core.errors import DamageError, DraftcacheError
from ...core.records import damage_in
from ...core.store import Store
from ..drafters.base import Drafter
from ..metrics import read_metrics
from ..optimizer import parts_of
from . import checkpoints
from .base import BaseFiles
from .checkpoints import Checkpoint
from .manifest import RunManifest


def rescue(
    folder: Path,
    manifest: RunManifest,
    drafter: Drafter[Any],
    unseen: list[str],
    *,
    overwrite: bool,
) -> None:
    """Write the manifest if it fits all that the run stored.

    `drafter` is as training begins, and `unseen` the ids of the samples that it won't train on.
    """
    store = Store(folder)
    checkpoint = next((x for x in checkpoints.saved(store) if not damage_in(store, x.name)), None)
    if checkpoint is None:
        return
    found = f"{store} has lost its manifest, and has a sound checkpoint of step {checkpoint.step:,}"
    try:
        misfit = _misfit_of_base(BaseFiles(store), drafter, unseen)
    except DamageError as error:
        misfit = error.cause.rstrip(".")
    misfit = misfit or _misfit_of_training(folder, checkpoint, manifest, drafter)
    if misfit and overwrite:
        warn(f"{found}, which is discarded. This command can't rescue it: {misfit}.")
    elif misfit:
        raise DraftcacheError(
            f"{found}. This command can't rescue it: {misfit}.",
            "Run the very command that made it, or add --overwrite to train again from the start.",
        )
    elif overwrite:
        raise DraftcacheError(
            f"{found} that this command can rescue.",
            "Leave --overwrite out. To train again from the start, delete its checkpoints first.",
        )
    else:
        manifest.write(store)
        warn(
            f"{found}. The manifest is rebuilt from this command, which fits the run's files. They "
            "can't confirm the seed, the loss, the batch size or a setting that changes no shape."
        )


def _misfit_of_base(base: BaseFiles, drafter: Drafter[Any], unseen: list[str]) -> str | None:
    stored = [each.id for each in base.held_out()]
    if not {*stored} <= {*unseen} or len(stored) + len(base.left_out() or ()) != len(unseen):
        return "it holds out other samples"
    frozen, wanted = base.frozen(), drafter.frozen_tensors()
    for name in sorted(frozen | wanted):
        if name not in frozen or name not in wanted or not torch.equal(frozen[name], wanted[name]):
            return f"it freezes another {name}"
    return None


def _misfit_of_training(
    folder: Path, checkpoint: Checkpoint, manifest: RunManifest, drafter: Drafter[Any]
) -> str | None:
    weights, steps, settings = drafter.trained_weights(), manifest.steps, manifest.hyperparameters
    with checkpoint.opened("weights") as (names, read):
        if {name: read(name).shape for name in names} != {n: t.shape for n, t in weights.items()}:
            return "its drafter has another shape, which --set can give if a default has changed"
    with checkpoint.opened("optimizer") as (state, _):
        has_muon = any(name.endswith("/momentum") for name in state)
    must_have_state = checkpoint.step < steps or steps == manifest.schedule.last_before_decay
    if (
        checkpoint.step > steps
        or (checkpoint.step < steps and not state)
        or (state and not must_have_state)
    ):
        return "it takes another number of steps"
    if state and has_muon != ("muon" in parts_of(drafter, settings.optimizer)):
        return "it has another optimizer"
    for entry in read_metrics(folder):
        rate = settings.learning_rate * manifest.schedule.factor(entry.step)
        if entry.learning_rate is not None and not math.isclose(entry.learning_rate, rate):
            return "it has another learning rate, or another number of steps"
        if len(entry.accuracy) != drafter.depth:
            return "it drafts another number of tokens"
    return None
