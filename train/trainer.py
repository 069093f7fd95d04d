"""The training loop: step, validate, save."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..core.console import Progress, note, warn
from ..core.devices import dtype_named
from ..core.errors import DraftcacheError
from ..core.store import Store
from ..verifier.weights import VerifierWeights
from .batch import Batch
from .data import Corpus, Numbers, Planned, Sampler, pack
from .distributed import Ranks
from .drafters.base import Drafter
from .losses import Score, Teacher
from .metrics import Metrics, MetricsLog
from .optimizer import Optimizer, rate_factor
from .options import Hyperparameters
from .run import checkpoints
from .run.checkpoints import Checkpoint

_LARGEST_GRADIENT_NORM = 1.0
_SECONDS_BETWEEN_CHECKPOINTS = 600
_MOST_FAILURES_IN_A_ROW = 5
_MOST_HELD_OUT_SCORES = 20


class Trainer:
    """One rank's share of a run. All ranks take each step together, and the main one writes."""

    def __init__(
        self,
        drafter: Drafter[Any],
        verifier: VerifierWeights,
        corpus: Corpus,
        sampler: Sampler,
        held_out: Numbers,
        hyperparameters: Hyperparameters,
        ranks: Ranks,
    ) -> None:
        # On a CPU, oneDNN would keep gigabytes of kernels for shapes that never recur.
        for cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
            os.environ.setdefault(cache, "32")
        self._corpus, self._sampler, self._held_out = corpus, sampler, held_out
        self._hyperparameters, self._ranks = hyperparameters, ranks
        dtype = dtype_named(hyperparameters.precision)
        self._drafter = drafter.to(ranks.device)
        self._teacher = Teacher(verifier, drafter.vocabulary, hyperparameters.loss, dtype)
        self._weights = drafter.trained_weights()
        self._optimizer = Optimizer(self._weights, hyperparameters, dtype)
        self._replica = ranks.replicate(drafter)
        self._failures_in_a_row = 0
        self.step = self.skipped_steps = self.tokens = 0
        self.seconds = 0.0

    def run(self, store: Store, log: MetricsLog | None, save_every: int | None) -> None:
        """Take the steps that remain. Only the main rank has a log."""
        ranks, steps, ends = self._ranks, self._sampler.steps, self._sampler.epoch_ends
        scored_at = ends[:: -math.ceil(len(ends) / _MOST_HELD_OUT_SCORES)]
        ours = islice(self._sampler.batches(self.step), ranks.rank, None, ranks.world_size)
        batches, last_saved = self._corpus.batches(ours), time.monotonic()
        with Progress("Training", steps, "steps", done=self.step, visible=ranks.is_main) as bar:
            while self.step < steps:
                started = time.perf_counter()
                metrics = self.train_step(batches)
                self.seconds += time.perf_counter() - started
                bar.advance(detail=str(metrics) if metrics else None)
                if log and metrics:
                    log.add(metrics)
                if self.step in scored_at and (held_out := self.validate()) and log:
                    note(f"Held out, after step {self.step:,}: {held_out}")
                    if math.isfinite(held_out.loss):
                        log.add(held_out)
                is_overdue = time.monotonic() - last_saved > _SECONDS_BETWEEN_CHECKPOINTS
                is_due = self.step % save_every == 0 if save_every else is_overdue
                if log and (is_due or self.step == steps):
                    log.publish()  # First, because a saved last step is never run again.
                    self.save(store)
                    last_saved = time.monotonic()

    def train_step(self, batches: Iterator[Batch]) -> Metrics | None:
        """One update, from all ranks' next batches. None if it made none."""
        self.step += 1
        self._drafter.zero_grad()
        ranks, replica, samples = self._ranks, self._replica, list[str]()
        score = Score.nothing(self._drafter.depth, ranks.device)
        for left in reversed(range(self._hyperparameters.batches_a_step // ranks.world_size)):
            batch = next(batches)
            self.tokens += len(batch.input_ids)
            samples += batch.ids
            waits = left and isinstance(replica, DistributedDataParallel)
            with replica.no_sync() if waits else nullcontext():  # type: ignore[operator]
                with self._teacher.autocast():
                    scored = replica(batch, self._teacher)
                scored.loss.backward()
            score = score.plus(scored)
            del batch  # Its memory serves the next.
        score = Score(*ranks.sum(*score))
        if not score.weight:
            return None

        # DDP took the mean over ranks. This makes it the mean over all of their drafted tokens.
        scale = ranks.world_size / float(score.weight)
        gradients = [weight.grad for weight in self._weights.values() if weight.grad is not None]
        norm = float(torch.nn.utils.get_total_norm(gradients)) * scale
        if not (score.loss + norm).isfinite():
            self._skip_step(samples)
            return None
        self._failures_in_a_row = 0
        for gradient in gradients:
            gradient.mul_(scale * _LARGEST_GRADIENT_NORM / max(norm, _LARGEST_GRADIENT_NORM))
        rate = self._hyperparameters.learning_rate * rate_factor(self.step, self._sampler.steps)
        self._optimizer.step(rate)
        return Metrics.of(score, self.step, "train", rate, norm)

    @torch.no_grad()
    def validate(self) -> Metrics | None:
        """None if the held-out samples have nothing to draft."""
        ranks, corpus = self._ranks, self._corpus
        packed = pack(self._held_out, corpus.lengths, self._hyperparameters.batch_tokens)
        score = Score.nothing(self._drafter.depth, ranks.device)
        for batch in corpus.batches(map(Planned, packed[ranks.rank :: ranks.world_size])):
            with self._teacher.autocast():
                score = score.plus(self._drafter(batch, self._teacher))
        score = Score(*ranks.sum(*score))
        return Metrics.of(score, self.step, "held_out") if score.weight else None

    def save(self, store: Store) -> None:
        if not all(weight.isfinite().all() for weight in self._weights.values()):
            raise DraftcacheError(
                f"The weights are not finite after step {self.step}, and were not saved.",
                "Use a lower --learning-rate.",
            )
        optimizer = {} if self.step == self._sampler.steps else self._optimizer.state()
        checkpoints.save(store, Checkpoint(self.step, dict(self._weights), optimizer))

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        self.step = checkpoint.step
        for name, weight in self._weights.items():
            weight.copy_(checkpoint.weights[name])
        self._optimizer.load_state(checkpoint.optimizer)

    def _skip_step(self, samples: list[str]) -> None:
        warn(
            f"Step {self.step} made no update: its loss or gradient is not finite. "
            f"Samples: {', '.join(map(repr, samples))}."
        )
        self.skipped_steps += 1
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= min(_MOST_FAILURES_IN_A_ROW, self._sampler.steps):
            raise DraftcacheError(
                f"The last {self._failures_in_a_row} steps had no finite loss or gradient.",
                "Check the cache with `draftcache verify`, or use a lower --learning-rate.",
            )
