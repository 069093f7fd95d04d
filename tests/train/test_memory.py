"""--dry-run, and the arithmetic behind it. benchmarks/cluster.py compares it with real peaks."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from draftcache.train import inspect_run
from draftcache.train.drafters import drafter_class
from draftcache.train.drafters.config import shape_like
from draftcache.train.memory import Footprint
from support.caches import files_of
from support.commands import run, summary
from support.runs import hyperparameters, tensor_file

LLAMA_70B = {"intermediate_size": 28_672, "num_attention_heads": 64, "num_key_value_heads": 8}


@pytest.mark.parametrize(
    "flags", [(), ("--drafter", "dflash", "--optimizer", "adamw", "--train-head")]
)
def test_a_dry_run_writes_nothing_and_foretells_the_run(tiny_cache, tmp_path, flags):
    out = tmp_path / "run"
    command = ("train", tiny_cache, "--out", out, "--epochs", 1, "--batch-tokens", 1000, *flags)
    foretold = summary(*command, "--dry-run")
    assert f"Steps: {foretold['steps']}." in run(*command, "--dry-run").stderr
    assert not out.exists()
    assert summary(*command)["steps"] == foretold["steps"]
    files = [
        tensor_file(out, inspect_run(out).saved_steps[0], part) for part in ("weights", "optimizer")
    ]
    assert sum(map(torch.numel, load_file(files[0]).values())) == foretold["parameters"]
    assert sum(x.stat().st_size for x in files) == pytest.approx(foretold["checkpoint_bytes"], 0.02)

    before = files_of(out)
    longer = summary(*command, "--dry-run", "--epochs", 2)
    assert longer["steps"] > foretold["steps"]
    assert files_of(out) == before


def test_a_dry_run_plans_for_other_ranks(tiny_cache, tmp_path):
    command = ("train", tiny_cache, "--out", tmp_path, "--batch-tokens", 200)
    steps = summary(*command, "--dry-run", "--accumulate", 4)["steps"]
    assert summary(*command, "--dry-run", "--ranks", 4)["steps"] == steps
    assert "torchrun" in run(*command, "--ranks", 4, status=2).stderr


@pytest.mark.parametrize(
    ("name", "taps", "vocabulary", "rows_a_pass"),
    [
        ("eagle3", 3, 32_000, 1024),  # Enough to keep a GPU busy.
        ("dflash", 5, 128_256, 1024),
        ("dspark", 5, 128_256, 1024),
        ("dflash2", 5, 128_256, 700),  # Too few, as the manual says.
    ],
)
def test_a_70b_verifiers_drafter_fits_eight_gpus(name, taps, vocabulary, rows_a_pass):
    kind, tokens = drafter_class(name), 16_384
    fields = {"taps": [*range(taps)], "verifier_layers": 80, "hidden_size": 8192}
    fields |= {"vocab_size": 128_256, "draft_vocab_size": vocabulary} | shape_like(LLAMA_70B, 8192)
    with torch.device("meta"):
        drafter = kind(
            kind.config_class.checked(fields | {"mask_token_id": 0} if taps == 5 else fields)
        )
    drafter.embed_tokens.requires_grad_(False)
    drafter.lm_head.requires_grad_(False)
    settings = hyperparameters(batch_tokens=tokens, precision="bfloat16")
    footprint = Footprint(drafter, settings, 8, 80 * 10**9, 2, 4096, 8192, tokens, tokens)
    assert 8 * footprint.parameters < footprint.peak_bytes < 78e9
    assert tokens * drafter.rows_a_draft / footprint.passes(tokens, tokens) > rows_a_pass
    with_a_long_sample = replace(footprint, longest_sample=32_768, batch_tokens=32_768)
    assert with_a_long_sample.passes(tokens, tokens) == footprint.passes(tokens, tokens)
    assert with_a_long_sample.peak_bytes < 80e9
