"""One or more caches as one data set, and its held-out split."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import reduce
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..cache import Cache, open_cache
from ..core.console import warn
from ..core.errors import DraftcacheError
from ..core.store import Location, Store
from .batches import Batch
from .schedule import Planned

_MOST_HELD_OUT = 500
_BATCHES_AHEAD = 3

Key = TypeVar("Key")
Value = TypeVar("Value")


def read_ahead(read: Callable[[Key], Value], keys: Iterable[Key], count: int) -> Iterator[Value]:
    """`map`, with the next few read in threads."""
    with ThreadPoolExecutor(count) as readers:
        ahead: deque[Future[Value]] = deque()
        for key in keys:
            ahead.append(readers.submit(read, key))
            if len(ahead) > count:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


class Corpus:
    """Samples are numbered through the caches in the order given."""

    def __init__(
        self, locations: Sequence[Location], taps: Sequence[int] | None, device: torch.device
    ) -> None:
        self.names = [str(Store(location)) for location in locations]
        self.caches = [open_cache(location) for location in locations]
        self.fingerprints = tuple(cache.fingerprint for cache in self.caches)
        if len(set(self.fingerprints)) < len(self.caches):
            warn("The same cache is given more than once, so each epoch repeats its samples.")
        self.verifier = self.caches[0].manifest.verifier
        self.taps = tuple(sorted(set(taps or self.caches[0].manifest.layers)))
        for name, cache in zip(self.names, self.caches, strict=True):
            self._check_fits(name, cache)
        # Every batch has this dtype, an empty one too.
        self.dtype = reduce(torch.promote_types, (cache.dtype for cache in self.caches))
        self._device = device
        self.lengths = np.concatenate([cache.lengths for cache in self.caches]).astype(np.int64)
        self._starts = np.cumsum([0, *map(len, self.caches)])

    def split(self, share: float) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Training and held-out samples. It goes by conversation, and no seed changes it."""
        keys = np.concatenate([cache.conversation_keys for cache in self.caches])
        conversations = np.unique(keys)  # They are hashes, so the lowest are a fair draw.
        count = max(round(share * len(conversations)), 1 if share else 0)
        count = min(count, _MOST_HELD_OUT, len(conversations) - 1)
        held_out = np.isin(keys, conversations[:count])
        unseen = np.flatnonzero(held_out)  # In hash order, any first few are a fair draw too.
        return np.flatnonzero(~held_out), unseen[np.argsort(keys[unseen], kind="stable")]

    def tokens(self, number: int) -> tuple[Tensor, Tensor]:
        cache, index = self._locate(number)
        return cache.tokens(index)

    def id_of(self, number: int) -> str:
        cache, index = self._locate(number)
        return cache.id_of(index)

    def batch(self, planned: Planned) -> Batch:
        parts, numbers = [], planned.samples
        for cache, (start, stop) in zip(self.caches, pairwise(self._starts), strict=True):
            part = cache.packed(
                numbers[(numbers >= start) & (numbers < stop)] - start, self._device
            )
            if (stored := cache.manifest.layers) != self.taps:
                part = part._replace(taps=part.taps[:, [stored.index(tap) for tap in self.taps]])
            parts.append(part)
        return Batch.of(parts, self.dtype, planned.seed)

    def batches(self, plan: Iterable[Planned]) -> Iterator[Batch]:
        return read_ahead(self.batch, plan, _BATCHES_AHEAD)

    def _locate(self, number: int) -> tuple[Cache, int]:
        which = int(np.searchsorted(self._starts, number, side="right")) - 1
        return self.caches[which], int(number - self._starts[which])

    def _check_fits(self, name: str, cache: Cache) -> None:
        if cache.manifest.verifier.weights != self.verifier.weights:
            raise DraftcacheError(
                f"{name} and {self.names[0]} come from different verifiers: "
                f"{cache.manifest.verifier.model} and {self.verifier.model}.",
                "Train on caches of one model, at one revision.",
            )
        if not set(self.taps) <= set(cache.manifest.layers):
            wanted = ",".join(map(str, self.taps))
            raise DraftcacheError(
                f"{name} holds the taps {','.join(map(str, cache.manifest.layers))}, "
                f"and the drafter needs {wanted}.",
                f"Use taps that it holds, or extract again with --layers {wanted}.",
            )
