"""Tool schemas and tool calls, in OpenAI's form."""

from typing import Any

from .values import (
    Fields,
    Unusable,
    as_json,
    brief,
    check_nesting,
    fields_of,
    first,
    label,
    unwrapped,
)

TOOL_FIELDS = ("tools", "functions", "metadata")


def read_tools(row: Fields) -> list[Fields] | None:
    given = first(row, ("tools", "functions"))
    if not given and isinstance(metadata := unwrapped(row.get("metadata")), dict):
        given = metadata.get("tools")  # Where Nemotron v1 keeps them.
    tools = [_tool(each) for each in _listed(given)]
    if tools:
        check_nesting({"tools": tools})
    return tools or None


def read_calls(calls: Any) -> list[Fields] | None:
    return [_call(each) for each in _listed(calls)] or None


def _listed(value: Any) -> list[Any]:
    value = unwrapped(value)
    if not value or (isinstance(value, str) and value.strip() in ("", "null")):
        return []
    return [unwrapped(each) for each in value] if isinstance(value, list) else [value]


def _tool(tool: Any) -> Fields:
    if isinstance(tool, dict):
        function = unwrapped(tool.get("function"))
        if isinstance(function, dict):
            return {"type": "function", "function": function}
        if "name" in tool:
            function = {key: item for key, item in tool.items() if key != "type"}
            return {"type": "function", "function": function}
        if "type" in tool:
            return tool  # One that a server has built in.
    raise Unusable("bad tools", f"This is not a tool's schema: {brief(tool)}.")


def _call(call: Any) -> Fields:
    fields = fields_of(call) if isinstance(call, dict) else {}
    inner = unwrapped(fields.get("function"))
    function = fields_of(inner) if isinstance(inner, dict) else fields
    name = function.get("name")
    if not name or not isinstance(name, str):
        raise Unusable("bad tool call", f"This call names no function: {brief(call)}.")
    arguments = first(function, ("arguments", "parameters", "args")) or {}
    text = arguments if isinstance(arguments, str) else as_json(arguments)
    normal = {"type": "function", "function": {"name": name, "arguments": text}}
    return {"id": call_id, **normal} if (call_id := label(fields.get("id"))) else normal
