"""Writes a cache in another trainer's layout, a sample at a time."""

from contextlib import suppress
from pkgutil import resolve_name

import msgspec

from ...core.console import Progress, format_bytes
from ...core.errors import DamageError, DraftcacheError, UsageError
from ...core.manifest import MANIFEST, Manifest, claim, differences
from ...core.remote import without_secrets
from ...core.store import Location, Store
from ..reader import Cache, open_cache
from . import CACHE_FORMATS
from .base import CacheFormat
from .options import DEFAULT_DRAFT_VOCAB, CacheExportOptions

_ID_AND_MASK_BYTES = 16
_FILE_OVERHEAD_BYTES = 4096


class CacheExportManifest(Manifest, frozen=True, kw_only=True):
    KIND = "cache-export"
    INFORMATIVE = ("source", "model", "finished")

    layout: str
    source: str
    cache: str
    """The cache's fingerprint."""
    model: str
    layers: tuple[int, ...]
    layer_ids: list[int]
    """The same taps, in the trainer's numbering."""
    draft_vocab: int
    finished: bool = False

    @property
    def FILES(self) -> tuple[str, ...]:  # type: ignore[override]
        return format_class(self.layout).FILES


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


def format_class(name: str) -> type[CacheFormat]:
    found: type[CacheFormat] = resolve_name(CACHE_FORMATS[name])
    return found


def export_cache(
    cache: Location,
    out: Location,
    format: str,
    options: CacheExportOptions | None = None,
    *,
    overwrite: bool = False,
) -> CacheExport:
    """Write `cache` as speculators, SpecForge or ModelOpt read it. A rerun adds what is missing."""
    if format not in CACHE_FORMATS:
        raise UsageError(
            f"A cache can't be exported as {format!r}.", f"Use --format {', '.join(CACHE_FORMATS)}."
        )
    options = options or CacheExportOptions()
    opened, store = open_cache(cache), Store(out)
    layout = format_class(format)(
        opened, store, _layers(opened, options), _draft_vocab(opened, options)
    )
    taken = _samples_to_export(layout, format)
    manifest = CacheExportManifest(
        layout=format,
        source=without_secrets(Store(cache).location),
        cache=opened.fingerprint,
        model=opened.manifest.verifier.model,
        layers=layout.layers,
        layer_ids=layout.layer_ids,
        draft_vocab=layout.draft_vocab,
    )
    with suppress(DraftcacheError):
        if opened.is_known_as(recorded := CacheExportManifest.read(store).cache):
            manifest = msgspec.structs.replace(manifest, cache=recorded)
    if overwrite:
        _clear_other_export(layout, manifest, taken)
    manifest = claim(store, manifest, overwrite=overwrite)
    _write_samples(layout, taken)
    if not (manifest.finished and all(map(store.glob, layout.FILES))):
        layout.finish()
        msgspec.structs.replace(manifest, finished=True).write(store)
    return CacheExport(
        out=str(store),
        format=format,
        samples=len(taken),
        left_out=len(opened) - len(taken),
        tokens=int(opened.lengths[taken].sum()),
        layer_ids=layout.layer_ids,
        settings=layout.settings(),
        caveats=list(layout.caveats()),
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


def _samples_to_export(layout: CacheFormat, format: str) -> list[int]:
    if layout.layer_ids[0] < 0:
        raise DraftcacheError(
            f"{format} has no layer id for tap 0, the embedding's output.",
            "Leave that tap out with --layers.",
        )
    taken = layout.samples_taken()
    if not taken:
        raise DraftcacheError(
            f"{format} would refuse every sample: none has two supervised tokens in a row.",
            "Look at the masks with `draftcache inspect --sample 0`.",
        )
    return taken


def _clear_other_export(layout: CacheFormat, wanted: CacheExportManifest, taken: list[int]) -> None:
    store = layout.store
    with suppress(DamageError):  # `claim` deals with that.
        if store.exists(MANIFEST) and differences(found := wanted.read(store), wanted):
            old = store.glob(*found.FILES)
            _check_space(layout, taken, freed=sum(map(store.size, old)))
            for name in old:
                store.delete(name)


def _write_samples(layout: CacheFormat, taken: list[int]) -> None:
    store, lengths = layout.store, layout.cache.lengths
    missing = [index for index in taken if not store.exists(layout.sample_name(index))]
    total, left = int(lengths[taken].sum()), int(lengths[missing].sum())
    _check_space(layout, missing)
    with Progress("Exporting", total, "tokens", done=total - left) as progress:
        for index in missing:
            store.write(layout.sample_name(index), layout.encode(layout.cache[index]))
            progress.advance(int(lengths[index]))


def _check_space(layout: CacheFormat, samples: list[int], freed: int = 0) -> None:
    state_bytes = layout.cache.manifest.verifier.hidden_size * layout.cache.dtype.itemsize
    token_bytes = layout.states_per_token * state_bytes + _ID_AND_MASK_BYTES
    tokens, free = int(layout.cache.lengths[samples].sum()), layout.store.free_bytes()
    needed = tokens * token_bytes + len(samples) * _FILE_OVERHEAD_BYTES - freed
    if free is not None and needed > free:
        raise DraftcacheError(
            f"The export needs {format_bytes(needed)} more, and {layout.store} has "
            f"{format_bytes(free)} free: this format has no compression or shared prefixes.",
            "Free some space or choose another --out, or read the cache in place with open_cache.",
        )
