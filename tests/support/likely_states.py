"""Made-up states that are predictable in the way that a model's are."""

import torch

from draftcache.verifier.weights import VerifierWeights


class LikelyStates:
    """Each slot is a linear function of the embedding or the slot before, plus uneven noise."""

    def __init__(self, hidden, slots=4, vocabulary=384, seed=0):
        self._random = torch.Generator().manual_seed(seed)
        self._steps = [0.9 * self._turn(hidden) for _ in range(slots)]
        spectrum = torch.arange(1, hidden + 1).rsqrt()[:, None]
        spectrum *= 0.4 / spectrum.square().mean().sqrt()
        self._noises = [spectrum * self._turn(hidden) for _ in range(slots)]
        table = torch.randn(vocabulary, hidden, generator=self._random, dtype=torch.bfloat16)
        self.weights = VerifierWeights(
            embedding=table,
            head=table * hidden**-0.5,
            norm_weight=torch.ones(hidden),
            norm_eps=1e-6,
        )

    def __call__(self, input_ids):
        """Float32 [T, slots, hidden]. The noise is new each time."""
        states = [self.weights.embedding[torch.as_tensor(input_ids).long()].float()]
        for step, noise in zip(self._steps, self._noises, strict=True):
            fresh = torch.randn(states[0].shape, generator=self._random)
            states.append(states[-1] @ step + fresh @ noise)
        return torch.stack(states[1:], 1)

    def tokens(self, count):
        return torch.randint(len(self.weights.embedding), (count,), generator=self._random)

    def _turn(self, hidden):
        return torch.linalg.qr(torch.randn(hidden, hidden, generator=self._random)).Q
