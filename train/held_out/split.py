"""Splits a corpus by conversation. No seed changes it, and nor does a cache that is added."""

from typing import NamedTuple

import numpy as np

from ..data import Corpus
from ..sampler import Numbers
from .groups import Flags, Groups

_MOST_HELD_OUT = 500
"""Conversations, from each cache."""


class Split(NamedTuple):
    held_out: Numbers
    groups: Numbers
    """Equal for held-out samples of one conversation."""
    left_out: Numbers
    """Samples on neither side, since either would leak."""

    def training(self, corpus: Corpus) -> Numbers:
        return np.delete(np.arange(len(corpus)), np.concatenate([self.held_out, self.left_out]))


def split_by_share(corpus: Corpus, share: float) -> Split:
    """The first cache that holds a conversation decides its side."""
    if not share:
        return Split(*np.zeros((3, 0), np.int64))
    decided: list[tuple[Groups, Flags]] = []
    held_out, left_out = [], []
    for groups in map(Groups.of, corpus.caches):
        unseen, seen = np.zeros((2, len(groups.draws)), np.bool_)
        for earlier, its_unseen in decided:
            unseen |= groups.sharing(earlier.keys_of(its_unseen))
            seen |= groups.sharing(earlier.keys_of(~its_unseen))
        unseen |= _drawn(groups, share) & ~seen
        held_out.append(unseen & ~seen)
        left_out.append(unseen & seen)
        decided.append((groups, held_out[-1]))
    return _split([groups for groups, _ in decided], held_out, left_out)


def split_by_last_cache(corpus: Corpus) -> Split:
    """All of the last cache is held out, and its conversations are left out of the others."""
    *others, last = every = [*map(Groups.of, corpus.caches)]
    nothing = [np.zeros(len(each.draws), np.bool_) for each in every]
    leaks = [each.sharing(last.keys) for each in others]
    return _split(every, [*nothing[:-1], ~nothing[-1]], [*leaks, nothing[-1]])


def split_as_version1(corpus: Corpus, share: float) -> Split:
    """It went by exact repeats alone. What that leaked stays out of training, and is not scored."""
    keys = np.concatenate([cache.conversation_keys for cache in corpus.caches])
    distinct = np.unique(keys)
    count = min(max(round(share * len(distinct)), 1 if share else 0), 500, len(distinct) - 1)
    is_unseen = np.isin(keys, distinct[:count])
    every = [*map(Groups.of, corpus.caches)]
    trained_on = []
    for groups, unseen in zip(every, np.split(is_unseen, corpus.starts[1:-1]), strict=True):
        trained_on.append(groups.keys_of(np.bincount(groups.of_sample, ~unseen) > 0))
    leaks = np.concatenate([g.sharing(np.concatenate(trained_on))[g.of_sample] for g in every])
    order = np.argsort(keys, kind="stable")[: is_unseen.sum()]
    scored = order[~leaks[order]]
    return Split(scored, np.searchsorted(distinct, keys[scored]), order[leaks[order]])


def _drawn(groups: Groups, share: float) -> Flags:
    """Those whose hash is in the lowest share: at least one, and never all."""
    wanted = max(int((groups.draws / 2**64 < share).sum()), 1)
    drawn = np.zeros(len(groups.draws), np.bool_)
    drawn[np.argsort(groups.draws)[: min(wanted, _MOST_HELD_OUT, len(drawn) - 1)]] = True
    return drawn


def _split(every: list[Groups], held_out: list[Flags], left_out: list[Flags]) -> Split:
    def samples(chosen: list[Flags]) -> Numbers:
        by_sample = [flags[groups.of_sample] for groups, flags in zip(every, chosen, strict=True)]
        return np.flatnonzero(np.concatenate(by_sample))

    unseen = samples(held_out)
    draws = np.concatenate([groups.draws[groups.of_sample] for groups in every])[unseen]
    order = np.argsort(draws, kind="stable")  # So that any first few are a fair draw too.
    return Split(unseen[order], np.unique(draws[order], return_inverse=True)[1], samples(left_out))
