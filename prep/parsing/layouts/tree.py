"""A tree of messages, as ChatGPT exports it. The branch that was last shown is the conversation."""

from typing import Any

from ..values import Fields, unwrapped
from .base import Layout, as_list


def _read(row: Fields, _: set[str]) -> list[Any] | None:
    nodes, at = unwrapped(row.get("mapping")), row.get("current_node")
    if not isinstance(nodes, dict) or at is None:
        return None
    unvisited, branch = dict(nodes), []
    while isinstance(at, str) and isinstance(node := unvisited.pop(at, None), dict):
        if isinstance(message := node.get("message"), dict):
            branch.append(message | {"weight": None})  # There it ranks branches.
        at = node.get("parent")
    return as_list(branch[::-1])


LAYOUT = Layout(_read, ("mapping", "current_node"))
