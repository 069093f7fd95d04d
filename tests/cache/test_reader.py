"""`open_cache`, as other people's trainers use it."""

import os
import pickle
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from draftcache.cache import ExtractOptions, extract, open_cache
from draftcache.cache.buffers import buffer_of
from draftcache.core import DraftcacheError
from support.caches import CODECS, fake_states, fork, prepare_tokens, states_of, wait

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_it_is_a_sequence(fake_caches):
    cache = open_cache(str(fake_caches["raw"]))
    assert [sample.id for sample in cache] == [f"chat-{number}" for number in range(40)]
    assert cache[-1].id == cache[np.int64(39)].id == cache[torch.tensor(39)].id == "chat-39"
    for beyond in (40, -41):
        with pytest.raises(IndexError, match="has 40 samples"):
            cache[beyond]


def test_the_index_agrees_with_the_samples(fake_caches):
    cache = open_cache(fake_caches["lossless"])
    for number, sample in enumerate(cache):
        assert (sample.input_ids.dtype, sample.loss_mask.dtype) == (torch.int64, torch.bool)
        assert cache.lengths[number] == len(sample.input_ids) == len(sample.final)
        assert cache.supervised[number] == sample.loss_mask.sum()
        assert all(map(torch.equal, cache.tokens(number), (sample.input_ids, sample.loss_mask)))
    assert len(set(cache.conversation_keys)) == len({sample.conversation for sample in cache})


def test_a_sample_may_be_changed_in_place(fake_caches):
    cache = open_cache(fake_caches["raw"])
    cache[0].taps.zero_()
    assert torch.equal(states_of(cache[0]), fake_states(cache[0].input_ids).bfloat16())


@pytest.mark.parametrize("codec", CODECS)
def test_a_packed_batch_is_its_samples_end_to_end(fake_caches, codec):
    cache, numbers = open_cache(fake_caches[codec]), [7, 39, 7, 0]
    samples, packed = [cache[number] for number in numbers], cache.packed(numbers)
    assert packed.ids == [sample.id for sample in samples]
    assert packed.lengths.tolist() == cache.lengths[numbers].tolist()
    for field in ("input_ids", "loss_mask", "taps", "final"):
        joined = torch.cat([getattr(sample, field) for sample in samples])
        assert torch.equal(getattr(packed, field), joined)
    assert cache.packed([]).taps.shape == (0, 3, 64)
    assert cache.packed(numbers, "meta").final.is_meta


def test_memory_is_reused_only_when_every_view_of_it_is_gone():
    first = buffer_of(100_000)
    address = first.ctypes.data
    survivor = torch.from_numpy(first[8:][:16]).view(torch.float32)[1:]
    del first
    second = buffer_of(100_000)
    assert second.ctypes.data != address
    del survivor
    assert buffer_of(90_000).ctypes.data == address


def test_a_forked_worker_does_not_write_into_its_parents_memory():
    held = buffer_of(100_000)
    held[:] = 1
    assert wait(fork(lambda: held.fill(2))) == 0
    assert (held == 1).all()


def test_each_codec_has_a_fingerprint_of_its_own(fake_caches):
    assert (
        len({open_cache(folder).fingerprint for folder in fake_caches.values()}) == len(CODECS) - 1
    )  # raw and lossless hold the same.


def test_other_folders_are_refused(tiny_prepared, tmp_path):
    with pytest.raises(DraftcacheError, match="describes prepared data"):
        open_cache(tiny_prepared)
    with pytest.raises(DraftcacheError, match="does not exist"):
        open_cache(tmp_path / "nothing")


@pytest.mark.parametrize("codec", CODECS)
def test_copies_and_threads_read_the_same(fake_caches, codec):
    cache = open_cache(fake_caches[codec])
    with ThreadPoolExecutor(4) as pool:
        shared = pool.map(pickle.loads(pickle.dumps(cache)).__getitem__, range(len(cache)))
    assert all(map(torch.equal, map(states_of, shared), map(states_of, cache)))


def test_workers_read_more_shards_than_they_may_have_handles(tiny_verifier, fake_engine, tmp_path):
    sequences = [[3 + number, 5, 7] for number in range(80)]
    prepared = prepare_tokens(tmp_path, tiny_verifier, sequences)
    assert extract(prepared, tmp_path / "cache", ExtractOptions(shard_tokens=1)).shards == 80
    cache = open_cache(tmp_path / "cache")

    def load():
        limit = max(map(int, os.listdir("/dev/fd"))) + 50  # noqa: PTH208
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        loader = DataLoader(cache, None, num_workers=1, multiprocessing_context="fork", timeout=60)
        for sample, ids in zip(loader, sequences, strict=True):
            assert torch.equal(states_of(sample), fake_states(ids).bfloat16())

    assert wait(fork(load)) == 0


def test_a_sample_costs_about_its_own_bytes(fake_caches, monkeypatch):
    cache, counts, preadv = open_cache(fake_caches["raw"]), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: counts.append(preadv(*given)) or counts[-1])
    for number in range(len(cache)):
        counts.clear()
        own = states_of(cache[number]).nbytes
        assert own < sum(counts) < 1.05 * own
