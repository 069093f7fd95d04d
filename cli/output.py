"""What commands print: a short summary and the next command, JSON, and samples as text."""

import json
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import click
import msgspec

from ..core.console import note, printable

if TYPE_CHECKING:
    from ..prep.prepared.inspect import SampleText


def finish(
    summary: object, lines: Iterable[str], *, as_json: bool, then: Sequence[object] = ()
) -> None:
    """`then` holds the next command's arguments, without the program's name."""
    for line in lines:
        note(line)
    if then:
        note(f"Next: {shlex.join(['draftcache', *map(str, then)])}")
    if as_json:
        print_json(summary)


def print_json(value: object) -> None:
    # msgspec knows our types and writes NaN as null. json keeps to ASCII, so has no control code.
    click.echo(json.dumps(json.loads(msgspec.json.encode(value, enc_hook=str))))


def print_view(output: dict[str, object] | Iterable[str]) -> None:
    """Fields as JSON, or lines that have been made printable."""
    if isinstance(output, dict):
        print_json(output)
    else:
        click.echo("\n".join(output), color=False if os.environ.get("NO_COLOR") else None)


def sample_lines(sample: "SampleText") -> Iterator[str]:
    yield (
        f"Sample {sample.index}, id {printable(repr(sample.id))}: {sample.tokens:,} tokens, "
        f"{sample.supervised_tokens:,} supervised. These are the lines marked +."
    )
    for stretch in sample.stretches:
        yield from text_lines(stretch.text, supervised=stretch.supervised)


def text_lines(text: str, *, supervised: bool) -> Iterator[str]:
    """Every line gets a margin, so that the text can't pass for a mark of ours."""
    for line in visible(text).removesuffix("\n").split("\n"):
        yield click.style(f"+ | {line}", fg="green", bold=True) if supervised else f"  | {line}"


def visible(text: str) -> str:
    return printable(text).replace("\n", "↵\n")
