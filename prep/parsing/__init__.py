"""Turns a raw row into a conversation or a rejection. It keeps no state, so workers can run it."""

import hashlib
import re
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import msgspec

from ..conversation import Conversation
from ..rows import Place, RawRow, Rejected, Rejection
from .layouts import columns_to_read, read_layout
from .layouts.base import ANSWERS_BESIDE, Tokens, answer_beside, with_answer
from .layouts.named_field import read_named_field
from .messages import (
    MEDIA_FIELDS,
    SYSTEM_PROMPTS,
    TEMPLATE_FIELDS,
    TOOL_FIELDS,
    read_system_prompt,
    read_template_arguments,
    read_tools,
    refuse_media,
    role_table,
)
from .repair import repair_turns
from .table_nulls import NULLS_DROPPED, drop_table_nulls
from .values import Fields, brief, fields_of, label, unwrapped, value_of

RULES_VERSION = 2
"""Raised in each release that reads some row differently. Outputs and recipes record it."""

_IDS = ("id", "conversation_id", "uuid", "question_id", "prompt_id")
_BESIDE_ANY_LAYOUT = frozenset(
    (*ANSWERS_BESIDE, *SYSTEM_PROMPTS, *TOOL_FIELDS, *TEMPLATE_FIELDS, *MEDIA_FIELDS, *_IDS)
) | {"category"}
_HASH = re.compile("[0-9a-f]{32}")
_calls_of = attrgetter("tool_calls")
_canonical_json = msgspec.json.Encoder(order="deterministic").encode


class Parsed(msgspec.Struct, frozen=True, kw_only=True):
    """A usable row. It has either a conversation or tokens."""

    id: str
    number: int
    place: Place
    conversation: Conversation | None = None
    tokens: Tokens | None = None
    repairs: tuple[str, ...] = ()
    part_of: str | None = None
    """The hash that held-out splits go by, where that is not `digest`."""

    @property
    def digest(self) -> str:
        """A hash of what the row says, and not of its id."""
        chat = self.conversation
        if chat and chat.chat_template_kwargs:
            return _hash([chat.messages, chat.tools, chat.chat_template_kwargs])
        return _hash([chat.messages, chat.tools] if chat else self.tokens)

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
        except Rejected as error:
            return error.rejection.at(raw.place)

    def columns(self, names: list[str]) -> list[str]:
        """Those of a table's columns that parsing needs. A rejection may have to list them all."""
        return names if self._field else columns_to_read(names, _BESIDE_ANY_LAYOUT)

    def _parse(self, raw: RawRow, value: Any) -> Parsed:
        if not isinstance(value, dict | list):
            raise Rejected("no messages", f"The row is not an object or a list: {brief(value)}.")
        row = fields_of(value) if isinstance(value, dict) else {"messages": value}
        field = self._field if isinstance(value, dict) else None
        row_id = _own_id(row) or f"row-{raw.number}"
        repairs: set[str] = set()
        found = read_named_field(row, field, repairs) if field else read_layout(row, repairs)
        if isinstance(found, Tokens):
            return Parsed(
                id=row_id,
                number=raw.number,
                place=raw.place,
                tokens=found,
                repairs=tuple(sorted(repairs)),
                part_of=_own_hash(row),
            )
        refuse_media(row)
        messages, rearranged = repair_turns(found, self._roles)
        tools = read_tools(row)
        uses_tools = tools or any(map(_calls_of, messages))
        if uses_tools and _may_hold_nulls(raw) and drop_table_nulls(row, found, tools or []):
            repairs.add(NULLS_DROPPED)
            messages, rearranged = repair_turns(found, self._roles)
        awaits_answer = messages[-1].role != "assistant" and not messages[-1].follow_up
        if awaits_answer and (answer := answer_beside(row)) is not None:
            messages, rearranged = repair_turns(with_answer(found, answer), self._roles)
        if messages[0].role != "system" and (system := read_system_prompt(row)):
            messages.insert(0, system)
        arguments = read_template_arguments(row)
        conversation = Conversation(row_id, messages, tools, label(row.get("category")), arguments)
        return Parsed(
            id=row_id,
            number=raw.number,
            place=raw.place,
            conversation=conversation,
            repairs=tuple(sorted(repairs | rearranged)),
            part_of=_hash([messages, tools]) if arguments else None,
        )


def _hash(value: Any) -> str:
    return hashlib.sha256(_canonical_json(value)).hexdigest()[:32]


def _may_hold_nulls(raw: RawRow) -> bool:
    return not isinstance(raw.data, bytes) or b"null" in raw.data


def _own_id(row: Fields) -> str | None:
    for name in _IDS:
        if name in row and (found := label(row[name])):
            return found
    return None


def _own_hash(row: Fields) -> str | None:
    value = row.get("conversation")
    return value if isinstance(value, str) and _HASH.fullmatch(value) else None
