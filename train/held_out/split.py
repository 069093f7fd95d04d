"""Splits a corpus by conversation. No seed changes it, and nor does a cache that is added last."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...cache import Cache
from ..data import Corpus
from ..run.folder import Run
from ..sampler import Numbers
from .groups import Flags, Groups

_MOST_HELD_OUT, _MOST_SAMPLES = 500, 10_000
"""Conversations, and their samples, from each cache."""
_LOPSIDED = 4
"""A conversation is not held out if it is so many times both the usual one and the whole share."""


class Split(NamedTuple):
    held_out: Numbers
    groups: Numbers
    """Equal for held-out samples of one conversation."""
    left_out: Numbers
    """Samples on neither side, since either would leak."""

    def training(self, corpus: Corpus) -> Numbers:
        return np.delete(np.arange(len(corpus)), np.concatenate([self.held_out, self.left_out]))


def split_by_share(corpus: Corpus, share: float, earlier_run: Run | None = None) -> Split:
    """The first cache that holds a conversation decides its side, unless an earlier run has."""
    if not share:
        return Split(*np.zeros((3, 0), np.int64))
    every = [*map(Groups.of, corpus.caches)]
    held_out = _unseen_by(earlier_run, corpus, every) if earlier_run else {}
    left_out = {number: np.zeros_like(flags) for number, flags in held_out.items()}
    for number in sorted({*range(len(every))} - held_out.keys()):
        groups = every[number]
        unseen, seen = np.zeros((2, len(groups.draws)), np.bool_)
        for other, its_unseen in held_out.items():
            unseen |= groups.sharing(every[other].keys_of(its_unseen))
            seen |= groups.sharing(every[other].keys_of(~its_unseen))
        unseen |= _drawn(groups, share) & ~seen
        held_out[number], left_out[number] = unseen & ~seen, unseen & seen
    return _split(every, *([each[n] for n in sorted(each)] for each in (held_out, left_out)))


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
    sizes = np.bincount(groups.of_sample)
    order = np.argsort(groups.draws)
    order = order[sizes[order] <= _LOPSIDED * max(share * sizes.sum(), np.median(sizes))]
    is_wanted = (groups.draws[order] / 2**64 < share) & (sizes[order].cumsum() <= _MOST_SAMPLES)
    drawn = np.zeros(len(sizes), np.bool_)
    drawn[order[: min(max(int(is_wanted.sum()), 1), _MOST_HELD_OUT, len(sizes) - 1)]] = True
    return drawn


def held_out_by(run: Run, cache: Cache) -> Numbers:
    held_out = {(each.id, tuple(each.input_ids)) for each in run.held_out()}
    names = pa.array([name for name, _ in held_out], pa.string())
    named = np.flatnonzero(np.asarray(pc.is_in(cache.ids(), names)))
    return named[[(x.id, tuple(x.input_ids)) in held_out for x in cache.records(named)]]


def _unseen_by(run: Run, corpus: Corpus, every: list[Groups]) -> dict[int, Flags]:
    """For each cache that the run was trained on, the groups of which it saw nothing."""
    unseen = {}
    for number, (cache, groups) in enumerate(zip(corpus.caches, every, strict=True)):
        if any(map(cache.is_known_as, run.manifest.caches)):
            is_seen = np.ones(len(cache), np.bool_)
            is_seen[held_out_by(run, cache)] = False
            unseen[number] = np.bincount(groups.of_sample, is_seen) == 0
    return unseen


def _split(every: list[Groups], held_out: list[Flags], left_out: list[Flags]) -> Split:
    def samples(chosen: list[Flags]) -> Numbers:
        by_sample = [flags[groups.of_sample] for groups, flags in zip(every, chosen, strict=True)]
        return np.flatnonzero(np.concatenate(by_sample))

    unseen = samples(held_out)
    draws = np.concatenate([groups.draws[groups.of_sample] for groups in every])[unseen]
    order = np.argsort(draws, kind="stable")  # So that any first few are a fair draw too.
    return Split(unseen[order], np.unique(draws[order], return_inverse=True)[1], samples(left_out))
