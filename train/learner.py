"""One update of a drafter's weights, and its score on data that it doesn't learn from."""

import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..cache.verifier import VerifierWeights
from ..core.devices import dtype_named
from .batches import Batch
from .checkpoints import Checkpoint
from .drafters.base import Drafter
from .losses import Score, Teacher
from .optimizer import Optimizer
from .ranks import Ranks
from .run import Recipe

_LARGEST_GRADIENT_NORM = 1.0


class Learner:
    def __init__(
        self,
        drafter: Drafter[Any],
        verifier: VerifierWeights,
        recipe: Recipe,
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
        self._batches_a_step = recipe.batches_a_step // ranks.count
        self._replica = ranks.replicate(drafter)

    def learn(self, batches: Iterator[Batch], rate: float) -> tuple[Score, float]:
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
        scale = self._ranks.count / float(score.weight)
        gradients = [weight.grad for weight in self._weights.values() if weight.grad is not None]
        norm = float(torch.nn.utils.get_total_norm(gradients)) * scale
        if not (score.loss + norm).isfinite():
            return score, torch.nan
        for gradient in gradients:
            gradient.mul_(scale * _LARGEST_GRADIENT_NORM / max(norm, _LARGEST_GRADIENT_NORM))
        self._optimizer.step(rate)
        return score, norm

    @torch.no_grad()
    def assess(self, batches: Iterable[Batch]) -> Score:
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
