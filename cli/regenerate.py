"""`draftcache regenerate`."""

import json
from pathlib import Path

import click

from ..prep.options import SelectOptions
from ..prep.regeneration.options import RegenerateOptions
from . import report
from .flags import flags_of, json_flag, overwrite_flag


@click.command("regenerate")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option("--out", required=True, metavar="FILE", help="A .jsonl or .parquet file to write.")
@flags_of(RegenerateOptions)
@flags_of(SelectOptions, "selection")
@overwrite_flag
@json_flag
def command(
    sources: tuple[str, ...],
    out: str,
    options: RegenerateOptions,
    selection: SelectOptions,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Replace the answers in chat data with the verifier's own.

    Each SOURCE is a file, a folder, a hub data set or draftcache:sample, as for `select`.
    """
    from ..prep import regenerate

    summary = regenerate(sources, out, options, selection, overwrite=overwrite)
    then = ["prepare", out, "--model", options.model, "--out", Path(out).with_name("prepared")]
    report.finish(summary, summary.lines(), as_json=as_json, then=[*then, *_template(options)])


def _template(options: RegenerateOptions) -> list[object]:
    """`prepare` must render the prompts as they were rendered for these answers."""
    flags: list[object] = (
        ["--chat-template", options.chat_template] if options.chat_template else []
    )
    for name, value in options.template_args.items():
        flags += ["--template-arg", f"{name}={json.dumps(value)}"]
    return flags
