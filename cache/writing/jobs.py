"""The unit of work: one shard's samples through an engine, with nothing suspect let by."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...core.console import Progress
from ...core.errors import DraftcacheError
from ...core.store import Store
from ..codecs.base import bytes_of
from ..engines import Engine, Failure
from ..manifest import CacheManifest, shard_record
from ..records import SampleRecord, SetAside
from .allowance import Allowance, stop_if_many
from .plan import Plan, PlannedSample, stored_tokens
from .prefixes import grow_forest
from .spool import Spool
from .writer import Member, ShardDraft

_RETRIES = 2


@dataclass(frozen=True)
class ShardJob:
    """Picklable and complete: whoever runs it needs only an engine, and to reach `store`."""

    store: Store
    manifest: CacheManifest
    number: int
    samples: list[PlannedSample]
    tolerance: int
    """How many samples may be set aside."""

    def compute(
        self, engine: Engine, advance: Callable[[int], object] = lambda tokens: None
    ) -> ShardDraft:
        return _Computation(self, engine, advance).draft()


def shard_jobs(
    store: Store,
    manifest: CacheManifest,
    plan: Plan,
    pending: list[int],
    allowance: Allowance,
    progress: Progress,
) -> Iterator[ShardJob]:
    """Each is made when it is asked for, with what is left of the allowance by then."""
    for number in pending:
        samples = plan.samples(number)
        if store.exists(shard_record(number)):  # Another run got there first.
            progress.advance(stored_tokens(samples))
        else:
            yield ShardJob(store, manifest, number, samples, allowance.tolerance)


class _Computation:
    def __init__(self, job: ShardJob, engine: Engine, advance: Callable[[int], object]) -> None:
        self._job, self._engine, self._advance = job, engine, advance
        self._forest, self._paths = grow_forest(job.samples)
        self._states = Spool(job.store.folder)
        self._reasons: dict[int, str] = {}

    def draft(self) -> ShardDraft:
        self._attempt(self._paths)
        members, set_aside = [], []
        for sample, path in zip(self._job.samples, self._paths, strict=True):
            for _ in range(_RETRIES):
                if self._failure(path):
                    self._attempt([path])  # Alone, in case a neighbour in its batch was at fault.
            if reason := self._failure(path):
                set_aside.append(SetAside(sample.row, sample.id, reason))
                stop_if_many(set_aside, self._job.tolerance)
            else:
                members.append(Member(sample.row, _bare_record(sample), path))
        numbers, segments = self._forest.part(member.path for member in members)
        tokens = {number: len(each.tokens) for number, each in zip(numbers, segments, strict=True)}
        return ShardDraft(self._job.number, members, tokens, self._states, tuple(set_aside))

    def _attempt(self, paths: Iterable[list[int]]) -> None:
        numbers, segments = self._forest.part(paths)
        for place, states in self._engine.states(segments):
            number, tokens = numbers[place], len(segments[place].tokens)
            if number in self._states:
                continue
            checked = states if isinstance(states, Failure) else self._checked(states, tokens)
            if isinstance(checked, Failure):
                self._reasons[number] = checked.reason
            else:
                self._states.put(number, bytes_of(checked))
                self._advance(tokens)

    def _checked(self, states: Tensor, tokens: int) -> Tensor | Failure:
        """The states in the stored dtype, unless something is wrong with them."""
        manifest = self._job.manifest
        shape = (tokens, *manifest.state_shape)
        if states.shape != shape or not states.is_floating_point():
            return Failure(f"the engine gave {states.dtype} {list(states.shape)} for {list(shape)}")
        peaks = torch.maximum(states.amax(-1), -states.amin(-1))
        if not peaks.isfinite().all():
            return Failure("the engine gave NaN or infinity")
        # Tap 0 is the embedding, and a padding token's can really be zero.
        if not peaks[:, 1 if manifest.layers[0] == 0 else 0 :].all():
            return Failure("the engine gave zeros")
        dtype = getattr(torch, manifest.dtype)
        if not peaks.max().to(dtype).isfinite():
            wider = "bfloat16" if dtype == torch.float16 else "float32"
            raise DraftcacheError(
                f"The verifier's states reach {peaks.max():,.0f}, too large for {manifest.dtype}.",
                f"Use --dtype {wider}, with --overwrite.",
            )
        return states.to(dtype)

    def _failure(self, path: list[int]) -> str | None:
        missing = (number for number in path if number not in self._states)
        return next((self._reasons.get(each, "the engine gave nothing") for each in missing), None)


def _bare_record(sample: PlannedSample) -> SampleRecord:
    edges = np.flatnonzero(np.diff(sample.loss_mask, prepend=False, append=False)).tolist()
    runs = list(zip(edges[::2], edges[1::2], strict=True))
    return SampleRecord(sample.id, sample.conversation, sample.input_ids.tolist(), runs, [])
