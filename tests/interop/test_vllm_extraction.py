"""`extract --engine vllm` in a real vLLM, against the torch engine."""

import json

import torch

from draftcache.cache import open_cache
from support import tiny
from support.caches import prepared_rows
from support.commands import run
from support.corpora import SMOLLM
from support.environments import VLLM_PYTHON, run_python


def test_vllm_and_torch_make_the_same_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # Compiling vLLM's sampler takes a minute.
    chats = tiny.conversations(4)
    for chat in chats[:2]:  # A prefix that fills a block of vLLM's prefix cache, and is chunked.
        chat["messages"][0]["content"] = " ".join(tiny.WORDS * 9)
    source, prepared = tiny.write_jsonl(tmp_path / "chats.jsonl", chats), tmp_path / "prepared"
    run("prepare", source, "--model", SMOLLM, "--out", prepared, "--workers", 1)
    common = ("extract", prepared, "--dtype", "float32", "--layers", "0,15,29", "--device", "cpu")

    run(*common, "--out", tmp_path / "torch")
    stdout = run_python(
        *(VLLM_PYTHON, "-m", "draftcache.cli", *common, "--out", tmp_path / "vllm", "--json"),
        *("--engine", "vllm", "--batch-tokens", 256),
        *("--engine-arg", "enforce_eager=true", "--engine-arg", f"kv_cache_memory_bytes={1 << 29}"),
    )

    summary = json.loads(stdout)
    assert summary["finished"]
    assert not summary["set_aside"]
    ours, theirs = open_cache(tmp_path / "torch"), open_cache(tmp_path / "vllm")
    assert len(ours) == len(theirs) == len(chats)
    assert ours.verifier_weights().to_bytes() == theirs.verifier_weights().to_bytes()
    for expected, found in zip(ours, theirs, strict=True):
        assert torch.equal(found.input_ids, expected.input_ids)
        for a, b in ((found.taps, expected.taps), (found.final, expected.final)):
            assert ((a - b).norm(dim=-1) / b.norm(dim=-1)).max() < 1e-4


def test_mistrals_tokenizer_loads_beside_mistral_common(tmp_path, tiny_chats):
    """vLLM brings that package, and transformers then prefers a tekken.json."""
    model = tiny.save_verifier(tmp_path / "model", "mistral")
    (tekken, *_) = VLLM_PYTHON.parents[1].glob("lib/*/site-packages/mistral_common/data/tekken_*")
    command = ("prepare", tiny_chats, "--model", model, "--workers", 1, "--out")
    run(*command, tmp_path / "without")
    (model / "tekken.json").symlink_to(tekken)
    run_python(VLLM_PYTHON, "-m", "draftcache.cli", *command, tmp_path / "with")
    assert prepared_rows(tmp_path / "with") == prepared_rows(tmp_path / "without")
