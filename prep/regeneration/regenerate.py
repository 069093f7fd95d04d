"""`regenerate`: conversations in, the same conversations with the verifier's answers out."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from ...core.console import Progress, note
from ...core.errors import DraftcacheError
from ...core.records import fingerprint
from ...core.store import Location
from ..options import RegenerateOptions, SelectOptions
from ..parsing import Parsed
from ..row_stream import RowStream, Sources, open_rows
from ..rows import Counts, Rejection, Tally
from ..selection.file import (
    SelectionFile,
    SelectionManifest,
    SelectSummary,
    as_line,
    changed_inputs,
)
from .journal import Journal, open_journal
from .old_journal import forget_misasked
from .openai_backend import Endpoint
from .rewrite import Backend, Meter, Rewrite
from .transient import TRANSIENT_REASONS


class RegenerateSummary(SelectSummary, frozen=True, kw_only=True):
    to_retry: int
    """Rejected rows that failed for a transient reason, which a rerun tries again."""

    def lines(self) -> Iterator[str]:
        yield from super().lines()
        if self.to_retry:
            yield f"Run the same command again to retry {self.to_retry:,} of the rejected rows."


def regenerate(
    sources: Sources,
    out: Location,
    options: RegenerateOptions,
    selection: SelectOptions | None = None,
    *,
    overwrite: bool = False,
) -> RegenerateSummary:
    """Write the sources' conversations to `out`, as `select` does, with the model's own answers.

    A rerun goes on from the answers that it has.
    """
    output = SelectionFile(out)
    rows = open_rows(sources, selection)
    rows.refuse_as_source(output.path)
    backend = _open_backend(options)
    inputs = rows.identity | backend.identity() | _sampling(options)
    wanted = SelectionManifest(
        command="regenerate", inputs=inputs, sources=rows.names, version1_ids=backend.version1_ids()
    )
    output.claim(wanted, rows.local_files, overwrite=overwrite)
    if output.found and not _to_retry(output.found):
        if rows.options.strict:
            output.require_none_rejected(output.found)
        if not output.is_current:  # Answers cost too much for a standing --overwrite to drop them.
            note(f"Older parsing rules read the rows of {output.path}. Delete it to ask again.")
        return RegenerateSummary(**asdict(output.summary(output.found)), to_retry=0)
    with open_journal(output.path.with_name(f"{output.path.name}.journal")) as journal:
        _claim_journal(journal, wanted, rows, overwrite)
        lines = partial(_lines, rows, backend, journal)
        contents = output.write(wanted, rows.labels, lines, strict=rows.options.strict)
        # A --limit may stop short of the answers that an earlier run paid for.
        journal.is_spent = not _to_retry(contents) and journal.reach() <= contents.read
    summary = replace(output.summary(contents), up_to_date=False, misread_before=False)
    return RegenerateSummary(**asdict(summary), to_retry=_to_retry(contents))


def _open_backend(options: RegenerateOptions) -> Backend:
    if options.endpoint is not None:
        return Endpoint(options.endpoint, options)
    from .hf_backend import LocalModel  # Talking to a server needs neither torch nor transformers.

    return LocalModel(options)


def _sampling(options: RegenerateOptions) -> dict[str, Any]:
    return {
        "max_new_tokens": options.max_new_tokens,
        "temperature": options.temperature,
        "top_p": options.top_p,
        "template_args": options.template_args,
        "request_args": fingerprint(options.request_args),  # They may hold a secret.
    }


def _to_retry(counts: Counts) -> int:
    return sum(counts.reasons.get(reason, 0) for reason in TRANSIENT_REASONS)


def _claim_journal(
    journal: Journal, wanted: SelectionManifest, rows: RowStream, overwrite: bool
) -> None:
    wanted = replace(wanted, inputs=wanted.inputs | {"limit": None})  # It changes no answer.
    if (origin := journal.origin()) and journal.rows():
        found = SelectionManifest.from_bytes(origin, str(journal.path))
        if not (changes := changed_inputs(found, wanted)):
            if found.rules_version != wanted.rules_version:
                forget_misasked(journal, rows)
                journal.carry_on(wanted.to_bytes())
            note(f"Resuming: {journal.path} holds answers for {journal.rows():,} rows.")
            return
        if not overwrite:
            raise DraftcacheError(
                f"{journal.path} holds the answers of an unfinished run with other inputs: "
                f"{changes}.",
                "Choose another --out, or add --overwrite to discard them.",
            )
    journal.restart(wanted.to_bytes())


def _lines(rows: RowStream, backend: Backend, journal: Journal, tally: Tally) -> Iterator[bytes]:
    # Counting the rows costs nothing beside answering them, and gives the time left.
    total = rows.total or sum(1 for _ in (_parsed(rows) if rows.mix else rows.rows()))
    resumed = min(journal.rows(), total)
    with Progress("Regenerating", total, "rows", done=resumed) as progress:
        meter = Meter(progress, resumed)
        with closing(backend.complete(_rewrites(rows, journal, tally, meter), meter)) as finished:
            for rewrite in finished:
                if rewrite.rejection:
                    tally.reject(rewrite.rejection.at(rewrite.place))
                else:
                    tally.keep(rewrite.repairs, rewrite.source)
                    yield as_line(rewrite.conversation)
    tally.ran_out = rows.ran_out


def _parsed(rows: RowStream) -> Iterator[Parsed | Rejection]:
    return rows.parsed(needs_answers=False)


def _rewrites(rows: RowStream, journal: Journal, tally: Tally, meter: Meter) -> Iterator[Rewrite]:
    for number, row in enumerate(_parsed(rows)):
        if isinstance(row, Rejection):
            tally.reject(row)
            meter.count(1)
        else:
            yield Rewrite(number, row, journal)
