"""Turns a raw row into a conversation or a rejection. It keeps no state, so workers can run it."""

import hashlib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from ..conversation import Conversation
from ..rows import Place, RawRow, Rejection
from .layouts import (
    LAYOUT_FIELDS,
    MESSAGE_LISTS,
    SYSTEM_PROMPTS,
    find_messages,
    find_system_message,
)
from .messages import MEDIA_FIELDS, TOOL_FIELDS, read_tools, refuse_media, role_table
from .repair import arrange
from .values import Fields, Unusable, brief, fields_of, first, fold, label, unwrapped, value_of

_IDS = ("id", "conversation_id", "uuid", "question_id", "prompt_id")
_HASH = re.compile("[0-9a-f]{32}")
_canonical_json = msgspec.json.Encoder(order="deterministic").encode


class Tokens(msgspec.Struct, frozen=True):
    """A row that was tokenised elsewhere."""

    input_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
    loss_mask: list[Literal[0, 1]]


_FIELDS_READ = frozenset(
    (*LAYOUT_FIELDS, *SYSTEM_PROMPTS, *TOOL_FIELDS, *MEDIA_FIELDS, *_IDS, "category")
).union(Tokens.__struct_fields__)


class Parsed(msgspec.Struct, frozen=True, kw_only=True):
    """A usable row. It has either a conversation or tokens."""

    id: str
    number: int
    place: Place
    conversation: Conversation | None = None
    tokens: Tokens | None = None
    repairs: tuple[str, ...] = ()
    part_of: str | None = None
    """The conversation that a row of prepared data came from. Held-out splits go by it."""

    @property
    def digest(self) -> str:
        """A hash of what the row says, and not of its id."""
        chat = self.conversation
        said = [chat.messages, chat.tools] if chat else self.tokens
        return hashlib.sha256(_canonical_json(said)).hexdigest()[:32]

    def with_id(self, new_id: str) -> "Parsed":
        if new_id == self.id:
            return self
        conversation = self.conversation and msgspec.structs.replace(self.conversation, id=new_id)
        return msgspec.structs.replace(self, id=new_id, conversation=conversation)


class Parser:
    def __init__(
        self, messages_field: str | None = None, roles: Mapping[str, str] | None = None
    ) -> None:
        self._field = messages_field
        self._roles = role_table(roles or {})

    def __call__(self, raw: RawRow) -> Parsed | Rejection:
        try:
            return self._parse(raw, unwrapped(value_of(raw.data)))
        except Unusable as error:
            return Rejection(raw.place, error.fault.reason, error.fault.detail)

    def columns(self, names: list[str]) -> list[str]:
        """Those of a table's columns that parsing needs. A rejection may have to list them all."""
        if self._field or not any(fold(name) in MESSAGE_LISTS for name in names):
            return names
        return [name for name in names if fold(name) in _FIELDS_READ]

    def _parse(self, raw: RawRow, value: Any) -> Parsed:
        if not isinstance(value, dict | list):
            raise Unusable("no messages", f"The row is not an object or a list: {brief(value)}.")
        row = fields_of(value) if isinstance(value, dict) else {"messages": value}
        field = self._field if isinstance(value, dict) else None
        row_id = _own_id(row) or f"row-{raw.number}"
        if "input_ids" in row and not field and not _has_messages(row):
            return Parsed(
                id=row_id,
                number=raw.number,
                place=raw.place,
                tokens=_tokens(row),
                part_of=_own_hash(row),
            )
        refuse_media(row)
        repairs: set[str] = set()
        messages, rearranged = arrange(find_messages(row, field, repairs), self._roles)
        if messages[0].role != "system" and (system := find_system_message(row)):
            messages.insert(0, system)
        conversation = Conversation(row_id, messages, read_tools(row), label(row.get("category")))
        return Parsed(
            id=row_id,
            number=raw.number,
            place=raw.place,
            conversation=conversation,
            repairs=tuple(sorted(repairs | rearranged)),
        )


def _own_id(row: Fields) -> str | None:
    for name in _IDS:
        if name in row and (found := label(row[name])):
            return found
    return None


def _own_hash(row: Fields) -> str | None:
    value = row.get("conversation")
    return value if isinstance(value, str) and _HASH.fullmatch(value) else None


def _has_messages(row: Fields) -> bool:
    # Prepared data has a hash under `conversation`.
    messages = unwrapped(first(row, MESSAGE_LISTS))
    return isinstance(messages, list) and bool(messages)


def _tokens(row: Fields) -> Tokens:
    fields = {name: unwrapped(row[name]) for name in Tokens.__struct_fields__ if name in row}
    if isinstance(mask := fields.get("loss_mask"), list):
        fields["loss_mask"] = [int(flag) if flag in (0, 1) else flag for flag in mask]
    try:
        tokens = msgspec.convert(fields, Tokens)
    except msgspec.ValidationError as error:
        raise Unusable("bad tokens", f"{error}.") from None
    ids, flags = len(tokens.input_ids), len(tokens.loss_mask)
    if not ids or ids != flags:
        raise Unusable("bad tokens", f"The row has {ids} input_ids and a loss_mask of {flags}.")
    return tokens
