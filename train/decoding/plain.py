"""Decoding with no drafter: the baseline for speed, and the check on greedy output."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .verifier import Verifier

# A 16-bit verifier's logits move by a few roundings with the number of tokens that it reads.
_ROUNDINGS_IN_A_TIE = 3


class Disagreement(NamedTuple):
    position: int
    gap: float
    """How far the answer's token lies below the verifier's top logit."""
    is_near_tie: bool


@torch.inference_mode()
def retrace(verifier: Verifier, prompt: Sequence[int], answer: Sequence[int]) -> list[Disagreement]:
    """Generate a token at a time, and find where greedy decoding would leave this answer.

    It then follows the answer all the same, so that a near-tie hides no later fault.
    """
    verifier.reset()
    unread, found = prompt, []
    for position, token in enumerate(answer):
        logits = verifier.read(torch.tensor(unread, device=verifier.device)).logits[0]
        if int(logits.argmax()) != token:
            top = float(logits.max())
            gap = top - float(logits[token])
            # An offset can bring the top logit near zero, and leave its noise as it was.
            rounding = torch.finfo(verifier.dtype).eps * max(abs(top), top - float(logits.median()))
            is_near_tie = verifier.dtype.itemsize == 2 and gap <= _ROUNDINGS_IN_A_TIE * rounding
            found.append(Disagreement(position, gap, is_near_tie))
        unread = [token]
    return found
