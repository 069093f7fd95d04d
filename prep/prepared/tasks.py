"""Hands rows to the workers that mask them, and takes them back in order."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from itertools import chain, islice

from ...core.parallel import batched_by, ordered_map, processes
from ..parsing import Parser
from ..parsing.layouts.base import Tokens
from ..rows import RawRow, Rejected, Rejection
from .masking import Masked, MaskedRow, RowMasker

SourcedRow = tuple[int, MaskedRow]

_BYTES_PER_TASK = 100_000
_ROWS_PER_TASK = 256
_TASKS_AHEAD = 8  # For each worker: enough to keep it busy while the parent writes a file.
_TOKENS_AFTER_AN_ANSWER = 2  # A line break and an end-of-text token, which some tools supervise.


class Worker:
    def __init__(self, parser: Parser, masker: RowMasker) -> None:
        self._parser, self._masker = parser, masker

    def __call__(self, rows: list[RawRow]) -> list[SourcedRow]:
        masked = zip(rows, self._masker(rows), strict=True)
        return [(raw.source, self._unless_ambiguous(raw, row)) for raw, row in masked]

    def _unless_ambiguous(self, raw: RawRow, row: MaskedRow) -> MaskedRow:
        """A row may have both messages and token ids."""
        if isinstance(row.outcome, Rejection):
            return row
        try:
            given = self._parser.tokens_beside_messages(raw)
        except Rejected as error:
            how = f"which can't be read: {error.cause}"
        else:
            if given is None or _agree(given, row.outcome, row):
                return row
            how = "which are not the tokens that its messages give, or are masked otherwise."
        detail = (
            f"The row has messages, and also input_ids, {how} Say which to take with "
            "--messages-field: the field of the messages, or input_ids."
        )
        return MaskedRow(Rejection("ambiguous tokens", detail, raw.place))


def _agree(given: Tokens, outcome: Masked, row: MaskedRow) -> bool:
    """Ours end at the last supervised token, and must supervise nothing that theirs don't."""
    count = len(row.loss_mask)
    if array("i", given.input_ids[:count]).tobytes() != row.input_ids:
        return False
    if any(ours > theirs for ours, theirs in zip(row.loss_mask, given.loss_mask, strict=False)):
        return False
    return bool(outcome.cut_samples) or sum(given.loss_mask[count:]) <= _TOKENS_AFTER_AN_ANSWER


@contextmanager
def masked_lanes(
    lanes: Sequence[Iterator[RawRow]], worker: Worker, workers: int
) -> Iterator[list[Iterator[SourcedRow]]]:
    """Each lane's rows in order. All lanes share the processes, and each runs a little ahead."""
    tasks = [batched_by(lane, RawRow.size, _BYTES_PER_TASK, most=_ROWS_PER_TASK) for lane in lanes]
    opening = [list(islice(each, workers)) for each in tasks]
    count = max(map(len, opening))
    whole = list(map(chain, opening, tasks))
    if count <= 1:
        yield [chain.from_iterable(map(worker, each)) for each in whole]
        return
    with processes(worker, count) as submit, ExitStack() as stack:
        ahead = count * max(_TASKS_AHEAD // len(lanes), 2)
        results = (
            ordered_map(worker, each, ahead=ahead, pool=lambda *_: nullcontext(submit))
            for each in whole
        )
        yield [chain.from_iterable(stack.enter_context(closing(each))) for each in results]
