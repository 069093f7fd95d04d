"""What a slow server needs: few round trips, and several shards on their way at once."""

import threading
from unittest import mock

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st

from draftcache.cache import ExtractOptions, extract, open_cache
from draftcache.cache.format import spans
from draftcache.cache.format.spans import Read, Span, read_together
from draftcache.cache.writing import writer
from draftcache.core import DamageError, DraftcacheError
from draftcache.core.records import checksum
from draftcache.core.store import Store
from support.caches import CODECS, files_of, states_of
from support.stores import files_in


def uploaded(folder, name):
    files = {f"/{name}/{each}": data for each, data in files_of(folder).items()}
    fsspec.filesystem("memory").pipe(files)
    return f"memory:///{name}"


@pytest.mark.parametrize("codec", CODECS)
def test_a_batch_takes_two_round_trips(fake_caches, tmp_path, codec):
    remote = open_cache(uploaded(fake_caches[codec], tmp_path.name))
    numbers, read = [7, 39, 7, 0, 21, 13], Store.read_ranges
    remote.packed([1])  # A codec's shared files are read once.
    with (
        mock.patch.object(Store, "read_ranges", autospec=True, side_effect=read) as together,
        mock.patch.object(Store, "read") as alone,
    ):
        batch = remote.packed(numbers)
    assert (together.call_count, alone.call_count) == (2, 0)
    assert torch.equal(states_of(batch), states_of(open_cache(fake_caches[codec]).packed(numbers)))


edges = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 30)), max_size=4)


@given(st.lists(st.tuples(st.sampled_from("ab"), edges), max_size=5))
def test_requests_are_joined_and_cut_without_changing_a_byte(asked):
    store, files = Store("memory:///spans"), {"a": bytes(range(90)), "b": bytes(range(100, 190))}
    for name, data in files.items():
        store.write(name, data)
    pieces = [[files[name][at : at + size] for at, size in places] for name, places in asked]
    reads = [
        Read(
            name, [Span(*place, checksum(piece)) for place, piece in zip(places, own, strict=True)]
        )
        for (name, places), own in zip(asked, pieces, strict=True)
    ]
    with (
        mock.patch.multiple(spans, _LARGEST_REQUEST=16, _WIDEST_GAP=4),
        mock.patch.object(store, "read_ranges", wraps=store.read_ranges) as requested,
    ):
        assert [each.tobytes() for each in read_together(store, reads)] == [*map(b"".join, pieces)]
    assert all(len(buffer) <= 16 for _, _, buffer in requested.call_args.args[0])


def test_near_spans_share_a_request():
    store = Store("memory:///near")
    store.write("a", bytes(1_000_000))
    reads = [Read("a", [Span(at, 10, checksum(bytes(10)))]) for at in (900_000, 5000, 0)]
    with mock.patch.object(store, "read_ranges", wraps=store.read_ranges) as requested:
        read_together(store, reads)
    asked = [(offset, len(buffer)) for _, offset, buffer in requested.call_args.args[0]]
    assert asked == [(0, 5010), (900_000, 10)]


def test_a_missing_shard_is_named_among_the_others_of_a_batch(fake_caches, tmp_path):
    store = Store(uploaded(fake_caches["raw"], tmp_path.name))
    (name,) = store.glob("shards/0000002-*")
    store.delete(name)
    with pytest.raises(DamageError, match=f"{name} is missing"):
        open_cache(store.location).packed(range(40))


def test_a_failure_among_a_batchs_requests_is_explained(fake_caches, tmp_path, monkeypatch):
    cache = open_cache(uploaded(fake_caches["raw"], tmp_path.name))
    monkeypatch.setattr(MemoryFileSystem, "cat_file", mock.Mock(side_effect=RuntimeError("reset")))
    with pytest.raises(DraftcacheError, match=r"Could not reach .*/shards/.*: reset. Check"):
        cache.packed([0, 1])


def test_several_shards_are_uploaded_at_once(
    tiny_prepared, fake_caches, fake_engine, tmp_path, monkeypatch
):
    together, write = threading.Barrier(3), writer.write_shard_file

    def in_step(store, manifest, number, *rest):
        if number < 3:
            together.wait(60)
        return write(store, manifest, number, *rest)

    monkeypatch.setattr(writer, "write_shard_file", in_step)
    extract(tiny_prepared, f"memory:///{tmp_path.name}", ExtractOptions(shard_tokens=500))
    assert files_in(f"memory:///{tmp_path.name}") == files_of(fake_caches["raw"])
