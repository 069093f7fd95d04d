"""Fits the calibration, slot by slot, each to what a decoder will know by then."""

from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ....core.console import Progress
from ....core.devices import compute_dtype, name_of
from ....verifier.weights import VerifierWeights
from ..base import Draw
from ..sizes import HEADER_BYTES_PER_VECTOR, Bits
from .codebooks import gaussian_codebooks
from .grades import EXACT, allot
from .slot import Aim, Scaling, Slot, lengths, product, tamed

_ROWS_AT_ONCE, _BAND, _HEAD_ROWS = 2048, 512, 4096
_BLOCK, _HOLD_OUT_EVERY = 128, 8
_FEWEST_TRIALS, _MOST_TRIALS = 256, 4096
_OUTLIER_NORM = 4.0  # Times the median. Such tokens would swamp the statistics of all the others.
_DEVIATION_LIMITS = (2.0**-4, 2.0**12)  # Times the median channel's.
_RIDGE = 1.0  # Times the number of inputs.
_WEAKEST_AXIS = 0.02  # Times the mean variance. Other text may be strong where the draw is not.
_ANY_TOKEN, _ANY_DIRECTION = 0.1, 0.05
_SLACK = 2.0
_PRICE_OCTAVES, _HALVINGS = (-16.0, 8.0), 9


class Targets(NamedTuple):
    """The errors are relative, and but for `worst` they are means over the cache."""

    bits: Bits
    finest: float
    """A tap that is this exact leaves the rest of its bits to the slots after it."""
    coarsest: float
    """A slot takes more bits than its share, rather than lose more than this."""
    kl: float
    """And so does `final`, for the teacher's KL divergence."""
    worst: float
    """For any one vector."""


def fit(draw: Draw, weights: VerifierWeights, targets: Targets, device: torch.device) -> bytes:
    fitting = _Fitting(draw, weights, targets, device)
    _, slots, hidden = draw.states.shape
    shares = [bits * hidden / 8 for bits in targets.bits.by_slot(slots)]
    tensors = {"codebooks": gaussian_codebooks()[0]} | _named(
        "embedding", fitting.embedding._asdict()
    )
    spare = 0.0
    with Progress("Fitting the codec", slots, "slots") as progress:
        for number, share in enumerate(progress.track(shares)):
            # What a slot saves is shared among those after it.
            budget = share + spare / (slots - number)
            found, spent = fitting.next_slot(number, budget)
            tensors |= _named(str(number), found)
            spare = max(0.0, spare + share - spent)
    return safetensors.torch.save(tensors)


def _named(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": each.cpu().contiguous() for name, each in tensors.items()}


class _Fitting:
    def __init__(
        self, draw: Draw, weights: VerifierWeights, targets: Targets, device: torch.device
    ) -> None:
        self._draw, self._weights, self._targets, self._device = draw, weights, targets, device
        self._arithmetic = compute_dtype(device, stored=name_of(draw.states.dtype))
        self._learnt, self._trials = _split(len(draw.states), draw.cache_tokens)
        self.embedding = self._scaling(weights.embedding[draw.input_ids[self._trials]])
        self._before: Tensor | None = None
        """The last slot as decoded, for every token of the draw."""

    def next_slot(self, number: int, budget: float) -> tuple[dict[str, Tensor], float]:
        """Its tensors, and the bytes that it spends on a token."""
        states = self._draw.states[:, number]
        is_final = number == self._draw.states.shape[1] - 1
        norms = torch.cat([lengths(some) for some in states.split(_ROWS_AT_ONCE)])
        usual = norms <= _OUTLIER_NORM * norms.median()
        learnt = self._learnt[usual[self._learnt]]
        scaling = self._scaling(states[self._trials])
        predictor, covariance = self._regress(states, scaling, learnt)
        tried = self._trials[usual[self._trials]]
        residuals = scaling.apply(states[tried].to(self._device))
        residuals -= product(self._inputs(tried), predictor.to(self._arithmetic))
        metric = self._teacher_metric(states, scaling) if is_final else None
        axes, variance = self._principal_axes(covariance, residuals, metric)
        del covariance, residuals, metric
        tensors = scaling._asdict() | {
            "predictor": predictor,
            "axes": axes,
            "deviation": variance.sqrt(),
            "counts": allot(variance.cpu(), gaussian_codebooks()[1]),
        }
        slot = Slot(tensors, gaussian_codebooks()[0], self._device, self._arithmetic)
        norm = float(norms[norms > 0].median().nan_to_num(1.0))
        aim, spent = self._aim(slot, states, norm, float(variance.mean()), budget, is_final)
        if not is_final:
            self._keep_decoded(slot, states, aim)
        return tensors | {"aim": torch.tensor(aim, dtype=torch.float32)}, spent

    def _inputs(self, rows: Tensor) -> Tensor:
        embedded = self._weights.embedding[self._draw.input_ids[rows]].to(self._device)
        inputs = tamed(self.embedding.apply(embedded), self._arithmetic)
        if self._before is None:
            return inputs
        return torch.cat([inputs, self._before[rows].to(inputs)], 1)

    def _scaling(self, vectors: Tensor) -> Scaling:
        """A channel's weight goes by the root of its deviation, as in q4."""
        vectors = vectors.to(self._device, torch.float64)
        norms = vectors.norm(dim=-1)
        usual = vectors[norms <= _OUTLIER_NORM * norms.median()]
        mean = usual.mean(0)
        deviation = (usual - mean).square().mean(0).sqrt()
        weight = (deviation / deviation.median()).nan_to_num(1.0).clamp(*_DEVIATION_LIMITS).sqrt()
        # A draw of one token has no spread, so its size stands in.
        size = (deviation / weight).square().mean().sqrt().clamp(min=mean.abs().median() / 64)
        return Scaling(mean.float(), (weight * (size if size > 0 else 1)).float())

    def _regress(self, states: Tensor, scaling: Scaling, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Ridge regression, rounded as it will be stored, and the scatter of what it leaves."""
        width = self._inputs(rows[:0]).shape[1]
        moments = torch.zeros(2 * [width + states.shape[1]], device=self._device)
        for some in rows.split(_ROWS_AT_ONCE):
            outputs = scaling.apply(states[some].to(self._device))
            _add_scatter(moments, torch.cat([self._inputs(some), outputs], 1))
        gram, cross, ridge = moments[:width, :width], moments[:width, width:], _RIDGE * width
        gram.diagonal().add_(ridge)
        solved: Tensor = torch.linalg.solve(gram, cross)
        left = moments[width:, width:].addmm(cross.add_(solved, alpha=ridge).T, solved, alpha=-1)
        left.diagonal().add_(1)
        return solved.bfloat16().contiguous(), left

    def _teacher_metric(self, states: Tensor, scaling: Scaling) -> Tensor:
        """M, such that an error e in the scaled `final` costs the teacher a KL of about eMe / 2.

        It is the head's Fisher information, with a little for tokens that the draw never favours.
        """
        # A whole head in float32 would take more memory than all the rest.
        parts = self._weights.to_head(self._device).split_head(_HEAD_ROWS)
        vocabulary, hidden = self._weights.head.shape
        centre = torch.stack([part.head.float().sum(0) for part in parts]).sum(0) / vocabulary
        chances = torch.full((vocabulary,), _ANY_TOKEN / vocabulary, device=self._device)
        metric = torch.zeros(hidden, hidden, device=self._device)
        for some in self._trials.split(512):
            final = states[some].to(self._device, self._arithmetic)
            teacher = torch.cat([part.logits(final) for part in parts], 1)
            teacher = teacher.softmax(-1, dtype=torch.float32).nan_to_num_(0)
            chances += teacher.sum(0) / len(self._trials)
            expected = -centre.repeat(len(some), 1)
            for part, chance in zip(parts, teacher.split(_HEAD_ROWS, 1), strict=True):
                expected += product(chance, part.head.to(final))
            metric.addmm_(expected.T, expected, alpha=-1 / len(self._trials))
        for part, chance in zip(parts, chances.split(_HEAD_ROWS), strict=True):
            _add_scatter(metric, (part.head - centre).mul_(chance.sqrt()[:, None]))
        scale = scaling.weight.double() * self._weights.logit_scale
        return metric.double().mul_(scale).mul_(scale[:, None])

    def _principal_axes(
        self, covariance: Tensor, tried: Tensor, metric: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """A row for each axis, strongest first, and the variances of `tried` along them.

        With a metric, the axes are stretched so that an error costs the same on each.
        """
        if metric is None:
            onto = back = torch.linalg.eigh(covariance).eigenvectors
        else:
            self._kl_per_error = float(metric.diagonal().mean()) / 2
            costs, basis = torch.linalg.eigh((metric / metric.diagonal().mean()).float())
            roots = (costs.clamp(min=0) + _ANY_DIRECTION).sqrt()
            stretch = basis * roots
            directions = torch.linalg.eigh(stretch.T @ covariance @ stretch).eigenvectors
            onto, back = stretch @ directions, basis.div_(roots) @ directions
        # On the tokens that they were found from, the weak axes look weaker than they are.
        variance = (tried @ onto).square_().mean(0).nan_to_num(1.0)
        variance = variance.clamp(min=max(_WEAKEST_AXIS * float(variance.mean()), 1e-8))
        variance, order = variance.sort(descending=True, stable=True)
        return back.T[order].bfloat16(), variance

    def _aim(
        self,
        slot: Slot,
        states: Tensor,
        norm: float,
        variance: float,
        budget: float,
        is_final: bool,
    ) -> tuple[Aim, float]:
        """The price at which the slot spends its budget, unless the targets say otherwise."""
        targets, exact = self._targets, states[self._trials].to(self._device)
        predicted = slot.predict(self._inputs(self._trials))
        sizes = torch.full((EXACT + 1,), exact[0].nbytes)
        sizes[: len(slot.layouts.sizes)] = slot.layouts.sizes
        low, high = _PRICE_OCTAVES
        for _ in range(_HALVINGS):
            price = variance * 2 ** (octave := (low + high) / 2)
            aim = Aim(price, _SLACK * slot.usual_error(price), norm, targets.worst)
            coded = slot.encode(exact, predicted, aim)
            spent = HEADER_BYTES_PER_VECTOR + float(sizes[coded.grades.cpu()].float().mean())
            error = float(coded.lost.nan_to_num(0, 0).clamp(max=1).mean())
            kl = float(coded.errors.mean()) * self._kl_per_error if is_final else 0.0
            too_coarse = error > targets.coarsest or kl > targets.kl
            has_room = spent < budget and (is_final or error > targets.finest)
            low, high = (low, octave) if too_coarse or has_room else (octave, high)
        return aim, spent

    def _keep_decoded(self, slot: Slot, states: Tensor, aim: Aim) -> None:
        """In place of the slot before, and in 16 bits, which is far finer than the codes."""
        before = self._before
        decoded = torch.empty(states.shape, dtype=torch.bfloat16) if before is None else before
        for rows in torch.arange(len(states)).split(_ROWS_AT_ONCE):
            predicted = slot.predict(self._inputs(rows))
            coded = slot.encode(states[rows].to(self._device), predicted, aim)
            decoded[rows] = tamed(coded.scaled, decoded.dtype).cpu()
        self._before = decoded


def _add_scatter(total: Tensor, rows: Tensor) -> None:
    """Adds rowsᵀ rows. It is symmetric, so half of it is computed and the rest copied."""
    for start in range(0, len(total), _BAND):
        band, after = slice(start, start + _BAND), start + _BAND
        found = rows[:, band].T @ rows[:, start:]
        total[band, start:] += found
        total[after:, band] += found[:, _BAND:].T


def _split(tokens: int, cache_tokens: int) -> tuple[Tensor, Tensor]:
    """The rows to learn from, and those to try the result on, which stand for the whole cache.

    So the second are held out from the first, but for the share of the cache that was learnt from.
    """
    rows = torch.arange(tokens)
    held_out = rows // _BLOCK % _HOLD_OUT_EVERY == _HOLD_OUT_EVERY - 1
    learnt, unseen = rows[~held_out], rows[held_out]
    count = min(max(tokens // _HOLD_OUT_EVERY, _FEWEST_TRIALS), _MOST_TRIALS, tokens)
    from_unseen = min(round(count * (1 - len(learnt) / cache_tokens)), len(unseen))
    shuffled = np.random.RandomState(0).permutation
    picked = unseen[shuffled(len(unseen))[:from_unseen]], learnt[shuffled(len(learnt))]
    return learnt, torch.cat(picked)[:count]
