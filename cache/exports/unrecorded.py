"""Judges exported files that have no checksum, as none of version 1's has."""

import io
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
import xxhash

from ...core.console import Progress, note
from ...core.errors import DraftcacheError
from ...core.parallel import ordered_map
from ...core.records import CheckedFile, checksum
from ...core.store import Store
from ..reader import open_cache
from . import format_class
from .base import CacheFormat
from .manifest import CacheExportManifest

_FILES_AT_ONCE = 4
_MOST_BYTES_DECODED = 1 << 30


def file_holding(store: Store, name: str, data: bytes | Iterable[bytes]) -> CheckedFile | None:
    """The file, if it is there and holds these values.

    Another version of a library may have written them as other bytes. A table of every token may
    not fit in memory, and is then judged by its bytes alone.
    """
    if not store.exists(name):
        return None
    if not isinstance(data, bytes) and (size := store.size(name)) > _MOST_BYTES_DECODED:
        digest = xxhash.xxh3_64()
        for piece in data:
            digest.update(piece)
        file = CheckedFile(name, size, digest.hexdigest())
        return None if file.damage(store) else file
    found, expected = store.read(name), data if isinstance(data, bytes) else b"".join(data)
    if found != expected:
        values = _decoded(name, found)
        if values is None or not _are_equal(values, _decoded(name, expected)):
            return None
    return CheckedFile(name, len(found), checksum(found))


def version1_damage(store: Store, manifest: CacheExportManifest) -> Iterator[str]:
    """Against the cache if that is still where it was. Otherwise, what the files alone show."""
    exporter = None
    with suppress(DraftcacheError):
        if (cache := open_cache(manifest.source)).is_known_as(manifest.cache):
            settings = manifest.layers, manifest.draft_vocab, manifest.cache
            exporter = format_class(manifest.layout)(cache, store, *settings)
    if exporter:
        yield from _against_cache(exporter, manifest)
        return
    note(
        f"{store} has no checksums, and its cache is no longer at {manifest.source}, so a changed "
        "value may go unseen. Exporting to it again compares every file, and adds checksums."
    )
    yield from _by_themselves(store, manifest)


def _against_cache(exporter: CacheFormat, manifest: CacheExportManifest) -> Iterator[str]:
    store, taken = exporter.store, exporter.samples_taken()

    def damage(name: str, data: bytes | Iterable[bytes]) -> str | None:
        if file_holding(store, name, data):
            return None
        fault = "is not what the cache gives" if store.exists(name) else "is missing"
        return f"{store.describe(name)} {fault}."

    def sample_damage(index: int) -> str | None:
        return damage(exporter.sample_name(index), exporter.encode(exporter.cache[index]))

    if fault := exporter.logit_fault(manifest.layout):
        yield fault
    with Progress("Comparing with the cache", int(taken.sum()), "samples") as progress:
        results = ordered_map(sample_damage, map(int, np.flatnonzero(taken)), _FILES_AT_ONCE)
        yield from filter(None, progress.track(results))
    yield from filter(None, map(damage, manifest.other_files, exporter.other_files()))
    yield from manifest.strays(store, lambda index: index < len(taken) and taken[index])


def _by_themselves(store: Store, manifest: CacheExportManifest) -> Iterator[str]:
    format = format_class(manifest.layout)
    samples = last = 0
    with Progress("Reading", None, "files") as progress:
        for name in progress.track(store.walk()):
            if (index := manifest.sample_index(name)) is not None:
                samples, last = samples + 1, max(last, index)
            elif name not in manifest.other_files or store.size(name) > _MOST_BYTES_DECODED:
                continue
            values = _decoded(name, store.read(name))
            if values is None:
                yield f"{store.describe(name)} is damaged: it can't be read."
            elif isinstance(values, pa.Table):  # It has a row for each sample.
                last = max(last, len(values) - 1)
    expected = list(manifest.other_files)
    takes_all = format.samples_taken is CacheFormat.samples_taken
    if samples == 0 or (takes_all and samples <= last):
        expected += map(format.sample_name, range(last + 1))
    yield from (f"{store.describe(n)} is missing." for n in expected if not store.exists(n))
    yield from manifest.strays(store, lambda _: True)


def _torch_file(data: bytes) -> Any:
    if zipfile.ZipFile(io.BytesIO(data)).testzip():  # torch writes CRCs, and doesn't check them.
        return None
    return torch.load(io.BytesIO(data), weights_only=True)


def _table(data: bytes) -> Any:
    table = pa.ipc.open_stream(data).read_all()
    table.validate(full=True)
    return table


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    ".safetensors": safetensors.torch.load,
    ".npy": lambda data: torch.from_numpy(np.load(io.BytesIO(data))),
    ".arrow": _table,
    ".json": json.loads,
    **dict.fromkeys([".pt", ".pth", ".ckpt"], _torch_file),
}


def _decoded(name: str, data: bytes) -> Any:
    """None if it can't be read."""
    with suppress(Exception):  # Each decoder has errors of its own.
        return _DECODERS[PurePosixPath(name).suffix](data)
    return None


def _are_equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_are_equal(one[key], other[key]) for key in one)
    if isinstance(one, torch.Tensor):
        return one.dtype == other.dtype and torch.equal(one, other)
    return bool(one == other)
