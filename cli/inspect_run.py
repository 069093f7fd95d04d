"""`draftcache inspect` on a training run."""

import json
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ..core.console import printable
from ..core.errors import UsageError
from ..train.run.folder import RunReport, inspect_run
from .output import print_view


def show(path: str, *, sample: int | None, html: Path | None, as_json: bool) -> None:
    if sample is not None or html:
        raise UsageError("A run has no samples to show.", f"Its curves are in {path}/metrics.png.")
    report = inspect_run(path)
    fields = {"kind": "run", **msgspec.to_builtins(report)}
    print_view(fields if as_json else map(printable, _lines(path, report)))


def _lines(path: str, report: RunReport) -> Iterator[str]:
    yield f"{path}: {report.drafter} for {report.verifier}, from {', '.join(report.caches)}"
    yield f"Saved at step {report.step:,} of {report.steps:,}."
    for label, metrics in (("Training", report.train), ("Held out", report.held_out)):
        if metrics:
            yield f"{label}, at step {metrics.step:,}: {metrics}"
    for label, fields in (
        ("Config", report.config),
        ("Recipe", msgspec.to_builtins(report.recipe)),
    ):
        yield f"\n{label}:"
        yield from (f"  {name:<26}{json.dumps(value)}" for name, value in fields.items())
