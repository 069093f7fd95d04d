"""Whether an export may go where it is asked to, settled before any sample is written."""

from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from ...core.console import format_bytes, warn
from ...core.errors import DamageError, DraftcacheError
from ...core.manifest import MANIFEST, claim, differences, replace_output
from ...core.store import Store, remove_abandoned
from .base import CacheFormat, Taken
from .manifest import CacheExportManifest, ExportRecord, chunks
from .unrecorded import file_holding

_SAMPLES_AS_PROOF = 8


def begun_export(exporter: CacheFormat, wanted: CacheExportManifest) -> CacheExportManifest | None:
    """The manifest of this very export if it is already there, finished or not."""
    store = exporter.store
    with suppress(DamageError):
        if store.exists(MANIFEST):
            found = CacheExportManifest.read(store)
            return None if differences(found, wanted) else found
    if not _is_proven(exporter, wanted):
        return None
    warn(f"{store.describe(MANIFEST)} is damaged or missing. It will be rebuilt.")
    return replace(wanted, finished=True)  # It may have been, so every byte is to be checked.


def claim_export(
    exporter: CacheFormat, wanted: CacheExportManifest, taken: Taken, *, overwrite: bool
) -> None:
    store = exporter.store
    old = _files_to_replace(store, wanted) if overwrite else []
    if overwrite or not store.exists(MANIFEST):  # Otherwise `claim` names what differs.
        _check_space(store, exporter.size_of(taken) - sum(map(store.size, old)))
    if old:
        replace_output(store, old, wanted)
    claim(store, wanted, overwrite=overwrite)
    _refuse_strays(store, wanted, taken)


def resume_export(exporter: CacheFormat, wanted: CacheExportManifest, taken: Taken) -> None:
    store, missing = exporter.store, taken.copy()
    _refuse_strays(store, wanted, taken)
    if store.folder is None:
        return
    remove_abandoned(store.folder)
    for record, places in chunks(len(taken)):
        is_committed = store.exists(record)
        for index in range(len(taken))[places]:
            if is_committed or store.exists(exporter.sample_name(index)):
                missing[index] = False
    _check_space(store, exporter.size_of(missing))


def _is_proven(exporter: CacheFormat, wanted: CacheExportManifest) -> bool:
    """Whether the files show what the manifest said: by a record, or without any by samples."""
    store = exporter.store
    records = store.glob(*wanted.RECORDS)
    for record in records:
        with suppress(DamageError):
            return ExportRecord.read(store, record, None).origin == wanted.origin
    if not all(map(store.exists, [MANIFEST, *wanted.other_files])):
        return False
    taken = np.flatnonzero(exporter.samples_taken())
    spread = np.linspace(0, len(taken) - 1, min(len(taken), _SAMPLES_AS_PROOF), dtype=int)
    names = {exporter.sample_name(index): index for index in taken[spread].tolist()}
    return bool(names) and all(
        file_holding(store, name, exporter.encode(exporter.cache[index]))
        for name, index in names.items()
    )


def _files_to_replace(store: Store, wanted: CacheExportManifest) -> list[str]:
    """Those of the export that is there, which may be in another format."""
    with suppress(DamageError):
        if store.exists(MANIFEST):
            return CacheExportManifest.read(store).own_files(store)
    records = store.glob(*wanted.RECORDS)
    listed = set(records)
    for record in records:
        with suppress(DamageError):
            listed.update(file.name for file in ExportRecord.read(store, record, None).files)
    return sorted({*filter(listed.__contains__, store.walk()), *wanted.own_files(store)})


def _refuse_strays(store: Store, manifest: CacheExportManifest, taken: Taken) -> None:
    for cause in manifest.strays(store, taken.__getitem__):
        raise DraftcacheError(cause, "Move it out of the folder, or choose another --out.")


def _check_space(store: Store, needed: int) -> None:
    free = store.free_bytes()
    if free is not None and needed > free:
        raise DraftcacheError(
            f"The export needs {format_bytes(needed)} more, and {store} has "
            f"{format_bytes(free)} free: this format has no compression or shared prefixes.",
            "Free some space or choose another --out, or read the cache in place with open_cache.",
        )
