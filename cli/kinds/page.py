"""Writes `inspect --html`: one self-contained page, in which data stays text."""

from pathlib import Path

import jinja2

from ...core.console import format_bytes, note
from ...core.store import atomic_file
from ...prep.selection.file import refuse_inputs
from .base import Page, visible


def write_page(path: Path, page: Page) -> None:
    refuse_inputs(path, filter(Path.exists, page.inputs))
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters |= {"visible": visible, "bytes": format_bytes, "number": "{:,}".format}
    with atomic_file(path) as file:
        file.write(templates.get_template(page.template).render(page.values).encode())
    note(f"Wrote {path}.")
