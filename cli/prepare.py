"""`draftcache prepare`."""

import shlex

import click

from ..prep.options import SelectOptions
from ..prep.prepare_options import PrepareOptions
from . import report
from .flags import flags_of, json_flag, overwrite_flag


@click.command("prepare")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option("--out", required=True, metavar="DIR", help="The folder to write.")
@flags_of(PrepareOptions)
@flags_of(SelectOptions, "selection")
@overwrite_flag
@json_flag
def command(
    sources: tuple[str, ...],
    out: str,
    options: PrepareOptions,
    selection: SelectOptions,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Turn conversations into token ids and loss masks.

    Each SOURCE is a file, a folder, a hub data set or draftcache:sample, as for `select`.
    """
    from ..prep.preparation import prepare

    summary = prepare(sources, out, options, selection, overwrite=overwrite)
    lines = [*summary.lines(), *summary.sample_lines(summary.max_length)]
    if summary.rejects:
        lines.append(f"The rejected rows are listed in {summary.rejects}.")
    lines.append(f"To see a mask: draftcache inspect {shlex.quote(summary.out)} --sample 0")
    cache = f"{summary.out.rstrip('/')}-cache"
    report.finish(summary, lines, as_json=as_json, then=["extract", summary.out, "--out", cache])
