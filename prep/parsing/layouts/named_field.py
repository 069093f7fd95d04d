"""The field that --messages-field names. It takes the place of the table of layouts."""

from typing import Any

from ...rows import Rejected
from ..values import Fields, brief, fields_of, fold, unwrapped
from .base import as_list
from .turns import as_questions


def read_named_field(row: Fields, field: str) -> list[Any]:
    value: Any = row
    for name in [field] if fold(field) in row else field.split("."):
        value = fields_of(value).get(fold(name)) if isinstance(value, dict) else None
        value = unwrapped(value)
    if value is None:
        raise Rejected(
            "no messages",
            f"The row has no field {brief(field)}, but {brief(list(row))}. Check --messages-field.",
        )
    if isinstance(value, str) and not value.lstrip().startswith("[{"):
        return [{"role": "user", "content": value}]
    return as_questions(value) if fold(field) == "turns" else as_list(value)
