"""The format of prepared data, and its reader. docs/masks.md describes the files."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from ...core.errors import DamageError, DraftcacheError
from ...core.manifest import Manifest
from ...core.notes import recall, remember
from ...core.records import CheckedFile, Record, fingerprint
from ...core.store import Location, Store
from ...verifier.files import ModelFiles
from ..rows import Counts, read_rejection
from ..templates.spec import TemplateSpec
from .links import LINK

SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("conversation", pa.string()),
        ("input_ids", pa.list_(pa.int32())),
        ("loss_mask", pa.list_(pa.int8())),
    ]
)
# Named as a split, so that `datasets.load_dataset(folder)` finds these files and no others.
PARTS = "train-[0-9][0-9][0-9][0-9][0-9].parquet"
COMMITS = "commits/[0-9][0-9][0-9][0-9][0-9].json"
REJECTS = "rejects.jsonl"
LINKS = "links.bin"
TOKENIZER_FOLDER = "tokenizer/"
TOKENS_WORTH_A_NOTE = 1 << 20
"""What takes a pass over so much data to learn is remembered."""
_SAMPLES_PER_BATCH = 256
_RERUN = "Run the same `draftcache prepare` command again: it completes or mends the output."


def part_name(number: int) -> str:
    return f"train-{number:05}.parquet"


def commit_name(number: int) -> str:
    return f"commits/{number:05}.json"


def looks_like_part(store: Store, name: str) -> bool:
    """For a file whose record is lost."""
    with suppress(OSError, pa.ArrowException):
        return bool(pq.read_schema(pa.BufferReader(store.read(name))).names == SCHEMA.names)
    return False


def sample_digest(row: int, id: str, conversation: str, input_ids: Any, loss_mask: Any) -> int:
    """Of a sample and its place. The buffers hold little-endian int32, and a byte a token."""
    fields = row, id, conversation, memoryview(input_ids), memoryview(loss_mask)
    return xxhash.xxh3_128_intdigest(msgspec.msgpack.encode(fields))


def combined(digests: Iterable[int | str]) -> str:
    """A sum, so that it doesn't depend on how the samples are grouped into parts or shards."""
    total = sum(int(each, 16) if isinstance(each, str) else each for each in digests)
    return f"{total % 2**128:032x}"


def table_digest(table: pa.Table, first_row: int) -> str:
    ids, mask = (table[name].combine_chunks() for name in ("input_ids", "loss_mask"))
    edges = pairwise(accumulate(ids.value_lengths().to_pylist(), initial=0))
    ids, mask = np.asarray(ids.flatten(), "<i4"), np.asarray(mask.flatten())
    samples = zip(table["id"].to_pylist(), table["conversation"].to_pylist(), edges, strict=True)
    return combined(
        sample_digest(row, name, conversation, ids[start:stop], mask[start:stop])
        for row, (name, conversation, (start, stop)) in enumerate(samples, first_row)
    )


class Part(msgspec.Struct, frozen=True):
    """One parquet file."""

    file: CheckedFile
    samples: int
    content: str | None = None
    """A digest of its samples, whatever wrote the file. Version 1 has none."""


class PartCommit(Record, frozen=True, kw_only=True):
    """Written just before its part, to show whose that is. The manifest takes over at the end."""

    KIND: ClassVar[str] = "prepared-commit"

    part: Part | None
    outcomes: bytes
    """What became of each source row, as MessagePack. A rerun counts these again."""
    sources: bytes = b""
    """Which source each was from, likewise."""


class PreparedCounts(Counts, frozen=True, kw_only=True):
    """Numbers of source rows, and of what was stored."""

    samples: int
    tokens: int
    supervised_tokens: int
    cut_samples: int
    """Samples that --max-length shortened, or left with nothing to supervise."""
    cut_tokens: int
    """Supervised tokens that went with them."""
    reached_max_tokens: bool = False

    def sample_lines(self, max_length: int) -> Iterator[str]:
        share = self.supervised_tokens / self.tokens
        yield (
            f"Samples: {self.samples:,}. Tokens: {self.tokens:,}, "
            f"of which {self.supervised_tokens:,} are supervised ({share:.0%})."
        )
        if self.cut_samples:
            yield (
                f"Cut at --max-length {max_length}: {self.cut_samples:,} of the samples, "
                f"which lost {self.cut_tokens:,} supervised tokens."
            )
        if self.reached_max_tokens:
            yield "Stopped there, as the next row would go past --max-tokens."


class Contents(msgspec.Struct, frozen=True, kw_only=True):
    counts: PreparedCounts
    parts: list[Part]
    tokenizer_files: list[CheckedFile]
    rejects: CheckedFile | None
    links: CheckedFile | None = None
    """Version 1 has none."""

    def files(self) -> list[CheckedFile]:
        others = filter(None, [self.rejects, self.links])
        return [*(part.file for part in self.parts), *self.tokenizer_files, *others]


class ModelShape(msgspec.Struct, frozen=True):
    """What the size of a cache depends on."""

    num_layers: int
    hidden_size: int


class PreparedManifest(Manifest, frozen=True, kw_only=True):
    KIND: ClassVar[str] = "prepared"
    VERSION: ClassVar[int] = 2
    RECORDS: ClassVar[tuple[str, ...]] = (COMMITS,)
    FILES: ClassVar[tuple[str, ...]] = (
        PARTS,
        COMMITS,
        REJECTS,
        LINKS,
        f"{TOKENIZER_FOLDER}tokenizer.json",
        f"{TOKENIZER_FOLDER}tokenizer_config.json",
        f"{TOKENIZER_FOLDER}chat_template.jinja",
    )
    FOREIGN: ClassVar[tuple[str, ...]] = ("train*.parquet",)
    INFORMATIVE: ClassVar[tuple[str, ...]] = (
        "contents",
        "shape",
        "stock_template",
        "rules_version",
    )

    model: str
    """A hub id, or an absolute folder."""
    revision: str | None
    shape: ModelShape | None
    """None where the model came without a config."""
    tokenizer: str
    """Its fingerprint."""
    template: TemplateSpec
    stock_template: bool | None = None
    """False if it came from --chat-template. Version 1 doesn't say."""
    max_length: int
    selection: Any
    """The sources' fingerprints, and the options that chose their rows."""
    max_tokens: int | None = None
    last_answer_only: bool = False
    rules_version: int = 1
    """Of the parsing rules that read the rows."""
    contents: Contents | None = None
    """Written last: without it, the run has not finished."""

    @property
    def files(self) -> ModelFiles:
        return ModelFiles(self.model, self.revision)

    def own_files(self, store: Store) -> list[str]:
        commits = store.glob(COMMITS)
        if self.contents:
            return [*(file.name for file in self.contents.files()), *commits]
        committed = set()
        for name in commits:
            with suppress(DraftcacheError, FileNotFoundError):
                if part := PartCommit.from_bytes(store.read(name), name).part:
                    committed.add(part.file.name)
        # A commit may be damaged, and the first release wrote each part before its commit.
        numbers = range(len(commits) + (self.rules_version == 1))
        unproven = {*map(part_name, numbers)} - committed
        parts = committed.union(name for name in unproven if looks_like_part(store, name))
        # These are written as the run ends.
        rejects = [
            name
            for name in store.glob(REJECTS)
            if all(map(read_rejection, store.read(name).splitlines()))
        ]
        tokenizer = [name for name in store.glob(*self.FILES) if name.startswith(TOKENIZER_FOLDER)]
        links = [x for x in store.glob(LINKS) if commits and store.size(x) % LINK.itemsize == 0]
        return [*sorted(parts), *rejects, *links, *tokenizer, *commits]


class Prepared:
    """Finished prepared data. Every byte is checked as it is read."""

    def __init__(self, store: Store, manifest: PreparedManifest, contents: Contents) -> None:
        self.store, self.manifest, self.contents = store, manifest, contents
        self.samples = contents.counts.samples
        self.tokens = contents.counts.tokens

    @cached_property
    def fingerprint(self) -> str:
        """Of the samples themselves, and so the same under any parquet writer."""
        parts, key = self.contents.parts, ["samples", self.version1_fingerprint]
        is_slow = self.tokens >= TOKENS_WORTH_A_NOTE and not all(part.content for part in parts)
        if is_slow and (known := recall("version1-prepared", key, str)):
            return known
        starts = accumulate((part.samples for part in parts), initial=0)
        found = combined(
            part.content or table_digest(self._open(part).read(use_threads=False), start)
            for part, start in zip(parts, starts, strict=False)
        )
        if is_slow:
            remember("version1-prepared", key, found)
        return found

    @property
    def version1_fingerprint(self) -> str:
        """Of the files' bytes: what version 1 caches have recorded."""
        checksums = [part.file.xxh3 for part in self.contents.parts]
        return fingerprint([self.manifest.tokenizer, self.manifest.template, checksums])

    def batches(self) -> Iterator[pa.RecordBatch]:
        for part in self.contents.parts:
            yield from self._open(part).iter_batches(_SAMPLES_PER_BATCH, use_threads=False)

    def sample(self, index: int) -> dict[str, Any]:
        for part in self.contents.parts:
            if 0 <= index < part.samples:
                return dict(self._open(part).read().slice(index, 1).to_pylist()[0])
            index -= part.samples
        raise IndexError(index)

    def links(self) -> bytes | None:
        return self.contents.links.read(self.store) if self.contents.links else None

    def tokenizer_files(self) -> dict[str, bytes]:
        """What `save_pretrained` wrote, with the chat template that was used."""
        files = self.contents.tokenizer_files
        return {file.name.removeprefix(TOKENIZER_FOLDER): file.read(self.store) for file in files}

    def _open(self, part: Part) -> pq.ParquetFile:
        return pq.ParquetFile(pa.BufferReader(part.file.read(self.store)))


def open_prepared(location: Location) -> Prepared:
    store = Store(location)
    manifest = PreparedManifest.read(store)
    if manifest.contents is None:
        raise DraftcacheError(f"{store} is unfinished: `prepare` did not run to its end.", _RERUN)
    if not manifest.contents.parts:
        raise DraftcacheError(
            f"{store} holds no samples: `prepare` failed before it stored one.",
            "Run `draftcache prepare` again to see why.",
        )
    return Prepared(store, manifest, manifest.contents)


def verify_prepared(location: Location) -> list[str]:
    """The damage found, a sentence a file."""
    try:
        prepared = open_prepared(location)
    except DamageError as error:
        return [error.cause]
    found = (file.damage(prepared.store) for file in prepared.contents.files())
    return [damage for damage in found if damage]
