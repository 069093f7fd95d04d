"""How tokens are chosen, and which drafted ones are accepted."""

import torch
from torch import Tensor


class Greedy:
    def choose(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def draft(self, logits: Tensor) -> Tensor:
        return self.choose(logits)

    def settle(self, drafted: Tensor, logits: Tensor) -> Tensor:
        """The accepted drafts, then one token of the verifier's. logits: [drafted + 1, V]."""
        best = logits.argmax(-1)
        return best[: _leading(drafted == best[:-1]) + 1]


class Sampling:
    """Rejection sampling: whatever is drafted, the output has the verifier's distribution."""

    def __init__(self, temperature: float, generator: torch.Generator) -> None:
        self._temperature, self._generator = max(temperature, 1e-30), generator  # float32's range.
        self._drafted_from: list[Tensor] = []

    def choose(self, logits: Tensor) -> Tensor:
        return self._draw(self._probabilities(logits))

    def draft(self, logits: Tensor) -> Tensor:
        self._drafted_from.append(self._probabilities(logits))
        return self._draw(self._drafted_from[-1])

    def settle(self, drafted: Tensor, logits: Tensor) -> Tensor:
        p, q = self._probabilities(logits), torch.cat(self._drafted_from)
        self._drafted_from.clear()
        at = torch.arange(len(drafted), device=drafted.device), drafted
        luck = torch.rand(len(drafted), generator=self._generator, device=drafted.device)
        accepted = _leading(luck * q[at] < p[at])
        last = p[accepted]
        if accepted < len(drafted):
            unmet = (last - q[accepted]).clamp(min=0)
            last = unmet if unmet.any() else last  # It is empty only through rounding.
        return torch.cat([drafted[:accepted], self._draw(last[None])])

    def _probabilities(self, logits: Tensor) -> Tensor:
        return ((logits - logits.amax(-1, keepdim=True)) / self._temperature).softmax(-1)

    def _draw(self, weights: Tensor) -> Tensor:
        return torch.multinomial(weights, 1, generator=self._generator)[:, 0]


Rule = Greedy | Sampling


def _leading(flags: Tensor) -> int:
    return int(flags.cumprod(0).sum())
