"""Token ids with a loss mask, as `prepare` and other trainers write them."""

from typing import Annotated

import msgspec

from ...rows import Rejected
from ..messages import MESSAGE_LISTS
from ..values import Fields, first, unwrapped
from .base import Layout, Tokens


class _Columns(msgspec.Struct):
    input_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
    loss_mask: list[Annotated[int, msgspec.Meta(ge=0, le=1)]]


def _read(row: Fields, _: set[str]) -> Tokens | None:
    if "input_ids" not in row or _has_messages(row):
        return None
    fields = {name: unwrapped(row[name]) for name in _Columns.__struct_fields__ if name in row}
    if isinstance(mask := fields.get("loss_mask"), list):
        fields["loss_mask"] = [int(flag) if flag in (0, 1) else flag for flag in mask]
    try:
        given = msgspec.convert(fields, _Columns)
    except msgspec.ValidationError as error:
        raise Rejected("bad tokens", f"{error}.") from None
    ids, flags = len(given.input_ids), len(given.loss_mask)
    if not ids or ids != flags:
        raise Rejected("bad tokens", f"The row has {ids} input_ids and a loss_mask of {flags}.")
    return Tokens(given.input_ids, given.loss_mask)


def _has_messages(row: Fields) -> bool:
    # Prepared data has a hash under `conversation`.
    messages = unwrapped(first(row, MESSAGE_LISTS))
    return isinstance(messages, list) and bool(messages)


LAYOUT = Layout(_read, (*_Columns.__struct_fields__, *MESSAGE_LISTS))
