"""`eval --cache`, against real decoding."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftcache.cache import open_cache
from draftcache.core.drafters import DRAFTERS
from draftcache.core.store import Store
from draftcache.train.run.folder import Run
from support import tiny
from support.commands import run, summary
from support.runs import cache_of

pytestmark = pytest.mark.usefixtures("no_plot")
NEW_TOKENS = 96
SMALL = ("--set", "num_hidden_layers=1", "--set", "block_size=4")


@pytest.fixture(scope="module")
def answered(tiny_verifier, tmp_path_factory):
    """Prompts, and a cache of transformers' own greedy answers to them."""
    folder, rows = tmp_path_factory.mktemp("answered"), []
    model = AutoModelForCausalLM.from_pretrained(tiny_verifier)
    render = AutoTokenizer.from_pretrained(tiny_verifier).apply_chat_template
    chats = [row | {"messages": row["messages"][1:2]} for row in tiny.conversations(3)]
    for chat in chats:
        prompt = render(chat["messages"], add_generation_prompt=True)["input_ids"]
        whole = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=NEW_TOKENS)
        mask = [place >= len(prompt) for place in range(whole.shape[1])]
        rows.append(
            {"id": chat["id"], "input_ids": whole[0].tolist(), "loss_mask": [*map(int, mask)]}
        )
    flags = ("--dtype", "float32", "--layers", "1,4,6")
    cache = cache_of(folder / "own", rows, tiny_verifier, *flags)
    return tiny.write_jsonl(folder / "prompts.jsonl", chats), cache


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_on_the_verifiers_own_answers_it_is_real_decoding(answered, drafter, tmp_path, monkeypatch):
    prompts, cache = answered
    flags = ("--drafter", drafter, "--layers", "1,6", *(() if drafter == "eagle3" else SMALL))
    run("train", cache, "--out", tmp_path / "run", "--max-steps", 25, "--held-out", 0, *flags)
    run("export", tmp_path / "run", "--format", "hf", "--out", tmp_path / "hf")
    decoded = summary(
        "eval", tmp_path / "run", "--prompts", prompts, "--max-new-tokens", NEW_TOKENS
    )
    assert decoded["acceptance_length"] > 1.2

    monkeypatch.delattr("draftcache.train.eval.pair.load_model")
    replayed = summary("eval", tmp_path / "hf", "--cache", cache)
    assert replayed["replay"] == {"samples": 3, "verifier_share": 1.0, "trained_on": False}
    for key in ("rounds", "prompts", "generated_tokens"):
        assert replayed[key] == decoded[key]
    # Only an answer's last round can differ, by drafting past its end.
    assert replayed["acceptance_length"] == pytest.approx(decoded["acceptance_length"], rel=0.03)
    said = run("eval", tmp_path / "run", "--cache", cache).stderr
    assert "an estimate of greedy decoding" in said
    assert "trained on these very samples" in said


@pytest.fixture(scope="module")
def trained(tiny_cache, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    run("train", tiny_cache, "--out", out, "--max-steps", 2, "--held-out", 0.2)
    return out


def test_of_its_own_cache_a_run_is_scored_on_what_it_held_out(trained, tiny_cache):
    found = summary("eval", trained, "--cache", tiny_cache)
    held_out = {each.id for each in Run(Store(trained)).held_out()}
    assert {each["conversation"] for each in found["conversations"]} == held_out
    assert 2 < len(held_out) < len(open_cache(tiny_cache))
    assert summary("eval", trained, "--cache", tiny_cache, "--limit", 2)["replay"]["samples"] == 2


def test_other_text_is_named_as_such(trained, tiny_cache):
    said = run("eval", trained, "--cache", tiny_cache).stderr
    assert "not its own greedy answers" in said
    assert "very samples" not in said


def test_a_missing_tap_is_named(trained, answered):
    assert "reads tap 2" in run("eval", trained, "--cache", answered[1], status=1).stderr


@pytest.mark.parametrize(
    "flags", [("--temperature", 1), ("--prompts", "p.jsonl"), ("--endpoint", "http://localhost:1")]
)
def test_options_that_need_decoding_are_refused(trained, tiny_cache, flags):
    assert flags[0] in run("eval", trained, "--cache", tiny_cache, *flags, status=2).stderr
