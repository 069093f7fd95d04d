"""Gives a run that has lost its manifest, and has no copy, the one that a command describes."""

import math
from pathlib import Path
from typing import Any

import torch

from ...core.console import warn
from ...core.errors import DamageError, DraftcacheError
from ...core.store import Store
from ..drafters.base import Drafter
from ..metrics import read_metrics
from ..optimizer import Optimizer, rate_factor
from . import checkpoints
from .base import BaseFiles, HeldOut
from .checkpoints import Checkpoint
from .manifest import RunManifest


def rescue(
    folder: Path,
    manifest: RunManifest,
    drafter: Drafter[Any],
    held_out: list[HeldOut],
    *,
    overwrite: bool,
) -> None:
    """Write the manifest if it fits all that the run stored. `drafter` is as training begins."""
    store = Store(folder)
    checkpoint = checkpoints.newest(store, with_optimizer=True)
    if checkpoint is None:
        return
    found = f"{store} has lost its manifest, and has a sound checkpoint of step {checkpoint.step:,}"
    try:
        misfit = _misfit_of_base(BaseFiles(store), drafter, held_out)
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


def _misfit_of_base(base: BaseFiles, drafter: Drafter[Any], held_out: list[HeldOut]) -> str | None:
    stored, ours = ([(x.id, x.input_ids) for x in each] for each in (base.held_out(), held_out))
    if stored != ours:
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
    stored, ours = ({n: t.shape for n, t in each.items()} for each in (checkpoint.weights, weights))
    if stored != ours:
        return "its drafter has another shape"
    if checkpoint.step > steps or (checkpoint.step < steps) != bool(checkpoint.optimizer):
        return "it takes another number of steps"
    if checkpoint.optimizer and not Optimizer(weights, settings, torch.float32).made(
        checkpoint.optimizer
    ):
        return "it has another optimizer"
    for entry in read_metrics(folder):
        rate = settings.learning_rate * rate_factor(entry.step, steps)
        if entry.learning_rate is not None and not math.isclose(entry.learning_rate, rate):
            return "it has another learning rate, or another number of steps"
        if len(entry.accuracy) != drafter.depth:
            return "it drafts another number of tokens"
    return None
