"""`train` and `eval`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..core.console import format_bytes, one_line
from ..core.errors import DraftcacheError
from ..prep.options import SelectOptions
from ..train.formats import RUN_FORMATS
from ..train.options import EvalOptions, TrainOptions
from .flags import flags_of, json_flag, overwrite_flag
from .output import finish

if TYPE_CHECKING:
    from ..train import EvalSummary, TrainSummary


@click.command("train")
@click.argument("caches", metavar="CACHE...", nargs=-1, required=True)
@click.option("--out", metavar="RUN", required=True, help="The folder for checkpoints and metrics.")
@flags_of(TrainOptions)
@overwrite_flag
@json_flag
def train_command(
    caches: tuple[str, ...], out: str, options: TrainOptions, overwrite: bool, as_json: bool
) -> None:
    """Train a drafter from one or more caches."""
    from ..train import train

    summary = train(caches, out, options, overwrite=overwrite)
    if os.environ.get("RANK", "0") != "0":
        return
    if options.dry_run:
        finish(summary, _outlook_lines(summary), as_json=as_json)
    else:
        prompts = [] if summary.held_out_samples else ["--prompts", "FILE"]
        finish(summary, _train_lines(summary, out), as_json=as_json, then=["eval", out, *prompts])


def _outlook_lines(summary: "TrainSummary") -> Iterator[str]:
    done = f", of which {summary.resumed_from:,} are done" if summary.resumed_from else ""
    yield f"{summary.drafter}: {summary.parameters:,} weights to train."
    yield f"Samples: {summary.train_samples:,}, and {summary.held_out_samples:,} held out."
    yield f"Steps: {summary.steps:,}{done}."
    yield f"A checkpoint: {format_bytes(summary.checkpoint_bytes)}. A run keeps up to four."
    yield f"Memory a rank, on a device like this: about {format_bytes(summary.memory_bytes)}."


def _train_lines(summary: "TrainSummary", out: str) -> Iterator[str]:
    if summary.tokens_per_second is None:
        yield f"{out} was finished already."
    else:
        yield (
            f"Trained {summary.drafter} for {summary.steps:,} steps on {summary.train_samples:,} "
            f"samples, at {summary.tokens_per_second:,.0f} tokens/s. Plot: {out}/metrics.png"
        )
    if summary.skipped_steps:
        yield f"{summary.skipped_steps:,} steps made no update, because they were not finite."
    if summary.held_out:
        yield f"On {summary.held_out_samples:,} held-out samples: {summary.held_out}"
    if summary.best_step not in (None, summary.steps):
        yield f"Step {summary.best_step:,} scored better: give `eval` and `export` --step best."


@click.command("eval")
@click.argument("drafter", metavar="RUN")
@click.option(
    "--prompts",
    metavar="SOURCE",
    multiple=True,
    help="A file or data set of prompts. Default: 50 of the run's held-out samples, or --limit.",
)
@flags_of(EvalOptions)
@flags_of(SelectOptions, "selection")
@json_flag
def eval_command(
    drafter: str,
    prompts: tuple[str, ...],
    options: EvalOptions,
    selection: SelectOptions,
    as_json: bool,
) -> None:
    """Measure a run, or a drafter's checkpoint, by speculating with it."""
    from ..train import evaluate

    summary = evaluate(drafter, prompts, options, selection=selection)
    usual = next(iter(RUN_FORMATS))
    export = ["export", drafter, "--format", usual, "--out", f"{drafter.rstrip('/')}-{usual}"]
    exportable = Path(drafter, "checkpoints").is_dir() and not summary.faults
    finish(summary, _eval_lines(summary), as_json=as_json, then=export if exportable else ())
    if summary.faults:
        raise DraftcacheError(
            f"{len(summary.faults):,} tokens differ from the verifier's: {summary.faults[0]}.",
            "This verifier's output depends on how many tokens it reads at once. If the gaps are "
            "tiny, that is rounding; if not, measure the exported drafter in vLLM instead.",
        )


def _eval_lines(summary: "EvalSummary") -> Iterator[str]:
    yield (
        f"Generated {summary.generated_tokens:,} tokens for {summary.prompts:,} prompts in "
        f"{summary.compute_dtype}: {summary.tokens_per_second:,.1f} tokens/s with the drafter, "
        f"{summary.tokens_per_second_without_drafter:,.1f} without."
    )
    if summary.refused:
        yield f"Conversations that the template refused, wholly or in part: {summary.refused:,}."
    if summary.matches_verifier:
        ties = f", but for {summary.near_ties:,} near-ties" if summary.near_ties else ""
        yield f"The output is identical to the verifier's own{ties}."
    if summary.made_for_verifier is False:
        yield "The drafter was trained for another verifier than this one."
    if found := summary.confidence:
        yield (
            f"Its confidence was {found.mean_confidence:.1%} on average, and "
            f"{found.accepted_share:.1%} was accepted. "
            f"Expected calibration error: {found.expected_calibration_error:.1%}."
        )
    yield f"Accepted by position: {' '.join(f'{x:.1%}' for x in summary.acceptance_by_position)}"
    for category, length in summary.acceptance_by_category.items():
        yield f"  {one_line(category)}: {length:.2f}"
    yield f"Acceptance length: {summary.acceptance_length:.2f}"
