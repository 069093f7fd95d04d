"""`train`: sets a run up, or picks it up where it stopped."""

import os
from collections.abc import Sequence
from contextlib import closing, nullcontext
from pathlib import Path

import msgspec
import torch

from ..core.console import note
from ..core.devices import pick_device
from ..core.errors import UsageError
from ..core.manifest import claim
from ..core.store import Location, Store
from . import checkpoints
from .destination import alone_in, check_home
from .learner import Learner
from .loop import Loop
from .metrics import Metrics, MetricsLog, read_metrics
from .options import TrainOptions
from .ranks import Ranks, join_ranks
from .run import BASE, Files, damage_in
from .setup import Setup


class TrainSummary(msgspec.Struct, frozen=True, kw_only=True):
    drafter: str
    steps: int
    resumed_from: int
    """Equal to `steps` where the run was finished already."""
    skipped_steps: int
    """Those of this call whose loss or gradient was not finite."""
    train_samples: int
    held_out_samples: int
    tokens_per_second: float | None
    held_out: Metrics | None


def train(
    caches: Location | Sequence[Location],
    out: Location,
    options: TrainOptions | None = None,
    *,
    overwrite: bool = False,
) -> TrainSummary:
    """Train a drafter from caches alone. The same call resumes a run that stopped."""
    options, store = options or TrainOptions(), Store(out)
    locations = [caches] if isinstance(caches, str | os.PathLike) else list(caches)
    if not locations:
        raise UsageError("There is no cache to train on.", "Give at least one.")
    folder = check_home(store, options.init)
    with join_ranks(pick_device(options.device)) as ranks:
        setup = Setup(locations, store, options, ranks)
        return _train(setup, store, folder, options, ranks, overwrite)


def _train(
    setup: Setup, store: Store, folder: Path, options: TrainOptions, ranks: Ranks, overwrite: bool
) -> TrainSummary:
    """A function of its own, so that the learner is gone before the ranks part."""
    with alone_in(folder) if ranks.leads else nullcontext():
        learner, steps_done = _resume(setup, store, ranks, overwrite)
        loop = _run(setup, learner, steps_done, store, folder, options, ranks)
    (tokens,) = ranks.sum(torch.tensor(loop.tokens, device=ranks.device))
    last = ("held_out", setup.schedule.steps)
    scores = (each for each in read_metrics(folder) if (each.split, each.step) == last)
    return TrainSummary(
        drafter=setup.manifest.drafter,
        steps=setup.schedule.steps,
        resumed_from=steps_done,
        skipped_steps=loop.skipped_steps,
        train_samples=len(setup.samples),
        held_out_samples=len(setup.held_out),
        tokens_per_second=int(tokens) / loop.seconds if loop.seconds else None,
        held_out=next(scores, None),
    )


def _resume(setup: Setup, store: Store, ranks: Ranks, overwrite: bool) -> tuple[Learner, int]:
    """A learner at the newest sound checkpoint, and the steps that it has taken."""
    with ranks.leader_first():
        if ranks.leads:
            claim(store, setup.manifest, overwrite=overwrite)
            if damage_in(store, BASE):
                Files.commit(store, BASE, setup.base_files())
            checkpoints.discard_damaged(store, even_all=overwrite)
        checkpoint = checkpoints.newest(store, with_optimizer=True)
    steps_done = checkpoint.step if checkpoint else 0
    ranks.check_agree(steps_done, f"The ranks find different checkpoints in {store}.")
    learner = Learner(setup.drafter, setup.verifier, setup.manifest.recipe, ranks)
    if checkpoint:
        learner.restore(checkpoint)
    return learner, steps_done


def _run(
    setup: Setup,
    learner: Learner,
    steps_done: int,
    store: Store,
    folder: Path,
    options: TrainOptions,
    ranks: Ranks,
) -> Loop:
    log = MetricsLog(folder, steps_done, tensorboard=options.tensorboard) if ranks.leads else None
    if log and steps_done < setup.schedule.steps:
        note(f"{setup}." + (f" Resuming after step {steps_done:,}." if steps_done else ""))
    loop = Loop(learner, setup, ranks, store, log, options.save_every)
    with closing(log) if log else nullcontext():
        loop.run(steps_done)
    return loop
