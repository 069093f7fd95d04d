"""`prepare`: conversations in; token ids and loss masks out."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import msgspec

from ...core.console import Progress, note, warn
from ...core.errors import DamageError, DraftcacheError, UsageError
from ...core.manifest import check_destination, kind_of
from ...core.parallel import available_cores
from ...core.store import Location, Store
from ...verifier.files import ModelFiles, context_length, resolve_model
from ...verifier.tokenizer import (
    Tokenizer,
    load_tokenizer,
    tokenizer_fingerprint,
    tokenizer_to_files,
)
from ..curation.screen import Screen
from ..options import DEFAULT_MAX_LENGTH, PrepareOptions, SelectOptions
from ..parsing import RULES_VERSION
from ..row_stream import RowStream, Sources, open_rows
from ..rows import RawRow, read_rejection, strict_error
from ..templates.spec import template_spec
from .destination import Destination
from .fit import require_fit, require_rendered_by
from .format import (
    PARTS,
    REJECTS,
    Contents,
    ModelShape,
    Prepared,
    PreparedCounts,
    PreparedManifest,
    open_prepared,
    part_name,
)
from .masking import RowMasker
from .tasks import Worker, masked_lanes
from .writer import PreparedWriter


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
    store = Store(out)
    check_destination(store, PreparedManifest, [options.model])
    rows = open_rows(sources, selection)
    _refuse_own_output(rows, store)
    model = resolve_model(options.model)
    tokenizer = load_tokenizer(model, trust_remote_code=options.trust_remote_code)
    config = model.config()
    wanted = _manifest(model, tokenizer, config, options, rows)
    vocabulary = config.get("vocab_size") or len(tokenizer)
    parser = Screen(
        rows.options,
        rows.exclusion,
        last_answer_only=options.last_answer_only,
        decode=partial(_text, tokenizer),
    )
    masker = RowMasker(parser, tokenizer, wanted.template, wanted.max_length, vocabulary)
    for warning in masker.template.warnings() if masker.template else ():
        warn(warning)
    prepared_sources = list(_prepared_among(rows))
    for source in prepared_sources:
        require_fit(
            source, model, trust_remote_code=options.trust_remote_code, template=wanted.template
        )

    destination = Destination(store, wanted)
    destination.follow_model()
    if contents := destination.finished(overwrite=overwrite):
        if rows.options.strict and contents.rejects:
            first_line = contents.rejects.read(store).partition(b"\n")[0]
            rejection = read_rejection(first_line)
            assert rejection
            raise strict_error(rejection)
        note(f"{store} is up to date.")
    else:
        for source in prepared_sources:
            require_rendered_by(source, wanted.template)
        with destination.claimed(overwrite=overwrite):
            workers = options.workers or available_cores()
            contents = _build(destination, rows, Worker(parser, masker), tokenizer, workers)
    return PrepareSummary(
        **msgspec.structs.asdict(contents.counts),
        out=str(store),
        max_length=wanted.max_length,
        rejects=store.describe(REJECTS) if contents.rejects else None,
    )


def _text(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Ids from another tokenizer are left for the masker to name."""
    size = len(tokenizer)
    return str(tokenizer.decode([each for each in ids if each < size]))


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
        selection=rows.identity,
        max_tokens=options.max_tokens,
        last_answer_only=options.last_answer_only,
        rules_version=RULES_VERSION,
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


def _prepared_among(rows: RowStream) -> Iterator[Prepared]:
    """The prepared data that source files are parts of, however they were named."""
    paths = (each for path in rows.local_files for each in (path.absolute(), path.resolve()))
    for folder in sorted({path.parent.resolve() for path in paths if path.match(PARTS)}):
        try:
            kind = kind_of(Store(folder))
        except DamageError:
            raise
        except DraftcacheError:  # It has no manifest, or another program's.
            continue
        if kind == PreparedManifest.KIND:
            yield open_prepared(folder)


def _build(
    destination: Destination, rows: RowStream, worker: Worker, tokenizer: Tokenizer, workers: int
) -> Contents:
    strict, dedupe = rows.options.strict, rows.options.dedupe
    writer = PreparedWriter(destination, rows.labels, strict=strict, dedupe=dedupe)
    try:
        _mask_rows(rows, worker, writer, workers)
        writer.tally.require_kept()
    except BaseException:
        with suppress(DraftcacheError):
            if not destination.store.glob(PARTS):
                writer.finish({})  # This keeps the rejects, and lets the next run differ.
        raise
    return writer.finish(tokenizer_to_files(tokenizer, destination.manifest.template.text))


def _mask_rows(rows: RowStream, worker: Worker, writer: PreparedWriter, workers: int) -> None:
    if done := writer.resume():
        note(f"Resuming after {done:,} rows.")
    lanes: list[Iterator[RawRow]] = [
        islice(lane, writer.read_from[source] if rows.mix else done, None)
        for source, lane in enumerate(rows.lanes())
    ]
    with (
        masked_lanes(lanes, worker, workers) as masked,
        Progress("Preparing", rows.total, "rows", done=done) as progress,
    ):
        for source, row in progress.track(rows.mixed(masked, writer.tally.kept_from, done)):
            writer.add(source, row)
            if writer.is_full:
                break
    writer.tally.ran_out = rows.ran_out
    writer.commit()
