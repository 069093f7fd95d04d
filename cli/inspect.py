"""`draftcache inspect`"""

import importlib
from pathlib import Path

import click

from .flags import json_flag
from .verify import kind_at


@click.command("inspect")
@click.argument("path")
@click.option("--sample", type=int, metavar="N", help="Print sample N, counted from 0.")
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write one self-contained page about prepared data or a selection.",
)
@json_flag
def inspect_command(path: str, sample: int | None, html: Path | None, as_json: bool) -> None:
    """Show what a selection, prepared data, a cache or a run holds."""
    kind = kind_at(path, ("selection", "prepared", "cache", "run"))
    view = importlib.import_module(f".inspect_{kind}", __package__)
    view.show(path, sample=sample, html=html, as_json=as_json)
