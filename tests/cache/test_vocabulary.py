"""Token counts, stored with the cache or read from it, against a count of its samples."""

import shutil
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

from draftcache.cache import ExtractOptions, RecodeOptions, extract, open_cache, recode
from draftcache.cache.vocabulary import token_counts
from draftcache.core import DamageError
from support.caches import files_of, flip_bit, prepare_tokens
from support.commands import run

VERSION_1 = Path(__file__).parent / "version1" / "raw"


def counted(cache, numbers, supervised_only=True):
    counts = Counter(
        token
        for sample in map(cache.__getitem__, numbers)
        for token, supervised in zip(sample.input_ids.tolist(), sample.loss_mask, strict=True)
        if supervised or not supervised_only
    )
    return [counts[token] for token in range(cache.manifest.verifier.vocab_size)]


@pytest.mark.parametrize("supervised_only", [True, False])
@pytest.mark.parametrize("share", [0, 0.1, 0.7, 1])
def test_the_ranks_counts_add_up_to_those_of_the_samples(fake_caches, share, supervised_only):
    for cache in map(open_cache, (fake_caches["raw"], VERSION_1)):
        numbers = np.random.default_rng(0).permutation(len(cache))[: int(share * len(cache))]
        found = sum(
            token_counts(cache, numbers, supervised_only=supervised_only, rank=rank, ranks=3)
            for rank in range(3)
        )
        assert found.tolist() == counted(cache, numbers, supervised_only)


def test_only_the_held_out_samples_are_read_to_count_the_rest(fake_caches):
    cache = open_cache(fake_caches["q4"])
    with mock.patch.object(cache, "records", wraps=cache.records) as records:
        token_counts(cache, np.arange(2, len(cache)))
    assert sorted(number for call in records.call_args_list for number in call.args[0]) == [0, 1]


def test_samples_that_were_set_aside_are_not_counted(tiny_verifier, fake_engine, tmp_path):
    prepared = prepare_tokens(tmp_path, tiny_verifier, [[5, 7, 9], [11, 13], [5, 7, 15], [3, 3]])
    fake_engine.spoil = lambda prefix, states: states * (prefix[-1] != 15)
    for part in ("1/2", "0/2"):
        made = extract(prepared, tmp_path / "cache", ExtractOptions(shard_tokens=4, part=part))
    cache = open_cache(tmp_path / "cache")
    assert [sample.id for sample in made.set_aside] == ["s2"]
    assert token_counts(cache).tolist() == counted(cache, range(3))


def test_a_recode_gives_a_version_1_cache_its_counts_as_the_docs_describe_them(tmp_path):
    recode(VERSION_1, tmp_path, RecodeOptions(codec="lossless"))
    cache = open_cache(tmp_path)
    every, supervised = (counted(cache, range(len(cache)), only) for only in (False, True))
    assert pq.read_table(tmp_path / "index.tokens.parquet").to_pylist() == [
        {"token": token, "count": count, "supervised": supervised[token]}
        for token, count in enumerate(every)
        if count
    ]


def test_damaged_counts_are_named_and_rebuilt(tiny_prepared, fake_caches, fake_engine, tmp_path):
    cache = shutil.copytree(fake_caches["raw"], tmp_path / "cache")
    flip_bit(cache / "index.tokens.parquet", 50)
    with pytest.raises(DamageError, match=r"index\.tokens\.parquet"):
        token_counts(open_cache(cache))
    assert "index.tokens.parquet" in run("verify", cache, status=1).output
    assert extract(tiny_prepared, cache, ExtractOptions(shard_tokens=500)).shards_written == 0
    assert files_of(cache) == files_of(fake_caches["raw"])
