"""Stores an existing cache under another codec, without the verifier."""

from bisect import insort
from collections.abc import Iterator
from functools import partial
from heapq import nlargest
from itertools import compress

import torch
from msgspec.structs import replace

from ..core.console import Progress, warn
from ..core.devices import pick_device
from ..core.manifest import check_destination
from ..core.parallel import ordered_map
from ..core.scratch import SpillBuffer
from ..core.store import Location, Store
from .codecs import CODECS
from .codecs.base import bytes_of, relative_errors
from .format.identity import version1_names
from .format.manifest import VERIFIER_RECORD, CacheManifest
from .format.records import IndexRecord, ShardRecord, VerifierRecord, read_index_record
from .format.shard import Member, sample_records, stored_segments
from .inspect import CacheSummary
from .options import RecodeOptions
from .reader import segment_states
from .sizes import Totals
from .writing.calibration import fit_to_cache, keep_calibration
from .writing.destination import check_new_home, check_space, is_begun
from .writing.verifier_files import keep_verifier
from .writing.writer import CacheWriter, PendingShard


def recode(
    cache: Location, out: Location, options: RecodeOptions, *, overwrite: bool = False
) -> CacheSummary:
    """Write a copy of `cache` with another codec. It resumes and repairs as `extract` does.

    From `raw` or `lossless`, the copy is what `extract` would have written with that codec.
    """
    source, store = Store(cache), Store(out)
    check_destination(store, CacheManifest, inputs=[cache])
    old = CacheManifest.read(source)
    old_index = read_index_record(source, old)
    shards = old_index.shards
    verifier = VerifierRecord.read(source, VERIFIER_RECORD, old.origin)
    wanted, device = _recoded(old, old_index, options.codec), pick_device(options.device)
    verifier_bytes = sum(file.size for file in (verifier.weights, *verifier.files))
    sizes = Totals.of(shards).bytes_by_codec(old.state_shape, old.dtype)
    planned = CacheSummary.planned(store, wanted, Totals.of(shards), sizes, verifier_bytes)
    if not is_begun(store, wanted):
        check_new_home(store, wanted, planned.space_needed(), overwrite=overwrite)
    writer = CacheWriter(store, wanted, overwrite=overwrite)
    pending = writer.pending(planned.estimated_bytes[wanted.codec])
    copied = sorted(writer.shards)
    stale = list(ordered_map(partial(_is_stale, source, old, writer), copied))
    for number in compress(copied, stale):
        warn(f"Shard {number} of {source} has changed since it was copied. It will be rebuilt.")
        writer.withdraw(number)
        insort(pending, number)
    to_write = Totals.of([shards[number] for number in pending])
    if pending:
        check_space(store, wanted.codec, to_write.bytes_by_codec(old.state_shape, old.dtype))
    files = verifier.read_files(source)
    keep_verifier(store, writer.manifest.origin, files, lambda: verifier.weights.read(source))
    fit = partial(fit_to_cache, store, writer.manifest, source, old, device)
    keep_calibration(store, writer.manifest, fit)

    def decoded_shards() -> Iterator[PendingShard]:
        with Progress("Recoding", to_write.stored_tokens, "tokens") as progress:
            for number in pending:
                yield _read_shard(source, old, number, SpillBuffer(store.folder), device)
                progress.advance(shards[number].stored_tokens)

    writer.write_shards(decoded_shards(), device)
    index = writer.finish()
    return planned.after(len(writer.written), writer.shards.values(), index)


def _recoded(old: CacheManifest, index: IndexRecord, codec: str) -> CacheManifest:
    if CODECS[old.codec].lossy:
        warn(f"What {old.codec} lost stays lost, and a second lossy codec adds its own error.")
    formerly = {} if CODECS[codec].lossy else version1_names(old, index)
    return replace(old, codec=codec, earlier_codecs=old.lossy_codecs, formerly=formerly).signed()


def _is_stale(source: Store, manifest: CacheManifest, writer: CacheWriter, number: int) -> bool:
    """A source that was extracted again has the same manifest, and maybe other states."""
    ids, states = _spot_check(source, manifest, number)
    copied_ids, copied = _spot_check(writer.store, writer.manifest, number)
    noise = sum(CODECS[each.codec].noise for each in (manifest, writer.manifest))
    errors = (relative_errors(*pair).mean(0).max() for pair in zip(states, copied, strict=True))
    return ids != copied_ids or any(error > noise for error in errors)


def _spot_check(
    store: Store, manifest: CacheManifest, number: int
) -> tuple[list[str], list[torch.Tensor]]:
    """A shard's samples, and the states of its longest segment if it has one."""
    record = ShardRecord.numbered(store, manifest, number)
    samples = sample_records(store, record)
    longest = dict(nlargest(1, stored_segments(samples).items(), key=lambda each: len(each[1])))
    return [each.id for each in samples], list(segment_states(store, manifest, record, longest))


def _read_shard(
    source: Store, manifest: CacheManifest, number: int, states: SpillBuffer, device: torch.device
) -> PendingShard:
    """A segment's offset in the old file serves as its number."""
    record = ShardRecord.numbered(source, manifest, number)
    samples = sample_records(source, record)
    segments = stored_segments(samples)
    device = device if CODECS[manifest.codec].lossy else torch.device("cpu")
    decoded = segment_states(source, manifest, record, segments, device)
    for segment, tensor in zip(segments, decoded, strict=True):
        states.put(segment.offset, bytes_of(tensor))
    members = [
        Member(row.row, sample, [segment.offset for segment in sample.segments])
        for row, sample in zip(record.rows, samples, strict=True)
    ]
    tokens = {segment.offset: segment.tokens for segment in segments}
    return PendingShard(number, members, tokens, states, record.shard.set_aside)
