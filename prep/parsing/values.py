"""JSON values as exports really hold them."""

import json
from typing import Any

import msgspec

from ..rows import BROKEN_JSON, MAX_NESTING, TOO_DEEP, Data, Rejected, Rejection

Fields = dict[str, Any]

_SHORT_ROW_BYTES = 4096


def value_of(data: Data) -> Any:
    if isinstance(data, Rejection):
        raise Rejected(data.reason, data.detail)
    return decode(data) if isinstance(data, bytes) else data


def decode(data: bytes | str) -> Any:
    try:
        try:
            value = msgspec.json.decode(data)
        except ValueError:
            value = _decode_as_python_does(data)
    except RecursionError:
        raise Rejected(TOO_DEEP.reason, TOO_DEEP.detail) from None
    if not _has_few_brackets(data):
        check_nesting(value)
    return value


def _decode_as_python_does(data: bytes | str) -> Any:
    """Python writes NaN for a missing value, which strict JSON forbids."""
    try:
        text = data if isinstance(data, str) else data.decode()
        value = json.loads(text, parse_constant=lambda _: None)
        return msgspec.json.decode(msgspec.json.encode(value))
    except UnicodeDecodeError as error:
        raise Rejected("bad text", f"Byte {error.start + 1} is not valid UTF-8.") from None
    except UnicodeEncodeError:
        raise Rejected("bad text", "The row holds a lone surrogate: half a character.") from None
    except json.JSONDecodeError as error:
        if text.lstrip().startswith(("//", "#", "/*")):
            raise Rejected(BROKEN_JSON, "The line is a comment, which JSON forbids.") from None
        raise Rejected(BROKEN_JSON, f"{error.msg}: character {error.pos + 1}.") from None
    except ValueError:
        raise Rejected(BROKEN_JSON, "A number is too long.") from None


def _has_few_brackets(data: bytes | str) -> bool:
    """Too few to nest deeply. In a short row, counting them is quicker than walking the value."""
    if not isinstance(data, bytes) or len(data) > _SHORT_ROW_BYTES:
        return False
    return data.count(b"[") + data.count(b"{") <= MAX_NESTING


def check_nesting(value: Any) -> None:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise Rejected(TOO_DEEP.reason, TOO_DEEP.detail)


def unwrapped(value: Any) -> Any:
    """The list or object that a string spells in JSON. Any other value comes back as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return decode(value)
        except Rejected as error:
            if error.rejection.reason != BROKEN_JSON:
                raise
    return value


def fold(name: str) -> str:
    return name.strip().lower()


def fields_of(value: Fields) -> Fields:
    """An object's fields under lower-case names, without those that are null."""
    return {name.strip().lower(): item for name, item in value.items() if item is not None}


def names_of(fields: Fields) -> str:
    """For a message. The parser's own notes on a row, which are in capitals, are left out."""
    return brief([name for name in fields if not name.isupper()], most=400)


def first(fields: Fields, names: tuple[str, ...]) -> Any:
    """The first of these fields that holds something, or else the first that is there."""
    found = None
    for name in names:
        value = fields.get(name)
        if value:
            return value
        if found is None:
            found = value
    return found


def label(value: Any) -> str | None:
    """An id or a name as text. Data frames turn whole numbers into floats."""
    if type(value) is float and value.is_integer():
        value = int(value)
    return str(value) or None if type(value) in (str, int, float) else None


def is_blank(text: str) -> bool:
    return not text or text.isspace()


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def brief(value: Any, most: int = 80) -> str:
    """A value quoted in a message."""
    text = as_json(value)
    return text if len(text) <= most else f"{text[: most - 3]}..."
