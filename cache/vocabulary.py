"""A draft vocabulary is a cache's commonest tokens, in training and in exports alike."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def token_counts(
    samples: Iterable[tuple[Tensor, Tensor]], vocab_size: int, *, supervised_only: bool = True
) -> NDArray[np.int64]:
    """How often each token occurs, given each sample's `input_ids` and `loss_mask`."""
    counts = np.zeros(vocab_size, dtype=np.int64)
    for input_ids, loss_mask in samples:
        np.add.at(counts, input_ids.numpy()[loss_mask.numpy() if supervised_only else ...], 1)
    return counts


def commonest(counts: NDArray[np.int64], size: int) -> Tensor:
    """Token ids, the commonest first. Ties, and so any shortfall, go to the lowest ids."""
    return torch.from_numpy(np.argsort(-counts, kind="stable")[:size])
