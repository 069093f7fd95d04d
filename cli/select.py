from pathlib import Path

import click

from ..prep.options import SelectOptions
from .flags import flags_of, json_flag, overwrite_flag
from .report import finish


@click.command("select")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--out", required=True, metavar="FILE", help="A .jsonl or .parquet file to write.")
@flags_of(SelectOptions)
@click.option(
    "--save-recipe",
    type=click.Path(path_type=Path),
    metavar="FILE.toml",
    help="Also write a recipe and its mapping, from which `reproduce` rebuilds these rows.",
)
@overwrite_flag
@json_flag
def command(
    sources: tuple[str, ...],
    out: str,
    options: SelectOptions,
    save_recipe: Path | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Write chat data as one file of normalised conversations.

    A SOURCE is a file, a folder, a glob, a hub id, a short name such as ultrachat, or
    draftcache:sample. NAME:SPLIT gives one hub data set a split of its own.
    """
    from ..prep.selection import select

    summary = select(sources, out, options, save_recipe=save_recipe, overwrite=overwrite)
    lines = list(summary.lines())
    if save_recipe:
        lines.append(f"Wrote the recipe {save_recipe}. Share it with the mapping beside it.")
    finish(summary, lines, as_json=as_json, then=prepare_next(out))


def prepare_next(out: str) -> list[str]:
    return ["prepare", out, "--model", "MODEL", "--out", str(Path(out).with_name("prepared"))]
