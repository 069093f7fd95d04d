import click

from .flags import json_flag, overwrite_flag
from .report import finish
from .select import prepare_next


@click.command("reproduce")
@click.argument("recipe")
@click.option("--out", required=True, metavar="FILE", help="A .jsonl or .parquet file to write.")
@click.option(
    "--source",
    multiple=True,
    metavar="DIR",
    help="A local copy of the recipe's source. Repeat it for a recipe with several.",
)
@click.option("--mapping", metavar="FILE", help="A local copy of the recipe's mapping.")
@overwrite_flag
@json_flag
def command(
    recipe: str,
    out: str,
    source: tuple[str, ...],
    mapping: str | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Rebuild a published selection, and check it.

    RECIPE is a TOML file, or the name of a bundled one: nemotron-chat or sample.
    """
    from ..prep.reproduction import reproduce

    summary = reproduce(recipe, out, source=source, mapping=mapping, overwrite=overwrite)
    finish(summary, summary.lines(), as_json=as_json, then=prepare_next(out))
