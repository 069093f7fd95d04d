"""Scores drafts against the verifier's distribution, a chunk of logits at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from ..verifier.weights import VerifierWeights
from .batch import Batch

_LK_SHARPNESS = 3.0


class Target(NamedTuple):
    """The verifier's distribution p at some rows, over the draft vocabulary."""

    probabilities: Tensor  # [N, Vd]
    entropy: Tensor  # [N]
    best: Tensor  # [N]: its top token among the draft's, or -1 where that lies outside them


class Divergence(NamedTuple):
    with_gradient: Callable[[Tensor, Target], tuple[Tensor, Tensor]]
    """From the draft's logits: each row's loss, and its gradient with respect to them.

    The gradients are written out because autograd would keep several more copies of the logits.
    """
    plain: Callable[[Tensor, Tensor], Tensor]
    """Each row's loss from log q and p, for autograd to check those gradients by."""


def forward_kl(logits: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    log_q = logits.log_softmax(-1, dtype=torch.float32)
    loss = -torch.linalg.vecdot(target.probabilities, log_q) - target.entropy
    return loss, log_q.exp_().sub_(target.probabilities)


def total_variation(logits: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    """One minus the chance that rejection sampling accepts the draft."""
    q = logits.softmax(-1, dtype=torch.float32)
    excess = q - target.probabilities
    loss = excess.clamp(min=0).sum(-1)
    too_likely = q * (excess > 0)
    return loss, too_likely.addcmul_(q, too_likely.sum(-1, keepdim=True), value=-1)


def lk_hybrid(logits: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    """KL while a row's acceptance is low, where TV's gradient vanishes; TV once it is high."""
    kl, kl_gradient = forward_kl(logits, target)
    tv, tv_gradient = total_variation(logits, target)
    share_of_kl = torch.exp(-_LK_SHARPNESS * (1 - tv))
    return tv.lerp(kl, share_of_kl), tv_gradient.lerp_(kl_gradient, share_of_kl[:, None])


def _plain_kl(log_q: Tensor, p: Tensor) -> Tensor:
    return F.kl_div(log_q, p, reduction="none").sum(-1)


def _plain_tv(log_q: Tensor, p: Tensor) -> Tensor:
    return (log_q.exp() - p).relu().sum(-1)


def _plain_lk(log_q: Tensor, p: Tensor) -> Tensor:
    tv = _plain_tv(log_q, p)
    return tv.lerp(_plain_kl(log_q, p), torch.exp(-_LK_SHARPNESS * (1 - tv.detach())))


DIVERGENCES = {
    "kl": Divergence(forward_kl, _plain_kl),
    "tv": Divergence(total_variation, _plain_tv),
    "lk": Divergence(lk_hybrid, _plain_lk),
}


class Score(NamedTuple):
    """Sums, so that batches and ranks add up before anything is divided."""

    loss: Tensor
    weight: Tensor
    total: Tensor  # [depth]: drafts that were right up to this position
    correct: Tensor  # [depth]: those that were right here too

    @classmethod
    def nothing(cls, depth: int, device: torch.device) -> Self:
        return cls(*(torch.zeros(shape, device=device) for shape in ((), (), depth, depth)))

    def plus(self, other: "Score") -> "Score":
        return Score(*(a + b.detach() for a, b in zip(self, other, strict=True)))


class Slots(NamedTuple):
    """The N drafted tokens that count, out of [A, depth].

    They are sorted by target, so the drafts of one token share a chunk and the verifier's logits.
    """

    counted: Tensor  # [A, depth]
    draft: Tensor  # [N]
    position: Tensor  # [N]
    rows: Tensor  # [N], of the token before each
    weights: Tensor  # [N]

    @classmethod
    def of(cls, batch: Batch, anchors: Tensor, weights: Tensor) -> Self:
        """`weights` has one for each position in a draft."""
        counted = batch.drafted_in_answer(anchors, len(weights))
        draft, position = counted.nonzero().unbind(1)
        rows, order = (anchors[draft] + position).sort(stable=True)
        return cls(counted, draft[order], position[order], rows, weights[position[order]])

    def pick(self, drafted: Tensor) -> Tensor:
        return drafted[self.draft, self.position]

    def score(self, loss: Tensor, hits: Tensor) -> Score:
        correct = torch.zeros_like(self.counted).index_put_((self.draft, self.position), hits)
        correct = correct.cumprod(dim=1)
        total = F.pad(correct[:, :-1], (1, 0), value=1) * self.counted
        return Score(loss, self.weights.sum(), total.sum(0).float(), correct.sum(0).float())


class Term(NamedTuple):
    """The logits are a sum of these products."""

    features: Tensor  # [N, width]
    head: Tensor  # [Vd, width]


Observe = Callable[[Tensor, Target], tuple[Tensor, ...]]
"""Takes what a drafter's own loss needs from a chunk's logits, by row and with no gradient."""


class Verdict(NamedTuple):
    loss: Tensor
    hits: Tensor  # [N]: whether the top logit is the verifier's
    observed: tuple[Tensor, ...]  # Each [N, ...]


class Teacher:
    """The verifier's next-token distributions, rebuilt from its cached final states."""

    def __init__(
        self, verifier: VerifierWeights, vocabulary: Tensor, divergence: str, dtype: torch.dtype
    ) -> None:
        head = verifier.head.to(vocabulary.device, dtype)
        bias = None if verifier.head_bias is None else verifier.head_bias.to(head)
        self._whole = self._narrow = replace(verifier, head=head, head_bias=bias)
        if not torch.equal(vocabulary, torch.arange(len(head), device=vocabulary.device)):
            bias = None if bias is None else bias[vocabulary]
            self._narrow = replace(verifier, head=head[vocabulary], head_bias=bias)
        self._vocabulary = vocabulary
        self._draft_id = torch.full((len(verifier.head),), -1, device=vocabulary.device)
        self._draft_id[vocabulary] = torch.arange(len(vocabulary), device=vocabulary.device)
        self._divergence, self._dtype = DIVERGENCES[divergence], dtype

    def autocast(self) -> torch.autocast:
        """Has a drafter take its products in the dtype of the teacher's own."""
        device = self._vocabulary.device.type
        return torch.autocast(device, torch.bfloat16, enabled=self._dtype == torch.bfloat16)

    def score(
        self, drafted: Tensor, head: Tensor, batch: Batch, anchors: Tensor, weights: Tensor
    ) -> Score:
        """drafted: [A, depth, H], what `head` reads to predict the tokens after each anchor."""
        slots = Slots.of(batch, anchors, weights)
        loss, hits, _ = self.judge([Term(slots.pick(drafted), head)], batch, slots)
        return slots.score(loss, hits)

    def judge(
        self, terms: Sequence[Term], batch: Batch, slots: Slots, observe: Observe | None = None
    ) -> Verdict:
        with torch.autocast(slots.rows.device.type, enabled=False):
            return self._judge(terms, batch, slots, observe)

    def _judge(
        self, terms: Sequence[Term], batch: Batch, slots: Slots, observe: Observe | None
    ) -> Verdict:
        """Each chunk's gradients are taken at once, so that its logits need not be kept."""
        learning, rows, weights = torch.is_grad_enabled(), slots.rows, slots.weights
        vocabulary = len(self._vocabulary if learning else self._whole.head)
        size = rows_a_chunk(vocabulary, on_a_cpu=rows.is_cpu)
        cast = [Term(*(each.detach().to(self._dtype) for each in term)) for term in terms]
        gradients = [
            (
                torch.empty_like(x),
                torch.zeros_like(head) if learning and head.requires_grad else None,
            )
            for x, head in terms
        ]
        summed, hits, observed = weights.new_zeros(()), torch.empty_like(rows, dtype=torch.bool), []
        for start in range(0, max(len(rows), 1), size):  # Even no rows have something observed.
            chunk = slice(start, start + size)
            target = self._target(batch, rows[chunk], exact=not learning)
            logits = cast[0].features[chunk] @ cast[0].head.T
            for features, head in cast[1:]:
                logits.addmm_(features[chunk], head.T)
            hits[chunk] = top_tokens(logits) == target.best
            observed += [observe(logits, target)] if observe else []
            losses, gradient = self._divergence.with_gradient(logits, target)
            summed += losses @ weights[chunk]
            if not learning:
                continue
            gradient, weight = gradient.to(self._dtype), weights[chunk, None]
            for (features, head), (of_features, of_head) in zip(cast, gradients, strict=True):
                of_features[chunk] = (gradient @ head) * weight
                if of_head is not None:
                    _add_product(of_head, gradient.T, (features[chunk] * weight).to(self._dtype))
        attach: Callable[..., Tensor] = _WithGradients.apply
        loss = attach(summed, *chain(*terms), *chain(*gradients))
        return Verdict(loss, hits, tuple(map(torch.cat, zip(*observed, strict=True))))

    def _target(self, batch: Batch, rows: Tensor, *, exact: bool) -> Target:
        distinct, repeats = rows.unique_consecutive(return_inverse=True)
        final = batch.final[distinct].to(self._dtype)
        if exact:
            whole = self._whole.logits(final)
            logits, best = whole[:, self._vocabulary], self._draft_id[top_tokens(whole)]
        else:
            # The whole vocabulary would cost more than the drafter. Where the data's own token is
            # outside the draft's, the verifier's top token is taken to be outside too.
            logits = self._narrow.logits(final)
            best = top_tokens(logits).where(self._draft_id[batch.input_ids[distinct + 1]] >= 0, -1)
        log_p = logits.log_softmax(-1, dtype=torch.float32)
        p = log_p.exp()
        return Target(
            p.index_select(0, repeats), -torch.linalg.vecdot(p, log_p)[repeats], best[repeats]
        )


class PlainTeacher(Teacher):
    """Keeps all the logits at once, and leaves their gradients to autograd."""

    def _judge(
        self, terms: Sequence[Term], batch: Batch, slots: Slots, observe: Observe | None
    ) -> Verdict:
        p = self._narrow.logits(batch.final[slots.rows].float()).softmax(-1)
        logits = torch.stack([F.linear(x.float(), head.float()) for x, head in terms]).sum(0)
        loss = self._divergence.plain(logits.log_softmax(-1), p) @ slots.weights
        target = Target(p, torch.special.entr(p).sum(-1), p.argmax(-1))
        observed = observe(logits.detach(), target) if observe else ()
        return Verdict(loss, logits.argmax(-1) == target.best, observed)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Where the dtypes allow, with no second tensor of a head's size."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


def top_tokens(logits: Tensor) -> Tensor:
    if not logits.is_cpu:
        return logits.argmax(-1)
    return torch.from_numpy(logits.float().numpy().argmax(-1))  # Vectorised, as torch's is not.


def rows_a_chunk(vocabulary: int, *, on_a_cpu: bool) -> int:
    """Few enough that the logits stay in a CPU's cache, or take little of a GPU's memory."""
    return max(2 ** (21 if on_a_cpu else 26) // vocabulary, 128)


class _WithGradients(torch.autograd.Function):
    """Hands autograd a loss whose gradients are already known."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *inputs_then_gradients: Tensor | None) -> Tensor:
        ctx.save_for_backward(*inputs_then_gradients[len(inputs_then_gradients) // 2 :])
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (None if each is None else each * upstream for each in ctx.saved_tensors)
        return None, *scaled, *[None] * len(ctx.saved_tensors)
