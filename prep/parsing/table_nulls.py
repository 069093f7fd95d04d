"""Nulls that a table's schema put into tools and arguments, before the rows were saved as JSON.

A table gives each object the fields of all the others. Such nulls would be rendered into prompts
and calls. Elsewhere a null may be meant, so they go only from rows that show a table's signs.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from .tools import ARGUMENTS, TOOL_LISTS
from .values import Fields, first
from .vendors import as_openai

NULLS_DROPPED = "nulls from a table dropped"
_NEVER_NULL = ("type", "properties", "required", "items", "enum")


def drop_table_nulls(row: Fields, messages: list[Any], tools: list[Fields]) -> bool:
    """Changes the tools and the messages' calls in place. Returns whether any null went."""
    arguments = list(filter(_holds_null, _arguments(messages)))
    schemas = tools if tools and _holds_null(tools) else []
    if not (schemas or arguments):
        return False
    if _has_null_schema(schemas):
        return _drop_nulls([*schemas, *arguments])
    # A table adds nothing to tools that it holds as JSON text.
    given = first(row, TOOL_LISTS)
    are_objects = isinstance(given, list) and all(isinstance(each, dict) for each in given)
    return _share_all_fields(messages) and _drop_nulls([schemas if are_objects else [], arguments])


def _arguments(messages: list[Any]) -> Iterator[Fields]:
    """Those that are given as objects."""
    for message in (each for entry in messages for each in as_openai(entry, set())):
        if type(message) is dict and (
            calls := message.get("tool_calls") or message.get("function_call")
        ):
            for call in calls if isinstance(calls, list) else [calls]:
                function = (call.get("function") or call) if isinstance(call, dict) else None
                if isinstance(function, dict):
                    found = first(function, ARGUMENTS)
                    yield from [found] if isinstance(found, dict) else []


def _holds_null(value: Any) -> bool:
    """Quick, and at times wrongly true."""
    return b'":null' in msgspec.json.encode(value)


def _has_null_schema(value: Any) -> bool:
    """A null where JSON Schema allows none."""
    if isinstance(value, list):
        return any(map(_has_null_schema, value))
    if not isinstance(value, dict):
        return False
    if isinstance(properties := value.get("properties"), dict) and None in properties.values():
        return True
    inner = (item for name, item in value.items() if name not in ("default", "const", "examples"))
    return any(value.get(name, True) is None for name in _NEVER_NULL) or _has_null_schema([*inner])


def _share_all_fields(messages: list[Any]) -> bool:
    """As in a table, where a question has null `tool_calls`."""
    if len(messages) < 2 or not all(isinstance(each, dict) for each in messages):
        return False
    return None in messages[0].values() and all(
        each.keys() == messages[0].keys() for each in messages
    )


def _drop_nulls(value: Any) -> bool:
    found = []
    if isinstance(value, dict):
        found = [name for name, item in value.items() if item is None]
        for name in found:
            del value[name]
        value = list(value.values())
    return sum(map(_drop_nulls, value if isinstance(value, list) else ())) + len(found) > 0
