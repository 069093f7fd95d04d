"""Counts of accepted drafts, and how far a figure made from them can be trusted.

The rounds of one conversation are alike, so errors come from a jackknife over conversations.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple, Self

import msgspec


class Rounds(msgspec.Struct, frozen=True):
    """Of speculation, in one conversation."""

    conversation: str
    category: str | None
    count: int
    reached: tuple[int, ...]
    """For each drafted position, the rounds that were accepted up to it."""

    @classmethod
    def of(
        cls, conversation: str, category: str | None, accepted: Sequence[int], depth: int
    ) -> Self:
        """`accepted` has each round's number of accepted drafts."""
        reached = tuple(sum(count > position for count in accepted) for position in range(depth))
        return cls(conversation, category, len(accepted), reached)


class Estimate(NamedTuple):
    value: float
    margin: float | None
    """Half the width of a 95% confidence interval. One conversation gives none."""

    def __str__(self) -> str:
        return f"{self.value:.2f}" + ("" if self.margin is None else f" ± {self.margin:.2f}")


class Acceptance(msgspec.Struct, frozen=True, kw_only=True):
    acceptance_length: float
    """Tokens gained by one pass of the verifier: 1 + accepted drafts / rounds, as vLLM counts."""
    acceptance_margin: float | None
    """Half the width of its 95% confidence interval. None for a single conversation."""
    acceptance_by_position: tuple[float, ...]
    """The share of rounds that were accepted up to each drafted token."""
    acceptance_by_category: dict[str, float]
    rounds: int
    conversations: tuple[Rounds, ...]

    @classmethod
    def of(cls, answers: Iterable[Rounds]) -> "Acceptance":
        """At least one of the answers must have a round."""
        conversations = _merged(answers)
        length = acceptance_length(conversations)
        return Acceptance(
            acceptance_length=length.value,
            acceptance_margin=length.margin,
            acceptance_by_position=tuple(each.value for each in by_position(conversations)),
            acceptance_by_category={k: v.value for k, v in by_category(conversations).items()},
            rounds=sum(each.count for each in conversations),
            conversations=conversations,
        )

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.acceptance_length, self.acceptance_margin)


def acceptance_length(conversations: Sequence[Rounds]) -> Estimate:
    accepted, pulls = _per_round(conversations, slice(None))
    return Estimate(1 + accepted, _margin(pulls))


def by_position(conversations: Sequence[Rounds]) -> list[Estimate]:
    depth = max(len(each.reached) for each in conversations)
    shares = (_per_round(conversations, slice(at, at + 1)) for at in range(depth))
    return [Estimate(share, _margin(pulls)) for share, pulls in shares]


def by_category(conversations: Sequence[Rounds]) -> dict[str, Estimate]:
    groups = defaultdict(list)
    for each in conversations:
        if each.category is not None:
            groups[each.category].append(each)
    return {name: acceptance_length(own) for name, own in sorted(groups.items())}


def lead(first: Sequence[Rounds], second: Sequence[Rounds]) -> Estimate:
    """The first's acceptance length less the second's. What a conversation does to both cancels."""
    (ahead, ours), (behind, theirs) = (_per_round(each, slice(None)) for each in (first, second))
    pulls = {name: ours.get(name, 0) - theirs.get(name, 0) for name in ours | theirs}
    return Estimate(ahead - behind, _margin(pulls))


def _merged(answers: Iterable[Rounds]) -> tuple[Rounds, ...]:
    groups = defaultdict(list)
    for each in answers:
        if each.count:
            groups[each.conversation, each.category].append(each)
    return tuple(
        Rounds(
            *key,
            sum(each.count for each in own),
            tuple(map(sum, zip_longest(*(each.reached for each in own), fillvalue=0))),
        )
        for key, own in groups.items()
    )


def _per_round(conversations: Sequence[Rounds], positions: slice) -> tuple[float, dict[str, float]]:
    """The mean of drafts accepted at those positions, and how far each conversation moves it."""
    counts, accepted = Counter[str](), Counter[str]()
    for each in conversations:
        counts[each.conversation] += each.count
        accepted[each.conversation] += sum(each.reached[positions])
    rounds, total = counts.total(), accepted.total()
    return total / rounds, {
        name: total / rounds - (total - accepted[name]) / max(rounds - count, 1)
        for name, count in counts.items()
    }


def _margin(pulls: dict[str, float]) -> float | None:
    if (freedom := len(pulls) - 1) < 1:
        return None
    # Student's t at 97.5%. From three degrees of freedom, this series is within 1% of it.
    series = 1.96 + 2.37 / freedom + 2.82 / freedom**2 + 2.56 / freedom**3
    t = {1: 12.71, 2: 4.30}.get(freedom, series)
    return t * math.hypot(*pulls.values()) * math.sqrt(freedom / len(pulls))
