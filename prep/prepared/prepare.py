"""`prepare`: conversations in; token ids and loss masks out."""

import os
import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from ...core.console import Progress, note, warn
from ...core.errors import DraftcacheError, UsageError
from ...core.manifest import claim, differences
from ...core.parallel import available_cores, batched_by, ordered_map, processes
from ...core.records import CheckedFile
from ...core.store import Location, Store
from ...verifier.files import ModelFiles, context_length, resolve_model
from ...verifier.tokenizer import (
    Tokenizer,
    load_tokenizer,
    tokenizer_fingerprint,
    tokenizer_to_files,
)
from ..options import DEFAULT_MAX_LENGTH, PrepareOptions, SelectOptions
from ..row_stream import RowStream, Sources, open_rows
from ..rows import RawRow, Tally
from ..templates.spec import template_spec
from .format import (
    PARTS,
    REJECTS,
    TOKENIZER_FOLDER,
    Contents,
    ModelShape,
    PreparedCounts,
    PreparedManifest,
    part_name,
)
from .masking import MaskedRow, RowMasker
from .writer import PreparedWriter, delete_commits

_BYTES_PER_TASK = 100_000
_ROWS_PER_TASK = 256
_TASKS_AHEAD = 8  # For each worker: enough to keep it busy while the parent writes a file.


class PrepareSummary(PreparedCounts, frozen=True, kw_only=True):
    out: str
    max_length: int
    rejects: str | None
    """The file that names each rejected row, if there are any."""


def prepare(
    sources: Sources,
    out: Location,
    options: PrepareOptions,
    selection: SelectOptions | None = None,
    *,
    overwrite: bool = False,
) -> PrepareSummary:
    """Write the token ids and loss masks of the conversations in `sources` to the folder `out`."""
    # Workers bring the parallelism. The tokenizer's own threads would not survive a fork.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    rows, store = open_rows(sources, selection), Store(out)
    _refuse_own_output(rows, store)
    model = resolve_model(options.model)
    tokenizer = load_tokenizer(model, trust_remote_code=options.trust_remote_code)
    config = model.config()
    wanted = _manifest(model, tokenizer, config, options, rows)
    vocabulary = config.get("vocab_size") or len(tokenizer)
    masker = RowMasker(rows.parser, tokenizer, wanted.template, wanted.max_length, vocabulary)
    for warning in masker.template.warnings() if masker.template else ():
        warn(warning)

    _follow_a_moved_model(store, wanted)
    contents = claim(store, wanted, overwrite=overwrite or _holds_a_failure(store)).contents
    if contents and not contents.parts:
        wanted.write(store)  # The mark of that failure must not outlive the parts to come.
        contents = None
    if contents and _is_done(store, contents, rows):
        note(f"{store} is up to date.")
    else:
        workers = options.workers or available_cores()
        contents = _build(store, wanted, rows, masker, tokenizer, workers)
    delete_commits(store)
    return PrepareSummary(
        **msgspec.structs.asdict(contents.counts),
        out=str(store),
        max_length=wanted.max_length,
        rejects=store.describe(REJECTS) if contents.rejects else None,
    )


def _refuse_own_output(rows: RowStream, store: Store) -> None:
    if store.folder is None:
        return
    outputs = {(store.folder / name).resolve() for name in store.glob(*PreparedManifest.FILES)}
    if clash := next((path for path in rows.local_files if path.resolve() in outputs), None):
        raise UsageError(f"{clash} is a source, and would be replaced.", "Choose another --out.")
    rows.refuse_as_source(store.folder / part_name(0))


def _manifest(
    model: ModelFiles,
    tokenizer: Tokenizer,
    config: Mapping[str, Any],
    options: PrepareOptions,
    rows: RowStream,
) -> PreparedManifest:
    template = template_spec(
        tokenizer,
        model,
        chat_template=options.chat_template,
        arguments=options.template_args,
    )
    return PreparedManifest(
        model=model.name,
        revision=model.revision,
        shape=_shape(config),
        tokenizer=tokenizer_fingerprint(tokenizer),
        template=template,
        stock_template=options.chat_template is None,
        max_length=_max_length(options.max_length, config),
        # --strict decides whether there is an output, and never what it holds.
        selection={name: value for name, value in rows.identity.items() if name != "strict"},
    )


def _shape(config: Mapping[str, Any]) -> ModelShape | None:
    layers = config.get("num_hidden_layers") or config.get("n_layer")
    width = config.get("hidden_size") or config.get("n_embd")
    return ModelShape(layers, width) if layers and width else None


def _max_length(asked: int | None, config: Mapping[str, Any]) -> int:
    context = context_length(config)
    if asked and context and asked > context:
        warn(f"--max-length {asked:,} is more than the model's context of {context:,} tokens.")
    return asked or min(DEFAULT_MAX_LENGTH, context or DEFAULT_MAX_LENGTH)


def _follow_a_moved_model(store: Store, wanted: PreparedManifest) -> None:
    """If its old folder is still there, the new one may hold other weights, and is no move."""
    try:
        found = PreparedManifest.read(store)
    except DraftcacheError:
        return
    moved = msgspec.structs.replace(found, model=wanted.model, shape=wanted.shape)
    if found.revision is None and not Path(found.model).exists() and not differences(moved, wanted):
        note(f"The model has moved from {found.model} to {wanted.model}.")
        moved.write(store)


def _holds_a_failure(store: Store) -> bool:
    """A run that stored no sample leaves nothing to protect, so the next may change its options."""
    try:
        contents = PreparedManifest.read(store).contents
    except DraftcacheError:
        return False
    return contents is not None and not contents.parts


def _is_done(store: Store, contents: Contents, rows: RowStream) -> bool:
    if rows.options.strict and contents.counts.rejected:
        return False  # Going through the rows again names the one at fault.
    damage = next(filter(None, (file.damage(store) for file in contents.files())), None)
    if damage:
        warn(f"{damage} Preparing the data again.")
    return not damage


def _build(
    store: Store,
    manifest: PreparedManifest,
    rows: RowStream,
    masker: RowMasker,
    tokenizer: Tokenizer,
    workers: int,
) -> Contents:
    with tempfile.TemporaryFile() as rejects:
        tally = Tally(strict=rows.options.strict, rejects=rejects)
        writer = PreparedWriter(store, tally, dedupe=rows.options.dedupe)
        try:
            _mask_rows(rows, masker, writer, workers)
            tally.require_kept()
        except BaseException:
            with suppress(DraftcacheError):
                if not store.glob(PARTS):
                    _conclude(store, manifest, writer, rejects, {})
            raise
        files = tokenizer_to_files(tokenizer, manifest.template.text)
        return _conclude(store, manifest, writer, rejects, files)


def _mask_rows(rows: RowStream, masker: RowMasker, writer: PreparedWriter, workers: int) -> None:
    if done := writer.resume():
        note(f"Resuming after {done:,} rows.")
    with (
        closing(_masked(islice(rows.rows(), done, None), masker, workers)) as results,
        Progress("Preparing", rows.total, "rows", done=done) as progress,
    ):
        for result in results:
            for row in result:
                writer.add(row)
            progress.advance(len(result))
    writer.commit()


def _masked(
    rows: Iterator[RawRow], masker: RowMasker, workers: int
) -> Generator[list[MaskedRow], None, None]:
    tasks = batched_by(rows, RawRow.size, _BYTES_PER_TASK, most=_ROWS_PER_TASK)
    first = list(islice(tasks, workers))
    if len(first) <= 1:
        yield from map(masker, chain(first, tasks))
    else:
        ahead = len(first) * _TASKS_AHEAD
        yield from ordered_map(masker, chain(first, tasks), len(first), ahead=ahead, pool=processes)


def _conclude(
    store: Store,
    manifest: PreparedManifest,
    writer: PreparedWriter,
    rejects: BinaryIO,
    tokenizer_files: Mapping[str, bytes],
) -> Contents:
    if differences(PreparedManifest.read(store), manifest):
        raise DraftcacheError(
            f"Another run took over {store} with other inputs.", "Give each run its own --out."
        )
    counts = writer.counts()
    rejects.seek(0)
    lines = iter(partial(rejects.read, 2**20), b"")
    contents = Contents(
        counts=counts,
        parts=writer.parts,
        tokenizer_files=[
            CheckedFile.write(store, TOKENIZER_FOLDER + name, data)
            for name, data in tokenizer_files.items()
        ],
        rejects=CheckedFile.write(store, REJECTS, lines) if counts.rejected else None,
    )
    msgspec.structs.replace(manifest, contents=contents).write(store)
    return contents
