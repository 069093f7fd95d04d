"""`extract --engine vllm` in a real vLLM, against the torch engine."""

import json

import torch

from draftcache.cache import open_cache
from support import tiny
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
