"""The plan as an unfinished cache keeps it, so that other parts and later runs start at once.

It holds the order, and each shard's samples in one span. Losing it costs only time.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import ClassVar, Self

import msgspec

from ...core.errors import DamageError, DraftcacheError
from ...core.records import Record, checksum
from ...core.store import Store
from ..format.manifest import PLAN, PLAN_RECORD
from ..format.spans import Span, read_spans
from .order import Order
from .spill import Row


class StoredPlan(Record, frozen=True, kw_only=True):
    KIND: ClassVar[str] = "cache.plan"

    order_name: str
    plan: str
    order: Span
    shards: list[Span]

    @classmethod
    def find(cls, store: Store, order_name: str) -> Self | None:
        with suppress(FileNotFoundError, NotADirectoryError, DraftcacheError):
            found = cls.from_bytes(store.read(PLAN_RECORD), store.describe(PLAN_RECORD))
            return found if found.order_name == order_name else None
        return None

    @classmethod
    def write(
        cls, store: Store, order_name: str, plan: str, order: Order, shards: Iterable[list[Row]]
    ) -> Self:
        """The bytes depend on the plan alone, so it does not matter who else is writing them."""
        spans = []
        with store.writing(PLAN) as file:
            for piece in chain([order.to_bytes()], map(msgspec.msgpack.encode, shards)):
                spans.append(Span(file.tell(), len(piece), checksum(piece)))
                file.write(piece)
        record = cls(order_name=order_name, plan=plan, order=spans[0], shards=spans[1:])
        store.write(PLAN_RECORD, record.to_bytes())
        return record

    def read_order(self, store: Store) -> Order | None:
        with suppress(DamageError):
            return Order.from_bytes(read_spans(store, PLAN, [self.order]).data)
        return None

    def read_shard(self, store: Store, number: int) -> list[Row]:
        data = read_spans(store, PLAN, [self.shards[number]])
        return msgspec.msgpack.decode(data.data, type=list[Row])


def delete_plan(store: Store) -> None:
    for name in store.glob(PLAN_RECORD, PLAN):
        store.delete(name)
