"""All that a run will be, worked out from its caches and options before anything is written."""

import os
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from ..cache.format.manifest import CacheManifest
from ..core.console import note, warn
from ..core.devices import compute_dtype, explaining_out_of_memory, name_of, pick_device
from ..core.errors import DraftcacheError, UsageError
from ..core.manifest import check_destination, claim
from ..core.records import Checksums, damage_in
from ..core.store import Location, Store, run_lock
from .data import Corpus, Sampler, count_tokens, frequent_tokens
from .distributed import Ranks, join_ranks
from .drafters.base import HEAD
from .drafters.build import build_drafter, drafter_name
from .formats.load import open_to_tune
from .metrics import Metrics, MetricsLog, read_metrics
from .options import DEFAULT_EPOCHS, Hyperparameters, TrainOptions
from .run import checkpoints
from .run.folder import HeldOut
from .run.manifest import BASE, FROZEN, HELD_OUT, VERIFIER_FOLDER, RunManifest, tensor_bytes
from .trainer import Trainer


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


class Setup:
    def __init__(
        self, locations: Sequence[Location], store: Store, options: TrainOptions, ranks: Ranks
    ) -> None:
        self._ranks, init = ranks, None
        if options.init:
            init = open_to_tune(options.init, CacheManifest.read(Store(locations[0])).verifier)
        taps = init.config.taps if init else options.layers
        self.corpus = corpus = Corpus(locations, taps, ranks.device)
        self._caches = _cache_names(store, corpus)
        self.samples, self.held_out = corpus.split(options.held_out)
        self._check_has_drafts()
        recipe = _recipe(options, corpus.verifier.hidden_size, ranks)
        self.sampler = Sampler(self.samples, corpus.lengths, recipe)
        self.verifier = corpus.caches[0].verifier_weights()
        name = drafter_name(options, init)
        self.drafter = build_drafter(
            options, init, corpus, self.verifier, lambda: self._frequent_tokens(store, name, recipe)
        )
        self.manifest = RunManifest(
            drafter=name,
            config=msgspec.to_builtins(self.drafter.config),
            recipe=recipe,
            steps=self.sampler.steps,
            init=init.fingerprint() if init else None,
            own_ends=self.drafter.own_ends(self.verifier),
            caches=self._caches,
            cache_locations=tuple(corpus.names),
            verifier=corpus.verifier,
            template=corpus.caches[0].manifest.template,
        )
        self._warn_of_frozen_ends(options.init)

    def __str__(self) -> str:
        size = sum(weight.numel() for weight in self.drafter.trained_weights().values())
        return (
            f"{self.manifest.drafter}: {size:,} weights to train, drafting from "
            f"{self.drafter.config.draft_vocab_size:,} tokens, "
            f"in {self.manifest.recipe.precision} on {self._ranks.device}"
        )

    def base_files(self) -> dict[str, bytes]:
        """All that `eval` and `export` need beside a checkpoint, so that the cache may go."""
        trained = self.drafter.trained_weights()
        frozen = {name: t for name, t in self.drafter.state_dict().items() if name not in trained}
        files = self.corpus.caches[0].verifier_files()
        return {
            FROZEN: tensor_bytes(frozen),
            HELD_OUT: msgspec.json.encode([self._prompts_of(number) for number in self.held_out]),
            **{VERIFIER_FOLDER + name: data for name, data in files.items()},
        }

    def _prompts_of(self, number: int) -> HeldOut:
        input_ids, mask = self.corpus.tokens(number)
        starts = (mask[1:] & ~mask[:-1]).nonzero()[:, 0] + 1
        return HeldOut(self.corpus.id_of(number), input_ids.tolist(), starts.tolist())

    def _frequent_tokens(self, store: Store, drafter: str, recipe: Hyperparameters) -> Tensor:
        ranks = self._ranks
        earlier = earlier_vocabulary(store, drafter, recipe, self._caches)
        (lacking,) = ranks.sum(torch.tensor(int(earlier is None), device=ranks.device))
        if earlier is not None and not lacking:
            return earlier
        return frequent_tokens(count_tokens(self.corpus, self.samples, ranks), recipe.draft_vocab)

    def _warn_of_frozen_ends(self, init: str | None) -> None:
        """They may be trained ones, or another verifier's: a checkpoint doesn't say which."""
        for name in sorted({*self.manifest.own_ends} - self.drafter.trained_weights().keys()):
            remedy = " Add --train-head to train it." if name == HEAD else ""
            warn(f"The {name} of {init} is not this verifier's, and stays frozen.{remedy}")

    def _check_has_drafts(self) -> None:
        masks = (self.corpus.tokens(number)[1] for number in self.samples)
        if not any((mask[1:-1] & mask[2:]).any() for mask in masks):
            raise DraftcacheError(
                "No training sample has two supervised tokens in a row: there is nothing to draft.",
                "Look at the masks with `draftcache inspect --sample 0`, or use more data.",
            )


def _recipe(options: TrainOptions, hidden_size: int, ranks: Ranks) -> Hyperparameters:
    # Wider drafters need smaller updates, and larger batches to pay for Muon's own arithmetic.
    rate = min(4 / hidden_size, 0.01) / (1 if options.optimizer == "muon" else 4)
    return Hyperparameters(
        loss=options.loss,
        train_head=options.train_head,
        draft_vocab=options.draft_vocab,
        epochs=options.epochs or (None if options.max_steps else DEFAULT_EPOCHS),
        max_steps=options.max_steps,
        batch_tokens=options.batch_tokens or max(4 * hidden_size, 1024),
        batches_a_step=options.accumulate * ranks.world_size,
        optimizer=options.optimizer,
        learning_rate=options.learning_rate or (rate / 10 if options.init else rate),
        held_out=options.held_out,
        seed=options.seed,
        precision=name_of(compute_dtype(ranks.device, asked=options.compute_dtype)),
    )


def check_home(store: Store, init: str | None) -> Path:
    """Refuse a wrong --out before any slow work, and before anything is written there."""
    folder, remedy = store.folder, "Give --out a new folder on disk."
    if folder is None:
        raise UsageError(f"A run can't be written to {store}.", remedy)
    check_destination(store, RunManifest, inputs=[init] if init else [])
    return folder


def _cache_names(store: Store, corpus: Corpus) -> tuple[str, ...]:
    """Their fingerprints, or what the run that is being resumed knows them as."""
    with suppress(DraftcacheError, ValueError):
        recorded = RunManifest.read(store).caches
        if all(each.is_known_as(name) for each, name in zip(corpus.caches, recorded, strict=True)):
            return recorded
    return corpus.fingerprints


def earlier_vocabulary(
    store: Store, drafter: str, recipe: Hyperparameters, caches: tuple[str, ...]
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
            offsets = safetensors.torch.load(Checksums.at(store, BASE).read(store, FROZEN))["d2t"]
            return offsets + torch.arange(len(offsets))
    return None


def _train(
    setup: Setup, store: Store, folder: Path, options: TrainOptions, ranks: Ranks, overwrite: bool
) -> TrainSummary:
    """A function of its own, so that the trainer is gone before the ranks part."""
    with run_lock(folder) if ranks.is_main else nullcontext():
        with ranks.main_first():
            if ranks.is_main:
                claim(store, setup.manifest, overwrite=overwrite)
                if damage_in(store, BASE):
                    Checksums.commit(store, BASE, setup.base_files())
                checkpoints.discard_damaged(store, even_all=overwrite)
            checkpoint = checkpoints.newest(store, with_optimizer=True)
        steps_done = checkpoint.step if checkpoint else 0
        ranks.check_agree(steps_done, f"The ranks find different checkpoints in {store}.")
        trainer = Trainer(
            setup.drafter,
            setup.verifier,
            setup.corpus,
            setup.sampler,
            setup.held_out,
            setup.manifest.recipe,
            ranks,
        )
        if checkpoint:
            trainer.restore(checkpoint)
        del checkpoint
        log = (
            MetricsLog(folder, steps_done, tensorboard=options.tensorboard)
            if ranks.is_main
            else None
        )
        if log and steps_done < setup.sampler.steps:
            note(f"{setup}." + (f" Resuming after step {steps_done:,}." if steps_done else ""))
        with (
            closing(log) if log else nullcontext(),
            explaining_out_of_memory("Lower --batch-tokens, and raise --accumulate to match."),
        ):
            trainer.run(store, log, options.save_every)
    (tokens,) = ranks.sum(torch.tensor(trainer.tokens, device=ranks.device))
    last = ("held_out", setup.sampler.steps)
    scores = (each for each in read_metrics(folder) if (each.split, each.step) == last)
    return TrainSummary(
        drafter=setup.manifest.drafter,
        steps=setup.sampler.steps,
        resumed_from=steps_done,
        skipped_steps=trainer.skipped_steps,
        train_samples=len(setup.samples),
        held_out_samples=len(setup.held_out),
        tokens_per_second=int(tokens) / trainer.seconds if trainer.seconds else None,
        held_out=next(scores, None),
    )
