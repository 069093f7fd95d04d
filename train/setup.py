"""All that a run will be, worked out from its caches and options before anything is written."""

from collections.abc import Sequence

import msgspec
import torch
from torch import Tensor

from ..cache.manifest import CacheManifest
from ..core.console import warn
from ..core.devices import compute_dtype, name_of
from ..core.errors import DraftcacheError
from ..core.store import Location, Store
from .building import build_drafter, drafter_name
from .corpus import Corpus
from .destination import earlier_vocabulary
from .drafters.base import HEAD
from .opening import open_to_tune
from .options import DEFAULT_EPOCHS, TrainOptions
from .ranks import Ranks
from .run import FROZEN, HELD_OUT, VERIFIER_FOLDER, Recipe, RunManifest, tensor_bytes
from .saved import HeldOut
from .schedule import Schedule
from .vocabulary import count_tokens, frequent_tokens


class Setup:
    def __init__(
        self, locations: Sequence[Location], store: Store, options: TrainOptions, ranks: Ranks
    ) -> None:
        self._ranks, init = ranks, None
        if options.init:
            init = open_to_tune(options.init, CacheManifest.read(Store(locations[0])).verifier)
        taps = init.config.taps if init else options.layers
        self.corpus = corpus = Corpus(locations, taps, ranks.device)
        self.samples, self.held_out = corpus.split(options.held_out)
        self._check_has_drafts()
        recipe = _recipe(options, corpus.verifier.hidden_size, ranks)
        self.schedule = Schedule(self.samples, corpus.lengths, recipe)
        self.verifier = corpus.caches[0].verifier_weights()
        name = drafter_name(options, init)
        self.drafter = build_drafter(
            options, init, corpus, self.verifier, lambda: self._frequent_tokens(store, name, recipe)
        )
        self.manifest = RunManifest(
            drafter=name,
            config=msgspec.to_builtins(self.drafter.config),
            recipe=recipe,
            steps=self.schedule.steps,
            init=init.fingerprint() if init else None,
            own_ends=self.drafter.own_ends(self.verifier),
            caches=corpus.fingerprints,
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

    def _frequent_tokens(self, store: Store, drafter: str, recipe: Recipe) -> Tensor:
        ranks = self._ranks
        earlier = earlier_vocabulary(store, drafter, recipe, self.corpus.fingerprints)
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


def _recipe(options: TrainOptions, hidden_size: int, ranks: Ranks) -> Recipe:
    # Wider drafters need smaller updates, and larger batches to pay for Muon's own arithmetic.
    rate = min(4 / hidden_size, 0.01) / (1 if options.optimizer == "muon" else 4)
    return Recipe(
        loss=options.loss,
        train_head=options.train_head,
        draft_vocab=options.draft_vocab,
        epochs=options.epochs or (None if options.max_steps else DEFAULT_EPOCHS),
        max_steps=options.max_steps,
        batch_tokens=options.batch_tokens or max(4 * hidden_size, 1024),
        batches_a_step=options.accumulate * ranks.count,
        optimizer=options.optimizer,
        learning_rate=options.learning_rate or (rate / 10 if options.init else rate),
        held_out=options.held_out,
        seed=options.seed,
        precision=name_of(compute_dtype(ranks.device, asked=options.compute_dtype)),
    )
