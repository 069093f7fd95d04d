"""What a format has to say about itself, and the parts that formats share."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...core.console import Progress
from ...core.store import Store
from ...verifier.weights import VerifierWeights
from ..reader import Cache, Sample
from ..vocabulary import commonest, token_counts


@dataclass
class CacheFormat(ABC):
    """One trainer's offline format. All of them hold a sample a file, unshifted."""

    FILES: ClassVar[tuple[str, ...]]
    """Glob patterns for all that it writes, the samples first."""
    ID_OFFSET: ClassVar[int]
    """Added to a tap's number to give the trainer's own layer id."""

    cache: Cache
    store: Store
    layers: tuple[int, ...]
    draft_vocab: int

    @abstractmethod
    def sample_name(self, index: int) -> str: ...

    @abstractmethod
    def encode(self, sample: Sample) -> bytes: ...

    @abstractmethod
    def finish(self) -> None:
        """Write what describes the samples as a whole."""

    @abstractmethod
    def settings(self) -> list[str]:
        """What the trainer must be told, in its own words. The files don't record it."""

    def samples_taken(self) -> list[int]:
        return list(range(len(self.cache)))

    def caveats(self) -> Iterator[str]:
        """Where the trainer will see something other than what the verifier computed."""
        weights = self.weights
        extras = {
            "soft cap": weights.soft_cap is not None,
            "logit scale": weights.logit_scale != 1,
            "head bias": weights.head_bias is not None,
        }
        if names := [name for name, present in extras.items() if present]:
            yield (
                f"The verifier's logits depend on its {' and '.join(names)}. A trainer that "
                "rebuilds them from the head's weights alone learns another distribution."
            )

    @cached_property
    def weights(self) -> VerifierWeights:
        return self.cache.verifier_weights()

    @property
    def layer_ids(self) -> list[int]:
        return [layer + self.ID_OFFSET for layer in self.layers]

    @property
    def states_per_token(self) -> int:
        return len(self.layers) + 1

    def taps(self, sample: Sample) -> Tensor:
        """[T, K, H], in memory of its own."""
        return sample.taps[:, [self.cache.manifest.layers.index(each) for each in self.layers]]

    def count_tokens(self, *, supervised_only: bool) -> NDArray[np.int64]:
        cache = self.cache
        with Progress("Counting tokens", len(cache), "samples") as progress:
            samples = progress.track(map(cache.tokens, range(len(cache))))
            size = cache.manifest.verifier.vocab_size
            return token_counts(samples, size, supervised_only=supervised_only)

    def vocabulary_maps(self, counts: NDArray[np.int64]) -> dict[str, Tensor]:
        """In the order of token ids: offsets from draft ids, and a mask over the verifier's."""
        kept = commonest(counts, self.draft_vocab).sort().values
        return {"d2t": offsets(kept), "t2d": torch.isin(torch.arange(len(counts)), kept)}


def offsets(token_ids: Tensor) -> Tensor:
    """A `d2t` table: draft token i is the verifier's i + d2t[i]."""
    return token_ids - torch.arange(len(token_ids))


def compact_copy(tensor: Tensor) -> Tensor:
    """A compact copy, since torch.save stores all the memory that lies behind a view."""
    return tensor.clone(memory_format=torch.contiguous_format)


def torch_file(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()
