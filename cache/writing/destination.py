"""Whether a cache may go where it is asked to, settled before the verifier loads."""

import tempfile
from contextlib import suppress

from msgspec.structs import replace

from ...core.console import format_bytes, warn
from ...core.errors import DamageError, DraftcacheError
from ...core.manifest import MANIFEST, claim, differences, replace_output
from ...core.store import Store, write_error
from ..format.manifest import VERIFIER_RECORD, CacheManifest
from ..format.records import VerifierRecord


def is_begun(store: Store, wanted: CacheManifest) -> bool:
    """Whether `store` already holds this very cache, finished or not."""
    try:
        found = CacheManifest.read(store)
    except DraftcacheError:
        return _has_lost_manifest(store, wanted)
    return not differences(found, wanted) and found.plan == wanted.plan


def grown_earlier(store: Store, wanted: CacheManifest) -> CacheManifest:
    """A cache that `--reuse` began goes on without it, and keeps the record of what was lost."""
    with suppress(DraftcacheError):
        if (found := CacheManifest.read(store)).reused_from:
            return replace(wanted, earlier_codecs=found.earlier_codecs)
    return wanted


def check_new_home(
    store: Store, wanted: CacheManifest, sizes: dict[str, int], *, overwrite: bool
) -> None:
    """Raise if a cache that is not yet begun can't be written. Leaves what is there alone."""
    present = store.glob(*wanted.FILES)
    if not overwrite and (present or store.exists(MANIFEST)):
        claim_cache(store, wanted, overwrite=False)  # Refuses, naming the difference.
        return
    if store.folder:
        check_space(store, wanted.codec, sizes, freed=sum(map(store.size, present)))
        try:
            store.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=store.folder).close()
        except OSError as error:
            raise write_error(store, error) from error


def check_space(store: Store, codec: str, sizes: dict[str, int], freed: int = 0) -> None:
    """`sizes` are the bytes still to write, under each codec."""
    free = store.free_bytes()
    if free is not None and sizes[codec] > free + freed:
        choices = ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items())
        raise DraftcacheError(
            f"The cache won't fit: it needs {format_bytes(sizes[codec])}, "
            f"and {store} has {format_bytes(free + freed)} free. By codec: {choices}.",
            "Choose a smaller --codec, fewer --layers, or an --out with more room.",
        )


def claim_cache(store: Store, wanted: CacheManifest, *, overwrite: bool) -> CacheManifest:
    if _has_lost_manifest(store, wanted):
        warn(f"{store.describe(MANIFEST)} is damaged or missing. It will be rebuilt.")
        wanted.write(store)
    found = claim(store, wanted, overwrite=overwrite)
    if found.plan == wanted.plan:
        return found
    if not overwrite:
        raise DraftcacheError(
            f"{store} was begun by a draftcache that lays out shards in another way.",
            "Go on with that version, choose another --out, or add --overwrite to replace it.",
        )
    return replace_output(store, found.own_files(store), wanted)


def require_unreplaced(store: Store, origin: str) -> None:
    if CacheManifest.read(store).origin != origin:
        raise DraftcacheError(
            f"Another run has overwritten {store} with other inputs since this one began.",
            "Give each run an --out of its own.",
        )


def _has_lost_manifest(store: Store, wanted: CacheManifest) -> bool:
    """A commit record's `origin` proves what the manifest said."""
    with suppress(DamageError):
        if store.exists(MANIFEST):
            CacheManifest.read(store)
            return False
    if not store.exists(VERIFIER_RECORD):
        return False
    with suppress(DamageError):
        VerifierRecord.read(store, VERIFIER_RECORD, wanted.origin)
        return True
    return False
