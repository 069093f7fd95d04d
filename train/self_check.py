"""Checks training's fast paths against plain ones, on the device that is about to run them."""

from typing import Any

import torch
from torch import Tensor

from ..core.devices import dtype_named
from ..core.errors import DraftcacheError
from ..verifier.weights import VerifierWeights
from .batch import Batch
from .data import Corpus
from .drafters.attention import attending
from .drafters.base import Drafter
from .losses import PlainTeacher, Teacher, Verdict
from .options import Hyperparameters
from .sampler import Numbers, Planned

# These bound the plain loss's logits, whatever the batch. Half a gigabyte for 128,000 tokens.
_MOST_DRAFTED_TOKENS = {"cpu": 256, "accelerator": 1024}
_GROUPS_OF_QUERIES = 3
_FEWEST_STEPS_ON_A_CPU = 100
_SIZE_OF_A_FACTOR = 0.1  # At full size, rounding would compound from layer to layer.

# Relative errors. With a real verifier on a CPU, bfloat16 gives about 0.013.
_WORST_DECODING_ERROR = 0.02
_WORST_GRADIENT_ERROR = {"float32": 0.01, "bfloat16": 0.1}


class _Fast(Teacher):
    def judge(self, *arguments: Any, **named: Any) -> Verdict:
        verdict = super().judge(*arguments, **named)
        self.observed = verdict.observed
        return verdict


class _Plain(PlainTeacher):
    """Keeps the fast one's choices, such as its best few tokens, which rounding can change."""

    observed: tuple[Tensor, ...]

    def judge(self, *arguments: Any, **named: Any) -> Verdict:
        verdict = super().judge(*arguments, **named)
        has_choices = not all(each.is_floating_point() for each in verdict.observed)
        return verdict._replace(observed=self.observed) if has_choices else verdict


def is_worth_checking(device: torch.device, steps_left: int) -> bool:
    """On a CPU the check takes about as long as a step, which a short run would feel."""
    return steps_left >= (_FEWEST_STEPS_ON_A_CPU if device.type == "cpu" else 1)


def check_fast_paths(
    drafter: Drafter[Any],
    verifier: VerifierWeights,
    corpus: Corpus,
    samples: Numbers,
    hyperparameters: Hyperparameters,
) -> None:
    """Changes neither the drafter, which may still lie on the CPU, nor any global random state."""
    device, precision = corpus.device, hyperparameters.precision
    most = _MOST_DRAFTED_TOKENS["cpu" if device.type == "cpu" else "accelerator"]
    rows = max(most // drafter.depth, 8)
    for numbers in corpus.first_of_each_cache(samples):
        batch = corpus.batch(Planned(numbers)).excerpt(rows)
        on_cpu = corpus.batch(Planned(numbers), torch.device("cpu")).excerpt(rows)
        found, expected = ({"taps": each.taps, "final": each.final} for each in (batch, on_cpu))
        remedy = "Train from a copy made by `draftcache recode --codec raw --device cpu`."
        _compare(found, expected, _WORST_DECODING_ERROR, f"Decoding on {device}", remedy)

    weights, loss = _random_weights(drafter, device), hyperparameters.loss
    vocabulary = drafter.vocabulary.to(device)
    with attending(drafter, queries_per_group=max(rows // _GROUPS_OF_QUERIES, 1)):
        teacher = _Fast(verifier, vocabulary, loss, dtype_named(precision))
        found = _loss_and_gradients(drafter, weights, batch, teacher)
    with attending(drafter, queries_per_group=2**31, fused=False):
        plain = _Plain(verifier, vocabulary, loss, torch.float32)
        plain.observed = teacher.observed
        del teacher
        expected = _loss_and_gradients(drafter, weights, batch, plain)
    remedy = "Use another build of torch or another device"
    remedy += "." if precision == "float32" else ", or start a run with --compute-dtype float32."
    what = f"Training in {precision} on {device}"
    _compare(found, expected, _WORST_GRADIENT_ERROR[precision], what, remedy)


def _random_weights(drafter: Drafter[Any], device: torch.device) -> dict[str, Tensor]:
    """A new drafter's blocks are the identity, which would leave most gradients at zero."""
    noise = torch.Generator(device).manual_seed(0)

    def like(name: str, matrix: Tensor) -> Tensor:
        size = _SIZE_OF_A_FACTOR if name.endswith(drafter.factors) else 1.0
        drawn = torch.randn(matrix.shape, generator=noise, device=device)
        return drawn.mul_(size * matrix.shape[1] ** -0.5)

    return {
        name: like(name, weight) if weight.ndim == 2 else weight.detach().to(device)
        for name, weight in drafter.trained_weights().items()
    }


def _loss_and_gradients(
    drafter: Drafter[Any], weights: dict[str, Tensor], batch: Batch, teacher: Teacher
) -> dict[str, Tensor]:
    """Each matrix's gradient as a few random sums of its columns, which keep its relative error."""
    with teacher.autocast():
        leaves = {name: weight.requires_grad_() for name, weight in weights.items()}
        frozen = {
            name: each.to(batch.taps.device) for name, each in drafter.frozen_tensors().items()
        }
        loss = torch.func.functional_call(drafter, leaves | frozen, (batch, teacher)).loss
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    noise, found = torch.Generator().manual_seed(0), {"the loss": loss.detach()}
    for name, gradient in zip(leaves, gradients, strict=True):
        if gradient.ndim == 2:
            gradient = gradient @ torch.randn(gradient.shape[1], 16, generator=noise).to(gradient)
        found[f"the gradient of {name}"] = gradient
    return found


def _compare(
    found: dict[str, Tensor], expected: dict[str, Tensor], limit: float, what: str, remedy: str
) -> None:
    for name in expected:
        ours, plain = (each[name].cpu().double() for each in (found, expected))
        gap, size = (ours - plain).norm(), plain.norm()
        if not gap <= limit * size:
            raise DraftcacheError(
                f"{what} differs from the plain computation: {name} is off by {gap / size:.1%}.",
                remedy,
            )
