"""Which answers of an unfinished run don't fit the rows as today's parsing rules read them."""

import dataclasses

from msgspec.structs import replace

from ..parsing import Parsed
from ..parsing.layouts.named_field import PREFERENCES
from ..parsing.table_nulls import NULLS_DROPPED
from ..parsing.values import fields_of, fold, unwrapped, value_of
from ..row_stream import RowStream
from ..rows import RawRow, Rejection
from ..sources.read_file import StoredFile
from .journal import Journal

# These shape a prompt, and the first rules passed over them.
_ONCE_IGNORED = {
    *("problem", "choices", "options", "a", "chat_history", "instructions"),
    *("system_message", "system_instruction", "systeminstruction"),
}


def forget_misasked(journal: Journal, rows: RowStream) -> None:
    answered = RowStream(rows.sources, replace(rows.options, limit=journal.reach()))
    have_moved = _is_counted_otherwise(rows)  # The journal knows a row by its place.
    both = zip(answered.rows(), answered.parsed(needs_answers=False), strict=True)
    for number, (raw, row) in enumerate(both):
        if have_moved or (not isinstance(row, Rejection) and _may_differ(raw, row, rows)):
            journal.forget(number)


def _is_counted_otherwise(rows: RowStream) -> bool:
    files = (file for source in rows.sources for file in source.files)
    return any(
        dataclasses.replace(file, as_version1=True).count() != file.count()
        for file in files
        if isinstance(file, StoredFile) and ".json" in file.name.lower()
    )


def _may_differ(raw: RawRow, row: Parsed, rows: RowStream) -> bool:
    chat = row.conversation
    assert chat
    field = fold(rows.options.messages_field or "")
    value = unwrapped(value_of(raw.data))
    return bool(
        chat.tools
        or chat.chat_template_kwargs
        or NULLS_DROPPED in row.repairs
        or not all(message.weight for message in chat.messages)
        or field.rpartition(".")[2] in PREFERENCES
        or ("." in field and chat.messages[0].role == "system")
        or (isinstance(value, dict) and not _ONCE_IGNORED.isdisjoint(fields_of(value)))
    )
