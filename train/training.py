"""`train`: sets a run up, or picks it up where it stopped."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import filelock
import msgspec
import torch

from ..cache.manifest import CacheManifest
from ..core.atomic import write_error
from ..core.console import note
from ..core.devices import compute_dtype, name_of, pick_device
from ..core.errors import DraftcacheError, UsageError
from ..core.manifest import claim
from ..core.store import Location, Store
from . import checkpoints
from .building import build_drafter, drafter_name
from .corpus import Corpus
from .drafters.base import Drafter
from .learner import Learner
from .loop import Loop
from .metrics import Metrics, MetricsLog, read_metrics
from .opening import open_drafter
from .options import DEFAULT_EPOCHS, TrainOptions
from .ranks import Ranks, join_ranks
from .run import (
    BASE,
    FROZEN,
    HELD_OUT,
    VERIFIER_FOLDER,
    Files,
    Recipe,
    RunManifest,
    damage_in,
    tensor_bytes,
)
from .saved import HeldOut
from .schedule import Numbers, Planned, Schedule, pack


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
        raise UsageError(f"A run can't be written to {store}.", "Give --out a folder on disk.")
    with join_ranks(pick_device(options.device)) as ranks, ExitStack() as held:
        return _train(locations, store, store.folder, options, overwrite, ranks, held)


def _train(
    locations: list[Location],
    store: Store,
    folder: Path,
    options: TrainOptions,
    overwrite: bool,
    ranks: Ranks,
    held: ExitStack,
) -> TrainSummary:
    init = None
    if options.init:
        init = open_drafter(options.init, CacheManifest.read(Store(locations[0])).verifier)
    corpus = Corpus(locations, init.config.taps if init else options.layers, ranks.device)
    samples, held_out = corpus.split(options.held_out)
    _check_has_drafts(corpus, samples)
    recipe = _recipe(options, corpus.verifier.hidden_size, ranks.count)
    schedule = Schedule(samples, corpus.lengths, recipe)
    verifier = corpus.caches[0].verifier_weights()
    drafter = build_drafter(options, init, corpus, samples, verifier, visible=ranks.leads)
    manifest = RunManifest(
        drafter=drafter_name(options, init),
        config=msgspec.to_builtins(drafter.config),
        recipe=recipe,
        steps=schedule.steps,
        init=init.fingerprint() if init else None,
        own_ends=drafter.own_ends(verifier),
        caches=tuple(cache.fingerprint for cache in corpus.caches),
        cache_locations=tuple(corpus.names),
        verifier=corpus.verifier,
        template=corpus.caches[0].manifest.template,
    )

    log = None
    with ranks.leader_first():
        if ranks.leads:
            held.enter_context(_alone_in(folder))
            claim(store, manifest, overwrite=overwrite)
            if damage_in(store, BASE):
                Files.commit(store, BASE, _base_files(drafter, corpus, held_out))
        checkpoint = checkpoints.newest(store, with_optimizer=True)
        steps_done = checkpoint.step if checkpoint else 0
        if ranks.leads:
            log = MetricsLog(folder, steps_done, tensorboard=options.tensorboard)
            held.enter_context(closing(log))
    _check_ranks_agree(ranks, steps_done, store)

    dtype = compute_dtype(ranks.device, asked=options.precision)
    learner = Learner(drafter, verifier, recipe, ranks, dtype)
    if checkpoint:
        learner.restore(checkpoint)
    del checkpoint, init
    if ranks.leads and steps_done < schedule.steps:
        size = sum(weight.numel() for weight in drafter.trained_weights().values())
        note(
            f"{manifest.drafter}: {size:,} weights to train, drafting from "
            f"{drafter.config.draft_vocab_size:,} tokens, in {name_of(dtype)} on {ranks.device}"
            + (f". Resuming after step {steps_done:,}." if steps_done else ".")
        )
    unseen = [Planned(batch) for batch in pack(held_out, corpus.lengths, recipe.batch_tokens)]
    loop = Loop(learner, corpus, schedule, unseen, recipe, ranks, store, log, options.save_every)
    loop.run(steps_done)

    (tokens,) = ranks.sum(torch.tensor(loop.tokens, device=ranks.device))
    scores = [entry for entry in read_metrics(folder) if entry.split == "held_out"]
    return TrainSummary(
        drafter=manifest.drafter,
        steps=schedule.steps,
        resumed_from=steps_done,
        skipped_steps=loop.skipped_steps,
        train_samples=len(samples),
        held_out_samples=len(held_out),
        tokens_per_second=int(tokens) / loop.seconds if loop.seconds else None,
        held_out=scores[-1] if scores else None,
    )


def _recipe(options: TrainOptions, hidden_size: int, ranks: int) -> Recipe:
    # Wider drafters need smaller updates, and larger batches to pay for Muon's own arithmetic.
    rate = min(2.0 / hidden_size, 0.01) / (1 if options.optimizer == "muon" else 4)
    return Recipe(
        loss=options.loss,
        train_head=options.train_head,
        epochs=options.epochs or (None if options.max_steps else DEFAULT_EPOCHS),
        max_steps=options.max_steps,
        batch_tokens=options.batch_tokens or max(4 * hidden_size, 1024),
        batches_a_step=options.accumulate * ranks,
        optimizer=options.optimizer,
        learning_rate=options.learning_rate or (rate / 10 if options.init else rate),
        held_out=options.held_out,
        seed=options.seed,
        precision=options.precision,
    )


def _check_has_drafts(corpus: Corpus, samples: Numbers) -> None:
    masks = (corpus.tokens(number)[1] for number in samples)
    if not any((mask[1:-1] & mask[2:]).any() for mask in masks):
        raise DraftcacheError(
            "No training sample has two supervised tokens in a row, so there is nothing to draft.",
            "Look at the masks with `draftcache inspect --sample 0`, or use more data.",
        )


def _check_ranks_agree(ranks: Ranks, steps_done: int, store: Store) -> None:
    steps = torch.zeros(ranks.count, dtype=torch.int64, device=ranks.device)
    steps[ranks.rank] = steps_done
    if (ranks.sum(steps)[0] != steps_done).any():
        raise DraftcacheError(
            f"The ranks find different checkpoints in {store}.",
            "Give --out a folder that all machines share.",
        )


def _base_files(drafter: Drafter[Any], corpus: Corpus, held_out: Numbers) -> dict[str, bytes]:
    """All that `eval` and `export` need beside a checkpoint, so that the cache may go."""
    trained = drafter.trained_weights()
    frozen = {name: tensor for name, tensor in drafter.state_dict().items() if name not in trained}
    unseen = []
    for sample in map(corpus.sample, held_out):
        starts = (sample.loss_mask[1:] & ~sample.loss_mask[:-1]).nonzero()[:, 0] + 1
        unseen.append(HeldOut(sample.id, sample.input_ids.tolist(), starts.tolist()))
    files = corpus.caches[0].verifier_files()
    return {
        FROZEN: tensor_bytes(frozen),
        HELD_OUT: msgspec.json.encode(unseen),
        **{VERIFIER_FOLDER + name: data for name, data in files.items()},
    }


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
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
