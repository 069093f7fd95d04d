"""Which settings a run takes: from its options, from its caches, or from the run it resumes."""

import json
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from draftcache.core import DraftcacheError
from draftcache.core.store import Store
from draftcache.train import TrainOptions, inspect_run, train
from draftcache.train.added_fields import WhenAbsent, absent_values
from draftcache.train.data import Corpus
from draftcache.train.drafters import drafter_class
from draftcache.train.drafters.eagle3 import Eagle3, Eagle3Config
from draftcache.train.held_out.split import Split
from draftcache.train.options import Hyperparameters
from draftcache.train.run.folder import Run
from support import tiny
from support.commands import run, summary
from support.runs import cache_of, command_of, rewind, tensor_file, weights

RELEASED = sorted(Path(__file__).parents[1].glob("released/version*/runs/*/manifest.json"))
SPLIT = "draftcache.train.work.split_by_share"
BRIEF = ("--max-steps", 2, "--save-every", 1, "--batch-tokens", 200)
SMALL_DFLASH = ("--set", "num_hidden_layers=1", "--set", "block_size=3")


def assert_ends_as_the_release_did(name):
    found = load_file(tensor_file(f"runs/{name}", 8, "weights"))
    assert_close(found, load_file(f"runs/{name}.expected.safetensors"), atol=1e-4, rtol=0)


def test_every_field_that_a_release_did_not_store_says_what_its_absence_means():
    assert RELEASED
    for path in RELEASED:
        stored = json.loads(path.read_text())
        config_class = drafter_class(stored["drafter"]).config_class
        for kind, key in ((config_class, "config"), (Hyperparameters, "recipe")):
            undeclared = {*kind.__struct_fields__} - {*stored[key], *absent_values(kind)}
            assert not undeclared, f"Annotate these fields of {kind.__name__} with WhenAbsent."


@pytest.mark.usefixtures("version1")
def test_an_added_field_means_in_old_runs_what_was_done_before_it(monkeypatch):
    class LaterConfig(Eagle3Config, frozen=True, kw_only=True):
        loss_scale: Annotated[float, WhenAbsent(1.0)] = 0.0

    class LaterHyperparameters(Hyperparameters, frozen=True, kw_only=True):
        warm_up: Annotated[float, WhenAbsent(0.03)] = 0.5

    def scaled_loss(self, batch, teacher, loss=Eagle3.loss):
        score = loss(self, batch, teacher)
        return score._replace(loss=score.loss * self.config.loss_scale)

    monkeypatch.setattr(Eagle3, "config_class", LaterConfig)
    monkeypatch.setattr(Eagle3, "loss", scaled_loss)
    for module in ("plan", "run.manifest"):
        monkeypatch.setattr(f"draftcache.train.{module}.Hyperparameters", LaterHyperparameters)

    run(*command_of("exports/hf"))
    run("eval", "runs/eagle3", "--model", "verifier", "--max-new-tokens", 3, "--limit", 1)
    assert summary(*command_of("runs/eagle3"))["resumed_from"] == 4
    assert_ends_as_the_release_did("eagle3")
    assert inspect_run("runs/eagle3").recipe.warm_up == 0.03
    for name, flags, scale in (("new", (), 0.0), ("tuned", ("--init", "exports/hf"), 1.0)):
        run("train", "caches/raw", "--out", name, "--max-steps", 1, *flags)
        report = inspect_run(name)
        assert (report.config["loss_scale"], report.recipe.warm_up) == (scale, 0.5)


@pytest.mark.usefixtures("version1")
def test_an_added_field_that_says_nothing_of_old_runs_never_takes_its_default(monkeypatch):
    class LaterConfig(Eagle3Config, frozen=True, kw_only=True):
        dropout: float = 0.1

    monkeypatch.setattr(Eagle3, "config_class", LaterConfig)
    assert "dropout" in run(*command_of("runs/eagle3"), status=1).stderr


@pytest.mark.usefixtures("version1")
@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_an_old_run_resumes_with_no_option_and_under_another_split(name, monkeypatch):
    monkeypatch.setattr(SPLIT, lambda *_: Split(np.arange(1), np.arange(1), np.arange(0)))
    assert summary("train", "caches/raw", "--out", f"runs/{name}")["resumed_from"] == 4
    assert_ends_as_the_release_did(name)


def test_a_run_keeps_its_split_whatever_a_later_one_would_be(tiny_cache, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SPLIT, lambda *_: Split(np.array([39, 37, 38]), np.arange(3), np.arange(2)))
        first = summary("train", tiny_cache, "--out", tmp_path, *BRIEF)
    expected = weights(tmp_path)
    rewind(tmp_path)
    again = summary("train", tiny_cache, "--out", tmp_path, *BRIEF, "--overwrite")
    assert (again["resumed_from"], again["held_out"]) == (1, first["held_out"])
    assert_close(weights(tmp_path), expected, atol=0, rtol=0)


def test_only_given_options_are_compared_and_overwrite_means_the_defaults(tiny_cache, tmp_path):
    command = ("train", tiny_cache, "--out", tmp_path, *BRIEF)
    own = ("--seed", 3, "--loss", "lk", "--accumulate", 2, "--set", "unroll_steps=2")
    run(*command, *own, "--layers", "2,5", "--train-head")
    assert summary(*command)["resumed_from"] == 2
    for flags, words in (
        (("--seed", 0), "--seed was 3, and is now 0."),
        (("--loss", "kl"), '--loss was "lk", and is now "kl".'),
        (("--accumulate", 1), "--accumulate times the ranks was 2, and is now 1."),
        (("--set", "unroll_steps=3"), "config.unroll_steps was 2, and is now 3."),
        (("--layers", "2,4"), "config.taps was [2, 5], and is now [2, 4]."),
        (("--drafter", "dflash"), 'drafter was "eagle3", and is now "dflash";'),
    ):
        assert f"other inputs: {words}" in run(*command, *flags, status=1).stderr
    for options in (
        TrainOptions(train_head=False),
        msgspec.structs.replace(TrainOptions(), seed=1),
    ):
        with pytest.raises(DraftcacheError, match="other inputs"):
            train(tiny_cache, tmp_path, options)
    assert train(tiny_cache, tmp_path, TrainOptions(epochs=None)).resumed_from == 2

    assert summary(*command, "--overwrite")["resumed_from"] == 0
    report = inspect_run(tmp_path)
    assert (report.recipe.seed, report.recipe.loss, report.recipe.train_head) == (0, "kl", False)
    assert (report.config["unroll_steps"], report.config["taps"]) == (3, [2, 4, 5])
    assert summary(*command, "--overwrite")["resumed_from"] == 2


def test_a_tuned_run_resumes_without_its_init_once_it_has_a_checkpoint(tiny_cache, tmp_path):
    run("train", tiny_cache, "--out", tmp_path / "first", *BRIEF, "--draft-vocab", 50)
    command = ("train", tiny_cache, "--out", tmp_path / "tuned", *BRIEF)
    run(*command, "--init", tmp_path / "first")
    expected = weights(tmp_path / "tuned")
    rewind(tmp_path / "tuned")
    assert summary(*command)["resumed_from"] == 1
    assert_close(weights(tmp_path / "tuned"), expected, atol=0, rtol=0)
    rewind(tmp_path / "tuned")
    rewind(tmp_path / "tuned")
    assert "Give the same --init" in run(*command, status=1).stderr


def test_the_drafter_and_its_taps_are_those_that_the_cache_was_made_for(tiny_verifier, tmp_path):
    flags = ("--drafter", "dflash", "--drafter", "eagle3")
    both = cache_of(tmp_path / "both", tiny.conversations(4), tiny_verifier, *flags)
    plain = cache_of(tmp_path / "plain", tiny.conversations(4, seed=1), tiny_verifier)

    def trained(*arguments):
        run("train", *arguments, "--out", tmp_path / "run", "--max-steps", 1, "--overwrite")
        report = inspect_run(tmp_path / "run")
        return report.drafter, report.config["taps"]

    assert trained(both, *SMALL_DFLASH) == ("dflash", [2, 3, 4, 5, 6])
    assert trained(both, "--drafter", "eagle3") == ("eagle3", [2, 4, 5])
    refusal = run("train", both, plain, "--out", tmp_path / "mixed", status=2).stderr
    assert "Choose one with --drafter" in refusal
    assert trained(both, plain, "--drafter", "eagle3") == ("eagle3", [2, 4, 5])


@pytest.mark.usefixtures("version1")
def test_a_version1_cache_gives_eagle3():
    assert summary("train", "caches/raw", "--out", "new", "--max-steps", 1)["drafter"] == "eagle3"


def test_caches_need_one_template_unless_a_run_was_begun_on_them(
    tiny_cache, tiny_verifier, tmp_path, monkeypatch
):
    (tmp_path / "moody.jinja").write_text("{{ mood }}" + tiny.CHATML)

    def moody(mood):
        flags = ("--chat-template", tmp_path / "moody.jinja", "--template-arg", f"mood={mood}")
        return cache_of(tmp_path / mood, tiny.conversations(3), tiny_verifier, prepare=flags)

    calm, cross = moody("calm"), moody("cross")
    mixed = ("train", tiny_cache, calm, "--out", tmp_path / "mixed", *BRIEF)
    assert "different chat templates" in run(*mixed, status=1).stderr
    assert not (tmp_path / "mixed").exists()
    with monkeypatch.context() as patch:  # As the first release did.
        patch.setattr(Corpus, "check_one_template", lambda _: None)
        run(*mixed)
    rewind(tmp_path / "mixed")
    assert summary(*mixed)["resumed_from"] == 1

    base_model = tiny.save_verifier(tmp_path / "base")
    (base_model / "chat_template.jinja").unlink()
    rows = [{"input_ids": [5, 6, 7, n], "loss_mask": [0, 1, 1, 1]} for n in range(10, 14)]
    tokenised = cache_of(tmp_path / "tokenised", rows, base_model)
    run("train", tokenised, calm, cross, "--out", tmp_path / "alike", *BRIEF)
    assert Run(Store(tmp_path / "alike")).manifest.template.arguments == {"mood": "calm"}


@pytest.mark.usefixtures("version1")
def test_overwrite_spares_a_released_run_of_the_same_command(monkeypatch):
    monkeypatch.setattr("draftcache.train.drafters.config._attention_shape", lambda *_: (1, 1, 32))
    command = (*command_of("runs/eagle3"), "--overwrite")
    assert summary(*command, "--dry-run", "--ranks", 4)["resumed_from"] == 4
    assert summary(*command, "--dry-run", "--set", "head_dim=32")["resumed_from"] == 0
    assert summary(*command)["resumed_from"] == 4
    assert_ends_as_the_release_did("eagle3")
