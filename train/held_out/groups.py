"""A cache's samples in groups that must stay on one side: the same conversation, in any form."""

from dataclasses import dataclass
from itertools import groupby
from typing import Self

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...cache import Cache
from ...core.console import Progress
from ...core.parallel import ordered_map
from ...prep.prepared.links import (
    CONVERSATION_ID,
    EARLIER_ANSWER,
    LAST_ANSWER,
    LINK,
    Links,
    answer_keys_of_tokens,
    encode_links,
)
from ..sampler import Numbers

Keys = NDArray[np.uint64]
Flags = NDArray[np.bool_]

# An opening is a greeting, and joins nothing, if it goes on in more than a few ways and is either
# short or very common.
_FEW_WAYS, _MANY_WAYS, _SHORT_ANSWERS = 8, 64, 100
# An id that so many samples share names their source.
_MANY_NAMESAKES, _LARGE_SHARE = 2000, 0.25
_REPEAT, _TURN = r"(~\d+)+$", r"#\d+(~\d+)*$"  # What `prepare` adds to an id.
_SAMPLES_PER_READ = 256


@dataclass(frozen=True)
class Groups:
    of_sample: Numbers
    """Each sample's group. They are numbered from 0."""
    draws: Keys
    """For each group, a hash of how it opens. More turns leave that as it was."""
    keys: Keys
    """Ascending. A conversation in another cache that has one of them belongs to its group."""
    of_key: Numbers

    @classmethod
    def of(cls, cache: Cache) -> Self:
        conversations, firsts, of_sample = np.unique(
            cache.conversation_keys, return_index=True, return_inverse=True
        )
        links = _links(cache)
        links = links[~np.isin(links["key"], _greetings(links))]
        links = links[np.isin(links["conversation"], conversations)]
        # From here on, a conversation goes by its first sample.
        linked = firsts[np.searchsorted(conversations, links["conversation"])]
        keys = np.concatenate([links["key"], conversations])
        order = np.argsort(keys, kind="stable")
        keys, holders = keys[order], np.concatenate([linked, firsts])[order]
        samples, alike = np.arange(len(cache)), np.flatnonzero(keys[1:] == keys[:-1])
        pairs = [(samples, firsts[of_sample]), (samples, _namesakes(cache))]
        leaders = _components(len(cache), [*pairs, (holders[alike], holders[alike + 1])])

        draws, answers = cache.conversation_keys.copy(), links["kind"] != CONVERSATION_ID
        opened, opening = np.unique(linked[answers], return_index=True)
        draws[opened] = links["key"][answers][opening]
        leaders, groups = np.unique(leaders, return_inverse=True)
        return cls(groups, draws[leaders], keys, groups[holders])

    def keys_of(self, chosen: Flags) -> Keys:
        return self.keys[chosen[self.of_key]]

    def sharing(self, keys: Keys) -> Flags:
        """For each group, whether it has one of these keys."""
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        found = np.zeros(len(self.draws), np.bool_)
        found[self.of_key[places[self.keys[places] == keys]]] = True
        return found


def _links(cache: Cache) -> Links:
    if stored := cache.stored_links():
        return np.frombuffer(stored, LINK)
    reads = np.split(np.arange(len(cache)), range(_SAMPLES_PER_READ, len(cache), _SAMPLES_PER_READ))
    records = (record for some in ordered_map(cache.records, reads) for record in some)
    with Progress("Comparing conversations", len(cache), "samples") as progress:
        found = b"".join(
            encode_links(name, answer_keys_of_tokens(each.tokens() for each in own), None)
            for name, own in groupby(progress.track(records), lambda record: record.conversation)
        )
    return np.frombuffer(found, LINK)


def _greetings(links: Links) -> Keys:
    answers = links[links["kind"] != CONVERSATION_ID]
    is_last = answers["kind"] == LAST_ANSWER
    endings, rows = np.unique(answers["key"][is_last], return_index=True)
    counts = np.zeros(is_last.sum(), np.bool_)
    counts[rows] = ~np.isin(endings, answers["key"][answers["kind"] == EARLIER_ANSWER])
    counted = answers[counts[is_last.cumsum() - is_last]]
    keys, firsts, ways = np.unique(counted["key"], return_index=True, return_counts=True)
    is_common = ways > min(_MANY_WAYS, _LARGE_SHARE * counts.sum())
    is_short = counted["answered"][firsts] < _SHORT_ANSWERS
    greetings: Keys = keys[(ways > _FEW_WAYS) & (is_common | is_short)]
    return greetings


def _namesakes(cache: Cache) -> Numbers:
    """For each sample, the first whose row had the same id, as the steps of one log do."""
    ids, keys = cache.ids(), cache.conversation_keys
    is_a_turn = (keys == np.roll(keys, 1)) | (keys == np.roll(keys, -1))
    rows = pc.if_else(is_a_turn, pc.replace_substring_regex(ids, _TURN, ""), ids)
    stems = pc.replace_substring_regex(rows, _REPEAT, "").combine_chunks()
    names = np.asarray(stems.dictionary_encode().indices)
    _, firsts, counts = np.unique(names, return_index=True, return_counts=True)
    is_a_source = counts[names] > min(_MANY_NAMESAKES, _LARGE_SHARE * len(names))
    return np.where(is_a_source, np.arange(len(names)), firsts[names])


def _components(count: int, pairs: list[tuple[Numbers, Numbers]]) -> Numbers:
    """For each number, the lowest that a chain of pairs leads to."""
    left, right = (np.concatenate(side) for side in zip(*pairs, strict=True))
    lowest = np.arange(count)
    while (apart := lowest[left] != lowest[right]).any():
        left, right = lowest[left[apart]], lowest[right[apart]]
        np.minimum.at(lowest, np.maximum(left, right), np.minimum(left, right))
        while (lowest[lowest] != lowest).any():
            lowest = lowest[lowest]
    return lowest
