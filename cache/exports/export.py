"""`export` for a cache, from top to bottom: check the format and the folder, then write."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from functools import partial

import msgspec
import numpy as np
from msgspec.structs import replace

from ...core.console import Progress, warn
from ...core.errors import DamageError, DraftcacheError, UsageError
from ...core.manifest import MANIFEST, check_destination
from ...core.parallel import ordered_map
from ...core.records import CheckedFile, fingerprint
from ...core.remote import without_secrets
from ...core.store import Location, Store
from ..reader import Cache, open_cache
from ..writing.writer import REREAD_LIMIT
from . import CACHE_FORMATS, format_class
from .base import CacheFormat, Taken
from .destination import begun_export, claim_export, resume_export
from .manifest import OTHER_FILES_RECORD, CacheExportManifest, ExportRecord, chunks
from .options import DEFAULT_DRAFT_VOCAB, CacheExportOptions
from .unrecorded import file_holding

_FILES_AT_ONCE = 4


class CacheExport(msgspec.Struct, frozen=True, kw_only=True):
    out: str
    format: str
    samples: int
    left_out: int
    """Samples that the trainer's loader would refuse."""
    tokens: int
    layer_ids: list[int]
    """In the trainer's numbering."""
    settings: list[str]
    """What the trainer must be told."""
    caveats: list[str]


def export_cache(
    cache: Location,
    out: Location,
    format: str,
    options: CacheExportOptions | None = None,
    *,
    overwrite: bool = False,
) -> CacheExport:
    """Write `cache` as another trainer reads it. A rerun writes what is missing or damaged."""
    if format not in CACHE_FORMATS:
        raise UsageError(
            f"A cache can't be exported as {format!r}.", f"Use --format {', '.join(CACHE_FORMATS)}."
        )
    options, opened, store = options or CacheExportOptions(), open_cache(cache), Store(out)
    exporter = format_class(format)(
        opened, store, _layers(opened, options), _draft_vocab(opened, options), _name(opened, store)
    )
    _check_format(exporter, format)
    wanted = _manifest(exporter, format, Store(cache))
    begun = begun_export(exporter, wanted)
    if begun is None:
        check_destination(store, wanted, inputs=[cache])

    taken = _samples_to_export(exporter, format)
    samples, tokens = int(taken.sum()), int(opened.lengths[taken].sum(dtype=np.int64))
    wanted = replace(wanted, samples=samples, tokens=tokens)
    if begun is None:
        claim_export(exporter, wanted, taken, overwrite=overwrite)
    else:
        resume_export(exporter, wanted, taken)
    # A long job that was stopped is not kept waiting while all that it wrote is read again.
    every_byte = bool(begun and begun.finished) or exporter.size_of(taken) <= REREAD_LIMIT
    _ExportWriter(exporter, wanted, every_byte).write(taken)
    return CacheExport(
        out=str(store),
        format=format,
        samples=samples,
        left_out=len(opened) - samples,
        tokens=tokens,
        layer_ids=exporter.layer_ids,
        settings=exporter.settings(),
        caveats=list(exporter.caveats()),
    )


def _layers(cache: Cache, options: CacheExportOptions) -> tuple[int, ...]:
    held = cache.manifest.layers
    wanted = tuple(sorted(set(options.layers or held)))
    if absent := [layer for layer in wanted if layer not in held]:
        raise DraftcacheError(
            f"The cache holds no tap {absent[0]}.",
            f"Give --layers some of {','.join(map(str, held))}.",
        )
    return wanted


def _draft_vocab(cache: Cache, options: CacheExportOptions) -> int:
    return min(options.draft_vocab or DEFAULT_DRAFT_VOCAB, cache.manifest.verifier.vocab_size)


def _name(cache: Cache, store: Store) -> str:
    """The fingerprint by which an export at `store` knows this cache, else its own."""
    with suppress(DraftcacheError):
        if cache.is_known_as(recorded := CacheExportManifest.read(store).cache):
            return recorded
    return cache.fingerprint


def _check_format(exporter: CacheFormat, format: str) -> None:
    if exporter.layer_ids[0] < 0:
        raise DraftcacheError(
            f"{format} has no layer id for tap 0, the embedding's output.",
            "Leave that tap out with --layers.",
        )
    if not (fault := exporter.logit_fault(format)):
        return
    settings = [getattr(exporter, field.name) for field in fields(CacheFormat)]
    ways = (format_class(name)(*settings).right_use(name) for name in CACHE_FORMATS)
    right = " or ".join(filter(None, ways))
    raise DraftcacheError(
        fault,
        f"{f'Use {right}' if right else 'No format is right for it'}. "
        "`draftcache train` and `open_cache` get the right logits from the cache itself.",
    )


def _manifest(exporter: CacheFormat, format: str, source: Store) -> CacheExportManifest:
    cache = exporter.cache
    return CacheExportManifest(
        layout=format,
        source=without_secrets(source.location),
        cache=exporter.cache_name,
        model=cache.manifest.verifier.model,
        layers=exporter.layers,
        layer_ids=exporter.layer_ids,
        draft_vocab=exporter.draft_vocab,
        origin=fingerprint([format, cache.fingerprint, exporter.layers, exporter.draft_vocab]),
        cache_samples=len(cache),
    )


def _samples_to_export(exporter: CacheFormat, format: str) -> Taken:
    taken = exporter.samples_taken()
    if not taken.any():
        raise DraftcacheError(
            f"{format} would refuse every sample: none has two supervised tokens in a row.",
            "Look at the masks with `draftcache inspect --sample 0`.",
        )
    return taken


class _ExportWriter:
    """Keeps each file that is sound, writes the others, and commits them a chunk at a time."""

    def __init__(
        self, exporter: CacheFormat, manifest: CacheExportManifest, every_byte: bool
    ) -> None:
        self._exporter, self._store = exporter, exporter.store
        self._manifest, self._every_byte = manifest, every_byte
        self._bytes = self._repairs = 0

    def write(self, taken: Taken) -> None:
        lengths = self._exporter.cache.lengths
        with Progress("Exporting", self._manifest.tokens, "tokens") as progress:
            for name, places in chunks(len(taken)):
                indices = (np.flatnonzero(taken[places]) + places.start).tolist()
                recorded, files = self._recorded(name), []
                settle = partial(self._sample, recorded or {})
                results = ordered_map(settle, indices, _FILES_AT_ONCE)
                for index, (file, is_repair) in zip(indices, results, strict=True):
                    files.append(file)
                    self._repairs += is_repair
                    progress.advance(int(lengths[index]))
                self._commit(name, recorded, files)
        self._write_other_files()
        finished = replace(self._manifest, finished=True, bytes=self._bytes)
        if not self._store.exists(MANIFEST) or self._store.read(MANIFEST) != finished.to_bytes():
            finished.write(self._store)
        if self._repairs:
            warn(f"Files that were damaged or missing, and are now rebuilt: {self._repairs:,}.")

    def _sample(self, recorded: dict[str, CheckedFile], index: int) -> tuple[CheckedFile, bool]:
        """Its file, and whether that had to be repaired."""
        store, name = self._store, self._exporter.sample_name(index)
        if name in recorded and self._is_sound(recorded[name]):
            return recorded[name], False
        data = self._exporter.encode(self._exporter.cache[index])
        # Version 1 left files without a record, and so does a run that is stopped in a chunk.
        if name not in recorded and (file := file_holding(store, name, data)):
            return file, False
        is_repair = name in recorded or store.exists(name)
        return CheckedFile.write(store, name, data), is_repair

    def _write_other_files(self) -> None:
        store, names = self._store, self._manifest.other_files
        recorded = self._recorded(OTHER_FILES_RECORD)
        there = list(filter(store.exists, names) if recorded is None else recorded)
        found: Iterable[CheckedFile | None]
        found = (file for file in (recorded or {}).values() if self._is_sound(file))
        if there and recorded is None:
            found = map(partial(file_holding, store), names, self._exporter.other_files())
        files = {file.name: file for file in found if file}
        self._repairs += len(there) - len(files)
        if files.keys() != set(names):
            for name, data in zip(names, self._exporter.other_files(), strict=True):
                if name not in files:
                    files[name] = CheckedFile.write(store, name, data)
        self._commit(OTHER_FILES_RECORD, recorded, [files[name] for name in names])

    def _recorded(self, record: str) -> dict[str, CheckedFile] | None:
        with suppress(DamageError):
            files = ExportRecord.read(self._store, record, self._manifest.origin).files
            return {file.name: file for file in files}
        return None

    def _is_sound(self, file: CheckedFile) -> bool:
        with suppress(DamageError):
            (file.check if self._every_byte else file.check_size)(self._store)
            return True
        return False

    def _commit(
        self, record: str, recorded: dict[str, CheckedFile] | None, files: list[CheckedFile]
    ) -> None:
        assert self._manifest.origin
        self._bytes += sum(file.size for file in files)
        if recorded is None or files != list(recorded.values()):
            data = ExportRecord(origin=self._manifest.origin, files=files).to_bytes()
            self._store.write(record, data)
