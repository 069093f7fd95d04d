"""What becomes of a sample when the engine fails on it."""

import shutil

import pytest
import torch

from draftcache.cache import ExtractOptions, RecodeOptions, extract, open_cache, recode
from draftcache.cache.engines.base import EngineFailure
from draftcache.cache.format.records import SetAside
from draftcache.cache.verify import verify_cache
from draftcache.cache.writing.compute import FailureBudget
from draftcache.core import DraftcacheError
from support.caches import UNFITTED, fake_states, files_of, identities, prepare_tokens, states_of
from support.commands import run, summary

SEQUENCES = [[3, 4, 5, 10 + number, 7, 8, 100 + number] for number in range(12)]


def with_last(value):
    def spoil(states):
        states[-1, 1, 5] = value
        return states

    return spoil


FAULTS = {
    "NaN": (with_last(torch.nan), "NaN or infinity"),
    "infinity": (with_last(-torch.inf), "NaN or infinity"),
    "zeros": (torch.zeros_like, "zeros"),
    "one row of zeros": (lambda states: states.index_fill(0, torch.tensor([1]), 0), "zeros"),
    "too few rows": (lambda states: states[:-1], "[3, 4, 64] for [4, 4, 64]"),
    "too few taps": (lambda states: states[:, 1:], "[4, 3, 64] for [4, 4, 64]"),
    "integers": (lambda states: states.to(torch.int16), "int16"),
    "time-out": (lambda states: EngineFailure("timed out"), "timed out"),
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, tiny_verifier):
    return prepare_tokens(tmp_path_factory.mktemp("tokens"), tiny_verifier, SEQUENCES)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_lasting_fault_sets_the_sample_aside(prepared, fake_engine, tmp_path, fault):
    spoil, reason = FAULTS[fault]
    fake_engine.spoil = lambda prefix, states: spoil(states) if prefix[-1] == 104 else states
    made = extract(prepared, tmp_path)
    (aside,) = made.set_aside
    assert (aside.id, aside.row, made.samples) == ("s4", 4, 11)
    assert reason in aside.reason
    cache = open_cache(tmp_path)
    assert [sample.input_ids.tolist() for sample in cache] == SEQUENCES[:4] + SEQUENCES[5:]
    assert all(torch.equal(states_of(s), fake_states(s.input_ids).bfloat16()) for s in cache)
    assert verify_cache(tmp_path).damage == []


def test_a_passing_fault_leaves_no_trace(prepared, fake_engine, tmp_path):
    extract(prepared, tmp_path / "calm", ExtractOptions(codec="q4"))
    faults = {5: [FAULTS["NaN"][0]], 104: [FAULTS["time-out"][0], torch.zeros_like]}
    fake_engine.spoil = lambda prefix, states: (faults.get(prefix[-1]) or [torch.clone]).pop()(
        states
    )
    assert extract(prepared, tmp_path / "rough", ExtractOptions(codec="q4")).set_aside == ()
    assert not any(faults.values())
    assert files_of(tmp_path / "rough") == files_of(tmp_path / "calm")


def test_a_result_that_never_comes_is_asked_for_again(prepared, fake_engine, tmp_path):
    fake_engine.arrange = lambda results: results[:-1] if len(results) > 2 else results
    assert extract(prepared, tmp_path).samples == len(SEQUENCES)


def test_set_aside_samples_are_named_ever_after(prepared, fake_engine, tmp_path):
    fake_engine.spoil = lambda prefix, states: (
        EngineFailure("timed out") if 104 in prefix else states
    )
    arguments = (
        "extract",
        prepared,
        "--out",
        tmp_path / "q8",
        "--codec",
        "q8",
        "--shard-tokens",
        1,
    )
    assert "'s4' is set aside: timed out" in run(*arguments).output
    assert "set aside: 1. They are 's4'" in run(*arguments).output
    recoded = summary("recode", tmp_path / "q8", "--codec", "raw", "--out", tmp_path / "raw")
    assert [sample["id"] for sample in recoded["set_aside"]] == ["s4"]
    assert verify_cache(tmp_path / "q8").damage == verify_cache(tmp_path / "raw").damage == []


@pytest.mark.parametrize("shard_tokens", [7, 1000])
def test_many_faults_stop_the_run_and_lose_no_sample(prepared, fake_engine, tmp_path, shard_tokens):
    options = ExtractOptions(shard_tokens=shard_tokens)
    extract(prepared, tmp_path / "calm", options)
    fake_engine.spoil = lambda prefix, states: states * 0 if prefix[-1] > 102 else states
    with pytest.raises(DraftcacheError, match=r"Too many samples have failed.*zeros"):
        extract(prepared, tmp_path / "rough", options)
    fake_engine.spoil = lambda prefix, states: states
    extract(prepared, tmp_path / "rough", options)
    assert files_of(tmp_path / "rough") == files_of(tmp_path / "calm")


def test_bad_neighbours_stop_a_run_only_past_its_share(tiny_verifier, fake_engine, tmp_path):
    sequences = [[3 + number // 100, 10 + number % 100, 7] for number in range(300)]
    prepared, options = prepare_tokens(tmp_path, tiny_verifier, sequences), {"shard_tokens": 100}

    def spoil_first(count):
        bad = sequences[:count]
        fake_engine.spoil = lambda prefix, states: states * 0 if prefix in bad else states

    spoil_first(7)
    assert len(extract(prepared, tmp_path / "seven", ExtractOptions(**options)).set_aside) == 7
    spoil_first(8)
    with pytest.raises(DraftcacheError, match="Too many"):
        extract(prepared, tmp_path / "eight", ExtractOptions(**options))


def test_a_dead_engine_cannot_use_up_a_large_caches_share():
    budget, failed = FailureBudget(10**6), [SetAside(row, "id", "NaN") for row in range(60)]
    budget.charge(0, 60, failed)
    assert budget.tolerance == 40
    budget.charge(1, 10**4, [])
    assert budget.tolerance == 100


@pytest.mark.parametrize("codec", UNFITTED)  # The others keep their calibration: see its tests.
@pytest.mark.parametrize("fault", [torch.neg, torch.zeros_like])
def test_recode_follows_a_source_that_was_made_again(prepared, fake_engine, tmp_path, codec, fault):
    source, options = tmp_path / "source", RecodeOptions(codec=codec)
    fake_engine.spoil = lambda prefix, states: fault(states) if prefix[-1] == 104 else states
    extract(prepared, source, ExtractOptions(shard_tokens=7))
    recode(source, tmp_path / "copy", options)
    shutil.rmtree(source)
    fake_engine.spoil = lambda prefix, states: states
    extract(prepared, source, ExtractOptions(shard_tokens=7))
    recode(source, tmp_path / "copy", options)
    recode(source, tmp_path / "fresh", options)
    assert files_of(tmp_path / "copy") == files_of(tmp_path / "fresh")
    before = identities(tmp_path / "copy")
    recode(source, tmp_path / "copy", options)
    assert identities(tmp_path / "copy") == before


def test_keeping_nothing_is_a_failure(tiny_verifier, fake_engine, tmp_path):
    prepared = prepare_tokens(tmp_path, tiny_verifier, SEQUENCES[:2])
    fake_engine.spoil = lambda prefix, states: EngineFailure("timed out")
    with pytest.raises(DraftcacheError, match="Every sample failed: timed out"):
        extract(prepared, tmp_path / "cache")
    fake_engine.spoil = lambda prefix, states: states
    assert extract(prepared, tmp_path / "cache").samples == 2


def test_an_embedding_may_be_zero(prepared, fake_engine, tmp_path):
    fake_engine.spoil = lambda prefix, states: states.index_fill(1, torch.tensor([0]), 0)
    assert extract(prepared, tmp_path, ExtractOptions(layers=(0, 3), codec="q4")).set_aside == ()
