"""Stores an existing cache under another codec, without the verifier."""

from bisect import insort
from collections.abc import Iterator
from functools import partial
from heapq import nlargest
from itertools import compress

import msgspec
import torch

from ..core.console import Progress, warn
from ..core.devices import pick_device
from ..core.errors import UsageError
from ..core.store import Location, Store
from .codecs import CODECS
from .codecs.base import CODEC_NOISE, bytes_of, relative_errors
from .contents import sample_records, segment_states, stored_segments
from .manifest import VERIFIER_RECORD, CacheManifest
from .options import RecodeOptions
from .records import Shard, ShardRecord, VerifierRecord, read_seal
from .sizes import Volume, bytes_by_codec
from .threads import in_threads
from .writing.destination import check_new_home, check_space, is_begun
from .writing.output import Output
from .writing.spool import Spool
from .writing.summary import CacheSummary
from .writing.verifier_files import keep_verifier
from .writing.writer import Member, ShardDraft


def recode(
    cache: Location, out: Location, options: RecodeOptions, *, overwrite: bool = False
) -> CacheSummary:
    """Write a copy of `cache` with another codec. It resumes and repairs as `extract` does.

    From `raw` or `lossless`, the copy is what `extract` would have written with that codec.
    """
    source, store = Store(cache), Store(out)
    if _address(source) == _address(store):
        raise UsageError("A cache can't be recoded in place.", "Give --out another folder.")
    old = CacheManifest.read(source)
    shards = read_seal(source, old).shards
    verifier = VerifierRecord.read(source, VERIFIER_RECORD, old.origin)
    wanted, device = _recoded(old, options), pick_device(options.device)
    verifier_bytes = sum(file.size for file in (verifier.weights, *verifier.files))
    sizes = bytes_by_codec(_volume(shards), old.state_shape, old.dtype)
    planned = CacheSummary.planned(store, wanted, _volume(shards), sizes, verifier_bytes)
    if not is_begun(store, wanted):
        check_new_home(store, wanted, planned.space_needed(), overwrite=overwrite)
    output = Output(store, wanted, overwrite=overwrite)
    pending = output.pending(planned.estimated_bytes[wanted.codec])
    copied = sorted(output.shards)
    stale = list(in_threads(partial(_is_stale, source, old, output), copied))
    for number in compress(copied, stale):
        warn(f"Shard {number} of {source} has changed since it was copied. It will be rebuilt.")
        output.withdraw(number)
        insort(pending, number)
    to_write = _volume([shards[number] for number in pending])
    if pending:
        check_space(store, wanted.codec, bytes_by_codec(to_write, old.state_shape, old.dtype))
    files = verifier.read_files(source)
    keep_verifier(store, output.manifest.origin, files, lambda: verifier.weights.read(source))

    def drafts() -> Iterator[ShardDraft]:
        with Progress("Recoding", to_write.stored_tokens, "tokens") as progress:
            for number in pending:
                yield _read_draft(source, old, number, Spool(store.folder), device)
                progress.advance(shards[number].stored_tokens)

    output.write_shards(drafts(), device)
    return planned.after(output, output.finish())


def _address(store: Store) -> str:
    return str(store.folder.resolve()) if store.folder else str(store).rstrip("/")


def _recoded(old: CacheManifest, options: RecodeOptions) -> CacheManifest:
    earlier = old.earlier_codecs
    if CODECS[old.codec].LOSSY:
        warn(f"What {old.codec} lost stays lost, and a second lossy codec adds its own error.")
        earlier += (old.codec,)
    return msgspec.structs.replace(old, codec=options.codec, earlier_codecs=earlier).signed()


def _volume(shards: list[Shard]) -> Volume:
    tokens = sum(shard.tokens for shard in shards)
    return Volume(
        shards=len(shards),
        samples=sum(shard.samples for shard in shards),
        tokens=tokens,
        stored_tokens=sum(shard.stored_tokens for shard in shards),
        text_bytes=6 * tokens,
    )


def _is_stale(source: Store, manifest: CacheManifest, output: Output, number: int) -> bool:
    """A source that was extracted again has the same manifest, and maybe other states."""
    ids, states = _spot_check(source, manifest, number)
    copied_ids, copied = _spot_check(output.store, output.manifest, number)
    noise = sum(CODEC_NOISE.get(each.codec, 0) for each in (manifest, output.manifest))
    errors = (relative_errors(*pair).mean(0).max() for pair in zip(states, copied, strict=True))
    return ids != copied_ids or any(error > noise for error in errors)


def _spot_check(
    store: Store, manifest: CacheManifest, number: int
) -> tuple[list[str], list[torch.Tensor]]:
    """A shard's samples, and the states of its longest segment if it has one."""
    record = ShardRecord.numbered(store, manifest, number)
    samples = sample_records(store, record)
    longest = nlargest(1, stored_segments(samples), key=lambda segment: segment.tokens)
    return [each.id for each in samples], list(segment_states(store, manifest, record, longest))


def _read_draft(
    source: Store, manifest: CacheManifest, number: int, states: Spool, device: torch.device
) -> ShardDraft:
    """A segment's offset in the old file serves as its number."""
    record = ShardRecord.numbered(source, manifest, number)
    samples = sample_records(source, record)
    segments = stored_segments(samples)
    device = device if CODECS[manifest.codec].LOSSY else torch.device("cpu")
    decoded = segment_states(source, manifest, record, segments, device)
    for segment, tensor in zip(segments, decoded, strict=True):
        states.put(segment.offset, bytes_of(tensor))
    members = [
        Member(row.row, sample, [segment.offset for segment in sample.segments])
        for row, sample in zip(record.rows, samples, strict=True)
    ]
    tokens = {segment.offset: segment.tokens for segment in segments}
    return ShardDraft(number, members, tokens, states, record.shard.set_aside)
