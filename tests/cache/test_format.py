"""The files are what docs/cache-format.md says, and old ones still open.

version1/ holds one tiny cache in each codec, from a random Llama of width 42. Never write it again.
"""

import json
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch
import xxhash
from safetensors import safe_open

from draftcache.cache import ExtractOptions, extract, open_cache, verify_cache
from draftcache.cache.codecs.base import relative_errors
from support import plain_reader
from support.caches import (
    CODECS,
    FITTED,
    UNFITTED,
    fake_states,
    files_of,
    prepare_tokens,
    states_of,
)
from support.commands import run, summary

VERSION_1 = Path(__file__).parent / "version1"


def assert_both_readers_agree(folder):
    cache = open_cache(folder)
    rounding = torch.finfo(cache.dtype).eps if cache.manifest.codec in ("q8", "q4") else 0
    for ours, plain in zip(cache, plain_reader.samples(folder), strict=True):
        assert (ours.id, ours.conversation) == (plain["id"], plain["conversation"])
        assert ours.input_ids.tolist() == plain["input_ids"]
        assert ours.loss_mask.tolist() == plain["loss_mask"]
        if cache.manifest.codec in FITTED:
            apart = relative_errors(torch.from_numpy(plain["states"]).float(), states_of(ours))
            assert apart.max() < (1e-5 if cache.dtype == torch.float32 else 0.01)
            continue
        torch.testing.assert_close(
            states_of(ours).double(),
            torch.from_numpy(plain["states"]),
            rtol=rounding,
            atol=rounding and 1e-5,
        )


@pytest.mark.parametrize("codec", FITTED)
def test_a_reader_written_from_the_docs_agrees_on_a_fitted_codec(fake_caches, codec):
    assert_both_readers_agree(fake_caches[codec])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_it_agrees_on_vectors_that_are_kept_exact(tiny_verifier, fake_engine, tmp_path, dtype):
    prepared = prepare_tokens(tmp_path, tiny_verifier, [list(range(3, 200)), [3, 4, 9, 9]])
    huge = torch.ones(197, 1, 1).index_fill(0, torch.tensor([0, 77]), 3000)
    fake_engine.spoil = lambda _, states: states * huge[: len(states)]
    extract(prepared, tmp_path / "cache", ExtractOptions(codec="q1", dtype=dtype))
    assert_both_readers_agree(tmp_path / "cache")
    first = states_of(open_cache(tmp_path / "cache")[0])[0]
    assert torch.equal(first, (fake_states([3])[0] * 3000).to(first.dtype))


@pytest.mark.parametrize("codec", UNFITTED)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_reader_written_from_the_docs_agrees(tiny_prepared, fake_engine, tmp_path, codec, dtype):
    extract(tiny_prepared, tmp_path, ExtractOptions(codec=codec, dtype=dtype, shard_tokens=1500))
    assert_both_readers_agree(tmp_path)


@pytest.mark.parametrize("codec", ["raw", "lossless", "q8", "q4"])
def test_version_1_still_opens(codec):
    assert_both_readers_agree(VERSION_1 / codec)
    cache, exact = open_cache(VERSION_1 / codec), open_cache(VERSION_1 / "raw")
    assert [sample.id for sample in cache] == ["chat-0", "chat-1", "chat-2"]
    assert cache.verifier_weights().logits(cache[0].final).shape == (cache.lengths[0], 384)
    assert json.loads(cache.verifier_files()["config.json"])["hidden_size"] == 42
    for found, truth in zip(map(states_of, cache), map(states_of, exact), strict=True):
        assert (found - truth).norm() <= {"q8": 0.006, "q4": 0.1}.get(codec, 0) * truth.norm()
    assert verify_cache(VERSION_1 / codec).damage == []


@pytest.mark.parametrize("codec", CODECS)
def test_safetensors_opens_every_shard(fake_caches, codec):
    lines = []
    for path in fake_caches[codec].glob("shards/*.safetensors"):
        with safe_open(path, "pt") as shard:
            lines += shard.get_tensor("samples").numpy().tobytes().splitlines()
    assert {json.loads(line)["id"] for line in lines} == {f"chat-{n}" for n in range(40)}


def test_the_digests_are_what_the_docs_say(fake_caches):
    total = 0
    for row, sample in enumerate(plain_reader.samples(fake_caches["q4"])):
        ids, mask = np.array(sample["input_ids"], "<i4").tobytes(), bytes(sample["loss_mask"])
        packed = msgpack.packb([row, sample["id"], sample["conversation"], ids, mask])
        total += xxhash.xxh3_128_intdigest(packed)
    manifest, index = (
        json.loads((fake_caches["q4"] / name).read_text())
        for name in ("manifest.json", "index.json")
    )
    assert f"{total % 2**128:032x}" == manifest["prepared"]
    assert (total - sum(int(each["content"], 16) for each in index["shards"])) % 2**128 == 0


def test_raw_states_are_a_plain_tensor(fake_caches):
    with safe_open(next(fake_caches["raw"].glob("shards/0000001-*")), "pt") as shard:
        states, lines = shard.get_tensor("states"), shard.get_tensor("samples").numpy().tobytes()
    for sample in map(json.loads, lines.splitlines()):
        places = [((at - 512) // (4 * 64 * 2), tokens) for at, _, _, tokens in sample["segments"]]
        found = torch.cat([states[row : row + tokens] for row, tokens in places])
        assert torch.equal(found, fake_states(sample["input_ids"]).bfloat16())


def test_inspect_gives_the_real_size_and_error(fake_caches, tiny_verifier):
    report = summary("inspect", fake_caches["q4"])
    assert (report["kind"], report["codec"], report["samples"]) == ("cache", "q4", 40)
    files = files_of(fake_caches["q4"])
    states_and_index = [
        name for name in files if name.endswith(("parquet", "safetensors", "links.bin"))
    ]
    states_and_index.remove("verifier.safetensors")
    assert report["bytes"] == sum(len(files[name]) for name in states_and_index)
    exact, rough = (
        torch.cat([states_of(sample).float() for sample in open_cache(fake_caches[codec])])
        for codec in ("raw", "q4")
    )
    errors = ((rough - exact).norm(dim=-1) / exact.norm(dim=-1)).mean(0).tolist()
    measured = dict(zip(["tap 2", "tap 4", "tap 5", "final"], errors, strict=True))
    assert report["codec_error"] == pytest.approx(measured, rel=0.05)
    assert str(tiny_verifier) in run("inspect", fake_caches["raw"]).stdout


def test_inspect_shows_a_sample(fake_caches):
    assert "+ | " in run("inspect", fake_caches["q8"], "--sample", 3).stdout
    shown = summary("inspect", fake_caches["q8"], "--sample", 3)
    assert shown["id"] == "chat-3"
    assert shown["median_norms"]["final"] == pytest.approx(64**0.5, rel=0.1)
    assert "from 0 to 39" in run("inspect", fake_caches["q8"], "--sample", 40, status=2).output


def test_inspect_and_verify_say_that_a_cache_is_unfinished(tiny_prepared, fake_engine, tmp_path):
    run("extract", tiny_prepared, "--out", tmp_path, "--shard-tokens", 1000, "--part", "1/3")
    assert "unfinished, with 1 of 3 shards" in run("inspect", tmp_path).stdout
    assert "unfinished: it has 1 of 3 shards" in run("verify", tmp_path, status=1).output
