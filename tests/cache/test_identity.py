"""A cache is known by what it holds, and is made only for the model that its data suits."""

import json
import shutil
from functools import partial

import pyarrow.parquet as pq
import pytest
import torch
from huggingface_hub import snapshot_download

from draftcache.cache import ExtractOptions, RecodeOptions, extract, open_cache, recode
from support import tiny
from support.caches import files_of, prepare_tokens
from support.commands import run, summary
from support.corpora import SMOLLM
from support.runs import rewind, weights

TRAIN = (
    "--max-steps",
    4,
    "--save-every",
    2,
    "--batch-tokens",
    200,
    "--set",
    "intermediate_size=16",
)


def cut_short(folder):
    """Leave a run as a kill after its second step would. Returns the weights that it came to."""
    last = weights(folder)
    rewind(folder)
    return last


@pytest.mark.parametrize("change", ["moved", "repaired", "lossless"])
def test_a_run_resumes_on_the_same_samples_in_other_bytes(
    change, tiny_prepared, tiny_cache, tmp_path
):
    run("train", tiny_cache, "--out", tmp_path / "run", *TRAIN)
    expected, cache = cut_short(tmp_path / "run"), tmp_path / "cache"
    if change == "lossless":
        recode(tiny_cache, cache, RecodeOptions(codec="lossless"))
    else:
        shutil.copytree(tiny_cache, cache)
    if change == "repaired":
        min(cache.glob("shards/*.safetensors")).unlink()
        options = ExtractOptions(dtype="float32", shard_tokens=1000, batch_tokens=17)
        assert extract(tiny_prepared, cache, options).shards_written == 1
    assert (files_of(cache / "shards") == files_of(tiny_cache / "shards")) == (change == "moved")

    assert summary("train", cache, "--out", tmp_path / "run", *TRAIN)["resumed_from"] == 2
    rounding = 2e-3 if change == "repaired" else 0
    torch.testing.assert_close(cut_short(tmp_path / "run"), expected, rtol=0, atol=rounding)


def test_a_run_does_not_resume_on_states_that_lost_something(tiny_cache, tmp_path):
    run("train", tiny_cache, "--out", tmp_path / "run", *TRAIN)
    recode(tiny_cache, tmp_path / "q8", RecodeOptions(codec="q8"))
    refusal = run("train", tmp_path / "q8", "--out", tmp_path / "run", *TRAIN, status=1)
    assert "caches has changed" in refusal.stderr


def test_the_fingerprint_follows_the_content_alone(tiny_verifier, fake_engine, tmp_path):
    def fingerprint(sequences=([5, 6, 7], [5, 6, 9], [8, 9]), model=tiny_verifier, **options):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        extract(prepare_tokens(folder, model, sequences), folder / "c", ExtractOptions(**options))
        return open_cache(folder / "c").fingerprint

    same = {fingerprint(), fingerprint(shard_tokens=3), fingerprint(codec="lossless")}
    assert len(same) == 1
    others = [
        fingerprint(([5, 6, 7], [5, 6, 9], [8, 11])),
        fingerprint(([5, 6, 9], [5, 6, 7], [8, 9])),
        fingerprint(model=tiny.save_verifier(tmp_path / "other", seed=1)),
        fingerprint(layers=(1, 2, 3)),
        fingerprint(dtype="float16"),
        fingerprint(codec="q8"),
    ]
    assert len(same | {*others}) == 1 + len(others)


def test_another_parquet_writer_orphans_no_cache(
    tiny_chats, tiny_verifier, tiny_prepared, fake_caches, fake_engine, tmp_path, monkeypatch
):
    monkeypatch.setattr(pq, "write_table", partial(pq.write_table, use_dictionary=False))
    run("prepare", tiny_chats, "--model", tiny_verifier, "--out", tmp_path, "--workers", 1)
    assert (
        files_of(tmp_path)["train-00000.parquet"] != files_of(tiny_prepared)["train-00000.parquet"]
    )
    again = summary("extract", tmp_path, "--out", fake_caches["raw"], "--shard-tokens", 500)
    assert (again["finished"], again["shards_written"]) == (True, 0)


def test_caches_from_a_hub_id_and_from_its_folder_are_trained_on_together(tmp_path):
    wanted = ["*config.json", "model.safetensors", "tokenizer.json", "special_tokens_map.json"]
    models = {"id": SMOLLM, "folder": snapshot_download(SMOLLM, allow_patterns=wanted)}
    for number, (name, model) in enumerate(models.items()):
        prepared = prepare_tokens(tmp_path / name, model, [[1, 3, 5, 7 + number, 9, 11]])
        extract(prepared, tmp_path / name / "cache", ExtractOptions(layers=(2,)))
    caches = [tmp_path / name / "cache" for name in models]
    flags = ("--max-steps", 1, "--held-out", 0, "--draft-vocab", 8, "--set", "intermediate_size=8")
    assert summary("train", *caches, "--out", tmp_path / "run", *flags)["train_samples"] == 2


def with_another_added_token(folder):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(folder)


def with_vocab_json_alone(folder, swap=True):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    vocabulary = model["vocab"]
    if swap:
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in model["merges"]))
    config = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|im_end|>"}
    config["extra_special_tokens"] = ["<|im_start|>"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def with_fewer_merges(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    del tokenizer["model"]["merges"][-1]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def with_another_template(folder):
    (folder / "chat_template.jinja").write_text(tiny.CHATML.replace("}}\n{{", "}}: {{"))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (with_another_added_token, "differ in their added tokens"),
        (with_vocab_json_alone, "differ in their vocabulary"),
        (with_fewer_merges, "differ in their merges"),
        (with_another_template, "another chat template"),
    ],
)
def test_a_model_that_would_read_the_data_otherwise_is_refused_before_any_work(
    change, said, tiny_prepared, tiny_verifier, fake_engine, tmp_path
):
    change(model := shutil.copytree(tiny_verifier, tmp_path / "model"))
    refusal = run("extract", tiny_prepared, "--out", tmp_path / "cache", "--model", model, status=1)
    assert said in refusal.stderr
    assert (fake_engine.loads, (tmp_path / "cache").exists()) == (0, False)


def test_the_same_tokenizer_in_another_form_is_accepted(
    tiny_prepared, tiny_verifier, fake_engine, tmp_path
):
    with_vocab_json_alone(model := shutil.copytree(tiny_verifier, tmp_path / "model"), swap=False)
    assert summary("extract", tiny_prepared, "--out", tmp_path / "c", "--model", model)["finished"]


def test_a_template_that_prepare_was_given_stands(tiny_chats, tiny_verifier, fake_engine, tmp_path):
    with_another_template(model := shutil.copytree(tiny_verifier, tmp_path / "model"))
    own = ("--chat-template", tiny_verifier / "chat_template.jinja", "--workers", 1)
    run("prepare", tiny_chats, "--model", tiny_verifier, "--out", tmp_path / "prepared", *own)
    run("extract", tmp_path / "prepared", "--out", tmp_path / "cache", "--model", model)
    assert open_cache(tmp_path / "cache").manifest.template.text == tiny.CHATML


def test_a_cache_for_two_drafters_has_the_taps_of_both(tiny_prepared, fake_engine, tmp_path):
    run("extract", tiny_prepared, "--out", tmp_path, "--drafter", "dflash", "--drafter", "eagle3")
    report = summary("inspect", tmp_path)
    assert report["layers"] == [2, 3, 4, 5, 6]
    assert [*report["drafters"].items()] == [("dflash", [2, 3, 4, 5, 6]), ("eagle3", [2, 4, 5])]


def test_the_taps_of_two_drafters_are_joined_where_neither_has_the_others(tiny_prepared, tmp_path):
    deep = tiny.save_verifier(tmp_path / "deep", num_hidden_layers=36, intermediate_size=8)
    both = ("--drafter", "eagle3", "--drafter", "dflash", "--model", deep, "--dry-run")
    planned = summary("extract", tiny_prepared, "--out", tmp_path / "cache", *both)
    assert planned["layers"] == [2, 10, 18, 26, 33, 34]


def test_a_dry_run_needs_no_weights(tiny_prepared, tiny_verifier, tmp_path):
    model = shutil.copytree(tiny_verifier, tmp_path / "model")
    (model / "model.safetensors").unlink()
    command = ("extract", tiny_prepared, "--out", tmp_path / "cache", "--dry-run")
    assert (
        summary(*command, "--model", model)["estimated_bytes"]
        == summary(*command)["estimated_bytes"]
    )
