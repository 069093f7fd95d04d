"""A cache while it is being written: what it still needs, and its finishing."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import torch

from ...core.console import Progress, warn
from ...core.errors import DamageError, DraftcacheError
from ...core.manifest import fingerprint
from ...core.store import Store
from ..files import write_checked
from ..index import encode_index
from ..manifest import (
    DAMAGE_MARKS,
    INDEX,
    SEAL,
    SHARD_FILES,
    SHARD_RECORDS,
    CacheManifest,
    damage_mark,
    shard_number,
    shard_record,
)
from ..records import IndexRow, Seal, Shard, ShardRecord
from ..threads import in_threads
from .destination import claim_cache
from .writer import ShardDraft, write_shard

REREAD_LIMIT = 8 << 30
"""A rerun checks every byte of a cache up to this size. In a larger one it checks the files'
sizes, and leaves it to `verify` to mark the shards whose bytes have changed."""


class Output:
    """Any number of processes may hold one for the same cache."""

    def __init__(self, store: Store, wanted: CacheManifest, *, overwrite: bool) -> None:
        self.store = store
        self.manifest = claim_cache(store, wanted, overwrite=overwrite)
        self.shards: dict[int, Shard] = {}
        """Those that this run has found sound, or written."""
        self.written: list[int] = []

    def pending(self, expected_bytes: int, share: slice = slice(None)) -> list[int]:
        """The shards still to write. Damaged ones are withdrawn, and so among them."""
        numbers = range(self.manifest.shards)[share]
        marked = set(self._numbers(DAMAGE_MARKS))
        for number in marked.intersection(numbers):
            warn(f"`verify` found shard {number} damaged. It will be rebuilt.")
            self.withdraw(number)
            self.store.delete(damage_mark(number))
        committed = [number for number in self._numbers(SHARD_RECORDS) if number in numbers]
        small = expected_bytes <= REREAD_LIMIT
        with Progress("Checking", len(committed), "shards") as progress:
            for _ in in_threads(lambda number: self._adopt(number, small), committed):
                progress.advance()
        pending = [number for number in numbers if number not in self.shards]
        if pending:
            self.store.delete(SEAL)
        return pending

    def write_shards(self, drafts: Iterable[ShardDraft], device: torch.device) -> None:
        """They are written while the next is made, which waits if the writers fall behind."""
        # A GPU makes a shard in less time than one thread takes to encode and store it.
        at_once = 1 if device.type == "cpu" else 2
        writing: deque[Future[None]] = deque()
        with ThreadPoolExecutor(at_once, "draftcache-writer") as writers:
            for draft in drafts:
                if len(writing) == at_once:
                    writing.popleft().result()
                writing.append(writers.submit(self._write, draft, device))
        for each in writing:
            each.result()

    def add(self, number: int, shard: Shard) -> None:
        """Count a shard that this run has committed."""
        self.shards[number] = shard
        self.written.append(number)

    def withdraw(self, number: int) -> None:
        self.store.delete(SEAL)
        self.store.delete(shard_record(number))
        self.shards.pop(number, None)

    def finish(self) -> Seal | None:
        """Write the index, if every shard is there. Whoever commits the last one does."""
        if len(self._numbers(SHARD_RECORDS)) < self.manifest.shards:
            return None
        seal = self._sound_seal() or self._seal()
        listed = {shard.file.name for shard in seal.shards}
        # Other files were left by writers who were killed, or lost a race.
        for name in self.store.glob(SHARD_FILES):
            if name not in listed and self._record(shard_number(name)).shard.file.name != name:
                self.store.delete(name)
        return seal

    def _write(self, draft: ShardDraft, device: torch.device) -> None:
        self.add(draft.number, write_shard(self.store, self.manifest, draft, device))

    def _adopt(self, number: int, every_byte: bool) -> None:
        try:
            shard = self._record(number).shard
            (shard.file.check if every_byte else shard.file.check_size)(self.store)
            self.shards[number] = shard
        except DamageError as error:
            warn(f"{error.cause} Its shard will be rebuilt.")
            self.withdraw(number)

    def _sound_seal(self) -> Seal | None:
        with suppress(DamageError):
            seal = Seal.read(self.store, SEAL, self.manifest.origin)
            seal.index.check(self.store)
            if all(seal.shards[number] == shard for number, shard in self.shards.items()):
                return seal
        return None

    def _seal(self) -> Seal:
        shards: list[Shard] = []

        def rows(progress: Progress) -> Iterator[list[IndexRow]]:
            for record in progress.track(in_threads(self._record, range(self.manifest.shards))):
                shards.append(record.shard)
                yield record.rows

        with Progress("Indexing", self.manifest.shards, "shards") as progress:
            index = encode_index(rows(progress))
        self._refuse_if_empty(shards)
        seal = Seal(
            origin=self.manifest.origin,
            fingerprint=fingerprint([self.manifest.origin, [each.file.xxh3 for each in shards]]),
            index=write_checked(self.store, INDEX, index),
            shards=shards,
        )
        self.store.write(SEAL, seal.to_bytes())
        return seal

    def _refuse_if_empty(self, shards: list[Shard]) -> None:
        if any(shard.samples for shard in shards):
            return
        for number in range(len(shards)):
            self.withdraw(number)
        raise DraftcacheError(
            f"Every sample failed: {shards[0].set_aside[0].reason}.",
            "Check the engine and the device, then run the same command again.",
        )

    def _record(self, number: int) -> ShardRecord:
        return ShardRecord.numbered(self.store, self.manifest, number)

    def _numbers(self, pattern: str) -> list[int]:
        numbers = map(shard_number, self.store.glob(pattern))
        return [number for number in numbers if number < self.manifest.shards]
