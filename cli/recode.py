"""`draftcache recode`"""

import click

from ..cache.options import RecodeOptions
from .extract import report_cache
from .flags import flags_of, json_flag, overwrite_flag


@click.command("recode")
@click.argument("cache")
@click.option("--out", required=True, metavar="DIR", help="A folder, or an s3:// address.")
@flags_of(RecodeOptions)
@overwrite_flag
@json_flag
def command(cache: str, out: str, options: RecodeOptions, overwrite: bool, as_json: bool) -> None:
    """Copy a cache under another codec, without the verifier."""
    from ..cache.recoding import recode

    report_cache(recode(cache, out, options, overwrite=overwrite), as_json)
