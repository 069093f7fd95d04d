"""`train`, top to bottom: data, model, claim, resume, loop."""

import os
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from ..core.console import note, warn
from ..core.devices import explaining_out_of_memory, pick_device
from ..core.errors import DamageError, DraftcacheError, UsageError
from ..core.manifest import MANIFEST, check_destination, claim
from ..core.parallel import ordered_map
from ..core.records import damage_in
from ..core.store import Location, Store, run_lock
from ..verifier.weights import VerifierWeights
from .data import READS_AT_ONCE, Corpus, Numbers, Sampler, count_tokens, frequent_tokens
from .distributed import Ranks, join_ranks
from .drafters import drafter_class
from .drafters.base import HEAD, Drafter
from .drafters.build import new_drafter
from .metrics import Metrics, MetricsLog, read_metrics
from .options import TrainOptions
from .plan import RunPlan, plan_run
from .run import BASE, MANIFEST_COPY, checkpoints
from .run.base import BaseFiles, HeldOut
from .run.manifest import ManifestLost, RunManifest
from .run.rescue import rescue
from .self_check import check_fast_paths, is_worth_checking
from .trainer import Trainer

_SMALLER_DRAFTER = (
    "Free some memory, or train a smaller drafter: lower its intermediate_size with --set."
)
_SMALLER_BATCH = (
    "Lower --batch-tokens, and raise --accumulate to match. "
    "That starts another run, so choose another --out or add --overwrite."
)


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
    if store.folder is None:
        raise UsageError(f"A run can't be written to {store}.", "Give --out a new folder on disk.")
    check_destination(store, RunManifest, inputs=[options.init] if options.init else [])
    with (
        join_ranks(pick_device(options.device)) as ranks,
        explaining_out_of_memory(_SMALLER_DRAFTER),
    ):
        return _train(locations, store.folder, options, ranks, overwrite)


def _train(
    locations: list[Location], folder: Path, options: TrainOptions, ranks: Ranks, overwrite: bool
) -> TrainSummary:
    """A function of its own, so that the trainer is gone before the ranks part."""
    store = Store(folder)
    begun, is_lost = _begun(store)
    plan = plan_run(locations, store, options, ranks, begun, overwrite=overwrite)
    corpus, hyperparameters = plan.corpus, plan.manifest.hyperparameters
    to_rescue = is_lost and not begun and bool(checkpoints.saved_steps(store))
    if not plan.resumes and (overwrite or not to_rescue):
        corpus.check_one_template()

    samples, held_out = _split(plan, store)
    corpus.check_has_drafts(samples)
    sampler = Sampler(samples, corpus.lengths, hyperparameters)

    verifier = corpus.caches[0].verifier_weights()
    drafter = _starting_drafter(plan, store, verifier, samples, ranks)
    manifest = _completed(plan, drafter, verifier, sampler)
    if options.init:
        _warn_of_frozen_ends(manifest, drafter, options.init)

    with run_lock(folder) if ranks.is_main else nullcontext():
        with ranks.main_first():
            if ranks.is_main:
                if to_rescue:
                    prompts = _prompts(corpus, held_out)
                    rescue(folder, manifest, drafter, prompts, overwrite=overwrite)
                elif is_lost and begun:
                    begun.write(store)
                    note(f"Restored {store.describe(MANIFEST)} from its copy.")
                _claim(store, manifest, drafter, corpus, held_out, overwrite)
            checkpoint = checkpoints.newest(store, with_optimizer=True)
        steps_done = checkpoint.step if checkpoint else 0
        ranks.check_agree(steps_done, f"The ranks find different checkpoints in {store}.")

        # Before the optimizer's state exists, whose room the check borrows.
        if is_worth_checking(ranks.device, sampler.steps - steps_done):
            check_fast_paths(drafter.to(ranks.device), verifier, corpus, samples, hyperparameters)
        trainer = Trainer(drafter, verifier, corpus, sampler, held_out, hyperparameters, ranks)
        if checkpoint:
            trainer.restore(checkpoint)
        del checkpoint

        log = None
        if ranks.is_main:
            log = MetricsLog(folder, steps_done, tensorboard=options.tensorboard)
            if steps_done < sampler.steps:
                _announce(manifest, drafter, ranks.device, steps_done)
        with closing(log) if log else nullcontext(), explaining_out_of_memory(_SMALLER_BATCH):
            trainer.run(store, log, options.save_every)

    (tokens,) = ranks.sum(torch.tensor(trainer.tokens, device=ranks.device))
    scores = {each.step: each for each in read_metrics(folder) if each.split == "held_out"}
    return TrainSummary(
        drafter=manifest.drafter,
        steps=sampler.steps,
        resumed_from=steps_done,
        skipped_steps=trainer.skipped_steps,
        train_samples=len(samples),
        held_out_samples=len(held_out),
        tokens_per_second=int(tokens) / trainer.seconds if trainer.seconds else None,
        held_out=scores.get(sampler.steps),
    )


def _begun(store: Store) -> tuple[RunManifest | None, bool]:
    """The manifest of the run that is there, or else its copy, and whether the first is lost."""
    try:
        return RunManifest.read(store), False
    except ManifestLost:
        return RunManifest.read_copy(store), True
    except DraftcacheError:  # There is no run. `claim` judges whatever else is there.
        return None, False


def _split(plan: RunPlan, store: Store) -> tuple[Numbers, Numbers]:
    """The training and the held-out samples. A run keeps those that it was begun with."""
    if plan.resumes:
        with suppress(DamageError):
            stored = BaseFiles(store).held_out()
            return plan.corpus.split_as([(each.number, each.id) for each in stored])
    return plan.corpus.split(plan.manifest.hyperparameters.held_out)


def _starting_drafter(
    plan: RunPlan, store: Store, verifier: VerifierWeights, samples: Numbers, ranks: Ranks
) -> Drafter[Any]:
    manifest = plan.manifest
    kind, config = drafter_class(manifest.drafter), manifest.drafter_config
    if manifest.init:
        tensors = plan.init.tensors if plan.init else _stand_in_for_init(store)
        drafter = kind.restored(config, tensors, verifier)
    else:
        vocabulary = _vocabulary(plan, store, samples, ranks)
        drafter = new_drafter(kind, config, verifier, vocabulary, manifest.hyperparameters.seed)
    if manifest.hyperparameters.train_head:
        drafter.unfreeze_head()
    return drafter


def _stand_in_for_init(store: Store) -> dict[str, Tensor]:
    """A run that has a checkpoint goes on without the drafter that it started from."""
    with suppress(DamageError):
        if checkpoint := checkpoints.newest(store, with_optimizer=False):
            return BaseFiles(store).frozen() | checkpoint.weights
    raise DraftcacheError(
        f"{store} was begun from another drafter, and can't go on without it.",
        "Give the same --init, or add --overwrite to train a new drafter.",
    )


def _vocabulary(plan: RunPlan, store: Store, samples: Numbers, ranks: Ranks) -> Tensor:
    manifest = plan.manifest
    size, whole = manifest.hyperparameters.draft_vocab, manifest.verifier.vocab_size
    if plan.resumes:
        size = manifest.drafter_config.draft_vocab_size
    if size >= whole if size else not drafter_class(manifest.drafter).narrows_vocabulary:
        return torch.arange(whole)
    offsets = None
    if plan.resumes:  # Its own, which saves counting every token again.
        with suppress(DamageError):
            offsets = BaseFiles(store).frozen()["d2t"]
    (lacking,) = ranks.sum(torch.tensor(int(offsets is None), device=ranks.device))
    if offsets is None or lacking:
        return frequent_tokens(count_tokens(plan.corpus, samples, ranks), size)
    return offsets + torch.arange(len(offsets))


def _completed(
    plan: RunPlan, drafter: Drafter[Any], verifier: VerifierWeights, sampler: Sampler
) -> RunManifest:
    if plan.resumes:
        return plan.manifest
    config, own_ends = msgspec.to_builtins(drafter.config), drafter.own_ends(verifier)
    return replace(plan.manifest, config=config, own_ends=own_ends, steps=sampler.steps)


def _warn_of_frozen_ends(manifest: RunManifest, drafter: Drafter[Any], init: str) -> None:
    """They may be trained ones, or another verifier's: others' checkpoints don't say which."""
    for name in sorted({*manifest.own_ends} - drafter.trained_weights().keys()):
        remedy = " Add --train-head to train it." if name == HEAD else ""
        warn(f"The {name} of {init} is not this verifier's, and stays frozen.{remedy}")


def _claim(
    store: Store,
    manifest: RunManifest,
    drafter: Drafter[Any],
    corpus: Corpus,
    held_out: Numbers,
    overwrite: bool,
) -> None:
    """Leave the folder with this run's files, all of them sound."""
    store.write(MANIFEST_COPY, claim(store, manifest, overwrite=overwrite).to_bytes())
    if damage_in(store, BASE):
        files = corpus.caches[0].verifier_files()
        BaseFiles(store).write(drafter.frozen_tensors(), _prompts(corpus, held_out), files)
    checkpoints.discard_damaged(store, even_all=overwrite)


def _prompts(corpus: Corpus, held_out: Numbers) -> list[HeldOut]:
    def prompts_of(number: int) -> HeldOut:
        input_ids, mask = corpus.tokens(number)
        starts = (mask[1:] & ~mask[:-1]).nonzero()[:, 0] + 1
        return HeldOut(corpus.id_of(number), input_ids.tolist(), starts.tolist(), number)

    return list(ordered_map(prompts_of, held_out.tolist(), READS_AT_ONCE))


def _announce(
    manifest: RunManifest, drafter: Drafter[Any], device: torch.device, steps_done: int
) -> None:
    size = sum(weight.numel() for weight in drafter.trained_weights().values())
    note(
        f"{manifest.drafter}: {size:,} weights to train, drafting from "
        f"{len(drafter.d2t):,} tokens, in {manifest.hyperparameters.precision} on {device}."
        + (f" Resuming after step {steps_done:,}." if steps_done else "")
    )
