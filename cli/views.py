"""What the views of `inspect` share. They print to stdout."""

import os
from collections.abc import Iterable, Iterator

import click

from ..core.console import printable
from ..prep.inspection import SampleText
from .report import print_json


def print_view(output: dict[str, object] | Iterable[str]) -> None:
    """Fields as JSON, or lines that have been made printable."""
    if isinstance(output, dict):
        print_json(output)
    else:
        click.echo("\n".join(output), color=False if os.environ.get("NO_COLOR") else None)


def sample_lines(sample: SampleText) -> Iterator[str]:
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
