"""The tokens that a drafter may propose."""

import numpy as np
import torch
from torch import Tensor

from ..core.console import Progress
from .corpus import Corpus
from .schedule import Numbers

_USUAL_SIZE = 32_000
_SMALL_SIZE = 8_192
_COVERAGE_THAT_SUFFICES = 0.98


def count_tokens(corpus: Corpus, samples: Numbers, *, visible: bool = True) -> Numbers:
    """How often each token is supervised in these samples."""
    counts = np.zeros(corpus.verifier.vocab_size, dtype=np.int64)
    with Progress("Counting tokens", len(samples), "samples", visible=visible) as progress:
        for number in progress.track(samples):
            input_ids, loss_mask = corpus.tokens(number)
            np.add.at(counts, input_ids.numpy()[loss_mask.numpy()], 1)
    return counts


def frequent_tokens(counts: Numbers, size: int | None) -> Tensor:
    """In order of id. Ties, and so any shortfall, go to the lowest ids."""
    by_frequency = np.argsort(-counts, kind="stable")
    if size is None:
        covered = counts[by_frequency[:_SMALL_SIZE]].sum()
        size = _SMALL_SIZE if covered >= _COVERAGE_THAT_SUFFICES * counts.sum() else _USUAL_SIZE
    return torch.from_numpy(np.sort(by_frequency[:size]))
