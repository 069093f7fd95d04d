"""Where a row keeps its messages: the table of layouts. docs/data.md lists them too."""

from ...rows import Rejected
from ..values import Fields, brief, first, fold
from . import exchange, input_output, message_list, tokenised, turns
from .base import Layout, Tokens, as_list

# The first that fits a row reads it.
LAYOUTS: list[Layout] = [
    tokenised.LAYOUT,
    message_list.LAYOUT,
    turns.LAYOUT,
    exchange.LAYOUT,
    input_output.LAYOUT,
]


def read_layout(row: Fields, repairs: set[str]) -> list[object] | Tokens:
    for layout in LAYOUTS:
        if (found := layout.read(row, repairs)) is not None:
            return found
    if (misfit := first(row, _list_fields())) is not None:
        return as_list(misfit)  # It says what is wrong with the field.
    raise Rejected(
        "no messages",
        f"No known field holds messages; the row has {brief(list(row))}.",
        "Name the right one with --messages-field.",
    )


def columns_to_read(names: list[str], others: frozenset[str]) -> list[str]:
    """Those of a table's columns that a layout reads, or that are among `others`."""
    if set(map(fold, names)).isdisjoint(_list_fields()):
        return names  # A rejection may have to list them all.
    wanted = others.union(*(layout.fields for layout in LAYOUTS))
    return [name for name in names if fold(name) in wanted]


def _list_fields() -> tuple[str, ...]:
    return tuple(name for layout in LAYOUTS for name in layout.list_fields)
