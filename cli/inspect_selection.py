"""`inspect` for a file of conversations."""

from collections.abc import Iterator
from html import escape
from pathlib import Path

import msgspec

from ..core.console import note, printable
from ..core.errors import UsageError
from ..core.store import Location, atomic_file, expanded
from ..prep.conversation import Conversation, Message, is_supervised
from ..prep.selection.file import manifest_path, refuse_inputs
from ..prep.selection.inspect import SelectionOverview, inspect_selection
from .output import print_view, text_lines

_CONVERSATIONS_ON_PER_PAGE = 20
_PAGE_HEAD = """<!doctype html><meta charset="utf-8"><title>Conversations</title>
<style>body{font-family:sans-serif;max-width:60em;margin:auto}
pre{white-space:pre-wrap;padding:.5em;background:#f3f3f3}.assistant{background:#dff3df}</style>
"""


def show(path: Location, *, sample: int | None, html: Path | None, as_json: bool) -> None:
    """`sample` counts from 0. Without it, the page shows the first conversations."""
    file = expanded(path)
    first_few = range(_CONVERSATIONS_ON_PER_PAGE if html else 0)
    overview = inspect_selection(file, first_few if sample is None else range(sample, sample + 1))
    if sample is not None and not overview.examples:
        raise UsageError(
            f"{file} has no conversation {sample}.",
            f"Give --sample a number from 0 to {overview.kept - 1}.",
        )
    lines = list(map(printable, _overview_lines(file, overview)))
    if sample is not None:
        lines += _conversation_lines(overview.examples[0])
    if html:
        html = expanded(html)
        refuse_inputs(html, [each for each in (file, manifest_path(file)) if each.exists()])
        with atomic_file(html) as page:
            page.write((_PAGE_HEAD + "".join(map(_as_html, overview.examples))).encode())
        note(f"Wrote {html}.")
    print_view({"kind": "selection", **msgspec.structs.asdict(overview)} if as_json else lines)


def _overview_lines(file: Path, overview: SelectionOverview) -> Iterator[str]:
    yield f"{file}: {overview.kept:,} conversations."
    if (manifest := overview.manifest) and (made := manifest.contents):
        yield (
            f"Made by {manifest.command} from {', '.join(manifest.sources)}, "
            f"which kept {made.kept:,} of {made.read:,} rows."
        )
    if overview.rejected or overview.repairs:
        yield from overview.lines()
    for role, count in overview.messages.items():
        yield f"  {role}: {count:,} messages, {overview.characters[role]:,} characters"
    for trait, count in overview.conversations_with.items():
        yield f"  With {trait}: {count:,}"


def _conversation_lines(conversation: Conversation) -> Iterator[str]:
    yield f"\nConversation {printable(repr(conversation.id))}. Answers to train on are marked +."
    for message in conversation.messages:
        yield f"[{message.role}]"
        yield from text_lines(_text(message), supervised=is_supervised(message))


def _as_html(conversation: Conversation) -> str:
    blocks = (
        f'<b>{each.role}</b><pre class="{each.role}">{escape(printable(_text(each)))}</pre>\n'
        for each in conversation.messages
    )
    return f"<h2>{escape(printable(conversation.id))}</h2>\n{''.join(blocks)}"


def _text(message: Message) -> str:
    reasoning = message.reasoning_content and f"(reasoning) {message.reasoning_content}"
    functions = (call["function"] for call in message.tool_calls or ())
    calls = (f"(call) {function['name']} {function['arguments']}" for function in functions)
    return "\n".join(filter(None, [reasoning, message.content, *calls]))
