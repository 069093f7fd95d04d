"""Turns a raw row into a conversation or a rejection. It keeps no state, so workers can run it."""

import hashlib
import re
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import msgspec

from ..conversation import Conversation, Message
from ..rows import LeftOut, Place, RawRow, Rejected, Rejection
from .answers import (
    AMBIGUOUS_ANSWER,
    ANSWERS_BESIDE,
    REPLIES,
    SECOND_ANSWER,
    SETTLED,
    add_reasoning_beside,
    answer_beside,
    has_another_answer,
    with_answer,
)
from .layouts import columns_to_read, read_layout, tokenised
from .layouts.base import BESIDE_MESSAGES, Tokens
from .layouts.named_field import read_answer_field, read_messages_field, read_prompt_field
from .messages import (
    apply_verdict,
    read_system_prompt,
    read_template_arguments,
    refuse_media,
    role_table,
    with_flags_beside,
)
from .repair import repair_turns
from .table_nulls import NULLS_DROPPED, drop_table_nulls
from .tools import read_tools
from .values import Fields, brief, fields_of, fold, label, unwrapped, value_of

RULES_VERSION = 2
"""Raised in each release that reads some row differently. Outputs and recipes record it."""

_IDS = ("id", "conversation_id", "uuid", "question_id", "prompt_id")
_BESIDE_ANY_LAYOUT = BESIDE_MESSAGES | {*_IDS, "category"}
_BARE = "BARE"  # Marks a row that is a list. No folded field has this name.
_HASH = re.compile("[0-9a-f]{32}")
_calls_of = attrgetter("tool_calls")
_canonical_json = msgspec.json.Encoder(order="deterministic").encode


class Parsed(msgspec.Struct, frozen=True, kw_only=True):
    """A usable row. It has either a conversation or tokens."""

    id: str
    number: int
    place: Place
    source: int = 0
    conversation: Conversation | None = None
    tokens: Tokens | None = None
    repairs: tuple[str, ...] = ()
    part_of: str | None = None
    """The hash that held-out splits go by, where that is not `digest`."""
    conversation_id: str | None = None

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
        self,
        messages_field: str | None = None,
        roles: Mapping[str, str] | None = None,
        prompt_field: str | None = None,
        answer_field: str | None = None,
        *,
        needs_answers: bool = True,
    ) -> None:
        """Where answers are not needed, an ambiguous one is left out and costs no row."""
        self._messages_field, self._prompt_field = messages_field, prompt_field
        self._answer_field, self._needs_answers = answer_field, needs_answers
        self._roles = role_table(roles or {})

    def __call__(self, raw: RawRow) -> Parsed | Rejection:
        if isinstance(raw.data, Rejection):
            return raw.data if type(raw.data) is LeftOut else raw.data.at(raw.place)
        try:
            return self._parse(raw, self._fields(raw), set())
        except Rejected as error:
            if self._needs_answers or error.rejection.reason != AMBIGUOUS_ANSWER:
                return error.rejection.at(raw.place)
        return self.without_answers(raw, "ambiguous answer left out")

    def without_answers(self, raw: RawRow, *repairs: str) -> Parsed | Rejection:
        """Whatever answers stand beside the messages are left out."""
        try:
            return self._parse(raw, self._fields(raw) | {SETTLED: []}, set(repairs))
        except Rejected as error:
            return error.rejection.at(raw.place)

    def columns(self, names: list[str]) -> list[str]:
        """Those of a table's columns that parsing needs. A rejection may have to list them all."""
        if self._messages_field or self._prompt_field or self._answer_field:
            return names
        has_answers = not {*ANSWERS_BESIDE, *REPLIES}.isdisjoint(map(fold, names))
        needless = () if has_answers else ("reasoning",)  # It is never given to a listed answer.
        return columns_to_read(names, _BESIDE_ANY_LAYOUT.difference(needless))

    def tokens_beside_messages(self, raw: RawRow) -> Tokens | None:
        """None if the user has said which to take. With no mask, any token may be supervised."""
        is_there = isinstance(raw.data, bytes) and b"input_ids" in raw.data
        is_there |= isinstance(raw.data, dict) and "input_ids" in map(fold, raw.data)
        if self._messages_field or self._prompt_field or not is_there:
            return None
        row = self._fields(raw)
        if not isinstance(ids := unwrapped(row.get("input_ids")), list) or not ids:
            return None
        if row.keys().isdisjoint(tokenised.MASKS):
            row["loss_mask"] = [1] * len(ids)
        return tokenised.read_tokens(row, set()) if tokenised.has_messages(row) else None

    def _fields(self, raw: RawRow) -> Fields:
        value = unwrapped(value_of(raw.data))
        if isinstance(value, dict):
            return fields_of(value)
        if isinstance(value, list):
            return {"messages": value, _BARE: True}
        raise Rejected("no messages", f"The row is not an object or a list: {brief(value)}.")

    def _parse(self, raw: RawRow, row: Fields, repairs: set[str]) -> Parsed:
        row_id = _own_id(row) or f"row-{raw.number}"
        if self._answer_field and SETTLED not in row:
            row[SETTLED] = read_answer_field(row, self._answer_field)
        if self._prompt_field:
            found: list[Any] | Tokens = read_prompt_field(row, self._prompt_field)
        elif self._messages_field and _BARE not in row:
            found = read_messages_field(row, self._messages_field, repairs)
        else:
            found = read_layout(row, repairs)
        if isinstance(found, Tokens):
            tokens, chat, part_of = found, None, _own_hash(row)
        else:
            tokens, chat = None, self._conversation(raw, row, row_id, found, repairs)
            part_of = _hash([chat.messages, chat.tools]) if chat.chat_template_kwargs else None
        return Parsed(
            id=row_id,
            number=raw.number,
            place=raw.place,
            source=raw.source,
            conversation=chat,
            tokens=tokens,
            repairs=tuple(sorted(repairs)) if repairs else (),
            part_of=part_of,
            conversation_id=_log_of(row),
        )

    def _conversation(
        self, raw: RawRow, row: Fields, row_id: str, found: list[Any], repairs: set[str]
    ) -> Conversation:
        has_more = not BESIDE_MESSAGES.isdisjoint(row)
        if has_more:
            refuse_media(row)
            found = with_flags_beside(row, found)
        messages, rearranged = repair_turns(found, self._roles)
        tools = read_tools(row, found[:2])
        uses_tools = tools or any(map(_calls_of, messages))
        if uses_tools and _may_hold_nulls(raw) and drop_table_nulls(row, found, tools or []):
            repairs.add(NULLS_DROPPED)
            messages, rearranged = repair_turns(found, self._roles)
        if row.get(SETTLED) and messages[-1].role == "assistant":
            repairs.add("last answer replaced")
            found = msgspec.to_builtins(messages := messages[:-1])
        awaits_answer = messages[-1].role != "assistant" and not messages[-1].follow_up
        if awaits_answer and (answer := answer_beside(row, repairs)):
            messages, rearranged = repair_turns(with_answer(found, answer), self._roles)
        elif has_more and not awaits_answer:
            add_reasoning_beside(row, messages, repairs)
            if has_another_answer(row, messages):
                repairs.add(SECOND_ANSWER)
        repairs |= rearranged
        if has_more:
            _add_system_prompt(row, messages, repairs)
            apply_verdict(row, messages, repairs)
        arguments = read_template_arguments(row) if has_more else None
        category, log = label(row.get("category")), _log_of(row)
        return Conversation(
            row_id, messages, tools, category, arguments, None if log == row_id else log
        )


def _add_system_prompt(row: Fields, messages: list[Message], repairs: set[str]) -> None:
    if not (system := read_system_prompt(row)):
        return
    if messages[0].role != "system":
        messages.insert(0, system)
    elif system.content.strip() not in messages[0].content:
        repairs.add("second system prompt left out")


def _hash(value: Any) -> str:
    return hashlib.sha256(_canonical_json(value)).hexdigest()[:32]


def _may_hold_nulls(raw: RawRow) -> bool:
    return not isinstance(raw.data, bytes) or b"null" in raw.data


def _own_id(row: Fields) -> str | None:
    for name in _IDS:
        if name in row and (found := label(row[name])):
            return found
    return None


def _log_of(row: Fields) -> str | None:
    return label(row["conversation_id"]) if "conversation_id" in row else None


def _own_hash(row: Fields) -> str | None:
    value = row.get("conversation")
    return value if isinstance(value, str) and _HASH.fullmatch(value) else None
