"""The training loop: step, validate, save."""

import math
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..core.console import Progress, note, warn
from ..core.devices import dtype_named, explaining_out_of_memory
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


class Learner:
    def __init__(
        self,
        drafter: Drafter[Any],
        verifier: VerifierWeights,
        recipe: Hyperparameters,
        ranks: Ranks,
    ) -> None:
        dtype = dtype_named(recipe.precision)
        # On a CPU, oneDNN would keep gigabytes of kernels for shapes that never recur.
        for cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
            os.environ.setdefault(cache, "32")
        self._drafter, self._ranks, self._dtype = drafter.to(ranks.device), ranks, dtype
        self._teacher = Teacher(verifier, drafter.vocabulary, recipe.loss, dtype)
        self._weights = drafter.trained_weights()
        self._optimizer = Optimizer(self._weights, recipe, dtype)
        self._batches_a_step = recipe.batches_a_step // ranks.world_size
        self._replica = ranks.replicate(drafter)

    def train_step(self, batches: Iterator[Batch], rate: float) -> tuple[Score, float]:
        """Take one step's batches, and give all ranks' score and the gradient's norm.

        If that norm is not finite, nothing was updated.
        """
        self._drafter.zero_grad()
        score = Score.nothing(self._drafter.depth, self._ranks.device)
        replica = self._replica
        for left in reversed(range(self._batches_a_step)):
            waits = left and isinstance(replica, DistributedDataParallel)
            with replica.no_sync() if waits else nullcontext():  # type: ignore[operator]
                scored = self._score(replica, next(batches))
                scored.loss.backward()
            score = score.plus(scored)
        score = Score(*self._ranks.sum(*score))
        if not score.weight:
            return score, 0.0

        # DDP took the mean over ranks. This makes it the mean over all of their drafted tokens.
        scale = self._ranks.world_size / float(score.weight)
        gradients = [weight.grad for weight in self._weights.values() if weight.grad is not None]
        norm = float(torch.nn.utils.get_total_norm(gradients)) * scale
        if not (score.loss + norm).isfinite():
            return score, torch.nan
        for gradient in gradients:
            gradient.mul_(scale * _LARGEST_GRADIENT_NORM / max(norm, _LARGEST_GRADIENT_NORM))
        self._optimizer.step(rate)
        return score, norm

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch]) -> Score:
        score = Score.nothing(self._drafter.depth, self._ranks.device)
        for batch in batches:
            score = score.plus(self._score(self._drafter, batch))
        return Score(*self._ranks.sum(*score))

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(step, dict(self._weights), self._optimizer.state())

    def restore(self, checkpoint: Checkpoint) -> None:
        with torch.no_grad():
            for name, weight in self._weights.items():
                weight.copy_(checkpoint.weights[name])
        self._optimizer.load_state(checkpoint.optimizer)

    def _score(self, module: torch.nn.Module, batch: Batch) -> Score:
        device = self._ranks.device.type
        with torch.autocast(device, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            score: Score = module(batch, self._teacher)
        return score


@dataclass
class Loop:
    learner: Learner
    corpus: Corpus
    sampler: Sampler
    held_out: Numbers
    recipe: Hyperparameters
    ranks: Ranks
    store: Store
    log: MetricsLog | None
    """Only the leading rank has one."""
    save_every: int | None

    tokens: int = 0
    seconds: float = 0.0
    skipped_steps: int = 0
    _failures_in_a_row: int = 0
    _samples_of_step: list[str] = field(default_factory=list)
    _last_saved: float = field(default_factory=time.monotonic)

    def run(self, steps_done: int) -> None:
        steps, ends = self.sampler.steps, self.sampler.epoch_ends
        scored_at = ends[:: -math.ceil(len(ends) / _MOST_HELD_OUT_SCORES)]
        batches = self._batches(steps_done)
        with (
            Progress(
                "Training", steps, "steps", done=steps_done, visible=self.ranks.is_main
            ) as bar,
            explaining_out_of_memory("Lower --batch-tokens, and raise --accumulate to match."),
        ):
            for step in range(steps_done + 1, steps + 1):
                started = time.perf_counter()
                metrics = self._train_step(step, batches)
                self.seconds += time.perf_counter() - started
                bar.advance(detail=str(metrics) if metrics else None)
                if step in scored_at:
                    self._validate(step)
                if self.log and (step == steps or self._checkpoint_is_due(step)):
                    self.log.publish()  # First, because a saved last step is never run again.
                    self._save(step)

    def _batches(self, steps_done: int) -> Iterator[Batch]:
        plan = self.sampler.batches(steps_done)
        for batch in self.corpus.batches(
            islice(plan, self.ranks.rank, None, self.ranks.world_size)
        ):
            self.tokens += len(batch.input_ids)
            self._samples_of_step += batch.ids
            yield batch

    def _train_step(self, step: int, batches: Iterator[Batch]) -> Metrics | None:
        rate = self.recipe.learning_rate * rate_factor(step, self.sampler.steps)
        self._samples_of_step.clear()
        score, gradient_norm = self.learner.train_step(batches, rate)
        if not math.isfinite(gradient_norm):
            self._report_failure(step)
            return None
        if not score.weight:
            return None
        self._failures_in_a_row = 0
        metrics = Metrics.of(score, step, "train", rate, gradient_norm)
        if self.log:
            self.log.add(metrics)
        return metrics

    def _report_failure(self, step: int) -> None:
        samples = ", ".join(map(repr, self._samples_of_step))
        warn(f"Step {step} made no update: its loss or gradient is not finite. Samples: {samples}.")
        self.skipped_steps += 1
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= min(_MOST_FAILURES_IN_A_ROW, self.sampler.steps):
            raise DraftcacheError(
                f"The last {self._failures_in_a_row} steps had no finite loss or gradient.",
                "Check the cache with `draftcache verify`, or use a lower --learning-rate.",
            )

    def _validate(self, step: int) -> None:
        corpus, recipe = self.corpus, self.recipe
        packed = pack(self.held_out, corpus.lengths, recipe.batch_tokens)
        ours = map(Planned, packed[self.ranks.rank :: self.ranks.world_size])
        score = self.learner.validate(corpus.batches(ours))
        if self.log and score.weight:
            metrics = Metrics.of(score, step, "held_out")
            note(f"Held out, after step {step:,}: {metrics}")
            if math.isfinite(metrics.loss):
                self.log.add(metrics)

    def _checkpoint_is_due(self, step: int) -> bool:
        if self.save_every:
            return step % self.save_every == 0
        return time.monotonic() - self._last_saved > _SECONDS_BETWEEN_CHECKPOINTS

    def _save(self, step: int) -> None:
        checkpoint = self.learner.checkpoint(step)
        if not all(weight.isfinite().all() for weight in checkpoint.weights.values()):
            raise DraftcacheError(
                f"The weights are not finite after step {step}, and were not saved.",
                "Use a lower --learning-rate.",
            )
        is_last = step == self.sampler.steps
        checkpoints.save(self.store, checkpoint._replace(optimizer={}) if is_last else checkpoint)
        self._last_saved = time.monotonic()
