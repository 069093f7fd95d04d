"""A format is written only if its trainer will rebuild the verifier's own logits from it."""

import re

import pytest
import safetensors.torch
import torch
from torch.nn import functional

from draftcache.cache import CacheExportOptions, export_cache
from draftcache.cache.exports import CACHE_FORMATS
from draftcache.core import DraftcacheError
from support import verifiers
from support.caches import prepare_tokens
from support.commands import run

TOKENS = [5, 7, 9, 11, 13, 15]


def rebuilt(format, out, model):
    """The logits, as that trainer's source computes them from the checkpoint's own tensors."""
    head = model.lm_head
    if format == "speculators":
        last = safetensors.torch.load_file(out / "hidden_states/hs_0.safetensors")["hidden_states"]
        normed = functional.rms_norm(last[:, -1], [64], model.model.norm.weight, 1e-6)
        return functional.linear(normed, head.weight)
    if format == "specforge":
        last = torch.load(out / "rows_0-2000/data_0.ckpt", weights_only=True)["hidden_state"]
        return functional.linear(last[0], head.weight)
    return head(torch.load(out / "sample_00000000.pt", weights_only=True)["hidden_states"])


@pytest.mark.parametrize(
    ("name", "missed", "right"),
    [
        ("gemma2", "soft cap", []),
        ("gemma3", "factor of 1 + w", ["specforge", "modelopt"]),
        ("qwen3_next", "factor of 1 + w", ["specforge", "modelopt"]),
        ("granite", "logit scale", ["specforge"]),
        ("phi", "head bias", ["modelopt"]),
        ("starcoder2", "final norm's bias", ["specforge", "modelopt"]),
        ("qwen3", None, list(CACHE_FORMATS)),
    ],
)
def test_a_format_is_right_or_refused(name, missed, right, tmp_path, monkeypatch):
    monkeypatch.setitem(verifiers.ARCHITECTURES, "starcoder2", ("starcoder2", {}))
    folder, cache = verifiers.save(tmp_path / "model", name), tmp_path / "cache"
    model = verifiers.plain_model(folder).requires_grad_(False)
    if name == "phi":
        model.lm_head.bias += torch.randn(len(model.lm_head.bias))
        model.save_pretrained(folder)
    prepared = prepare_tokens(tmp_path, folder, [TOKENS])
    run("extract", prepared, "--out", cache, "--layers", "1,2,3", "--dtype", "float32")
    logits = verifiers.plain_pass(model, TOKENS)[1]
    for format in CACHE_FORMATS:
        out = tmp_path / format
        if format in right:
            assert export_cache(cache, out, format).caveats == []
            torch.testing.assert_close(rebuilt(format, out, model), logits, rtol=1e-3, atol=1e-3)
            continue
        with pytest.raises(DraftcacheError, match=re.escape(missed)) as refusal:
            export_cache(cache, out, format)
        assert not out.exists()
        assert re.findall(r"--format (\w+)(?= or|\.)", refusal.value.remedy) == right
        assert "`open_cache`" in refusal.value.remedy
    dflash = export_cache(cache, tmp_path / "two", "specforge", CacheExportOptions(layers=(1, 2)))
    assert "DFlash only" in dflash.caveats[0]
