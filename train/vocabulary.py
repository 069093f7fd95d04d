"""The tokens that a drafter may propose."""

import torch
from torch import Tensor

from ..cache.vocabulary import commonest, token_counts
from ..core.console import Progress
from .corpus import Corpus, read_ahead
from .ranks import Ranks
from .schedule import Numbers

_SMALLEST, _LARGEST = 8_192, 32_000
_OFTEN_ENOUGH_TO_LEARN = 10
_READS_AT_ONCE = 16


def count_tokens(corpus: Corpus, samples: Numbers, ranks: Ranks) -> Numbers:
    """How often each token is supervised in these samples. The ranks share the work."""
    ours = samples[ranks.rank :: ranks.count]
    with Progress("Counting tokens", len(ours), "samples", visible=ranks.leads) as progress:
        tokens = progress.track(read_ahead(corpus.tokens, ours, _READS_AT_ONCE))
        counts = token_counts(tokens, corpus.verifier.vocab_size)
    return ranks.sum(torch.from_numpy(counts).to(ranks.device))[0].cpu().numpy()


def frequent_tokens(counts: Numbers, size: int | None) -> Tensor:
    """In order of id."""
    if size is None:
        learnable = int((counts >= _OFTEN_ENOUGH_TO_LEARN).sum())
        size = min(max(learnable - learnable % 128, _SMALLEST), _LARGEST)
    return commonest(counts, size).sort().values
