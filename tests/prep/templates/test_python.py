"""Models whose tokenizer renders conversations in Python, at every stage that builds a prompt."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from draftcache.prep.prepared.format import open_prepared
from draftcache.verifier.files import ModelFiles
from draftcache.verifier.tokenizer import rendering_code
from support import tiny
from support.commands import run, summary
from support.masks import runs
from support.server_prompts import TOOLS

HERE, TRUST, MODULE = Path(__file__).parent, "--trust-remote-code", "tokenization_plain.py"
CHAT = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At two."}]
PROMPT = "<|im_start|>user\nWhen?<|im_end|><|im_start|>assistant\n"
SHOUTING = "{{ listing | upper }}" + (HERE / "python_override/chat_template.jinja").read_text()


def copy_of(name, tmp_path):
    return Path(shutil.copytree(HERE / name, tmp_path / "model"))


def verifier_with(name, tmp_path):
    """With a config, transformers would load a class of its own, and say nothing."""
    model = tmp_path / "model"
    tiny.save_verifier(model)
    (model / "chat_template.jinja").unlink()
    shutil.copytree(HERE / name, model, dirs_exist_ok=True, ignore=lambda *_: ["tokenizer.json"])
    return model


def preparing(model, rows, *flags):
    source = tiny.write_jsonl(model.parent / "rows.jsonl", rows)
    return "prepare", source, "--model", model, "--out", model.parent / "prepared", *flags


def shown(model, rows, *flags):
    run(*preparing(model, rows, TRUST, *flags))
    sample = open_prepared(model.parent / "prepared").sample(0)
    decode = AutoTokenizer.from_pretrained(model, trust_remote_code=True).decode
    ((start, stop),) = runs(sample["loss_mask"])
    return decode(sample["input_ids"][:start]), decode(sample["input_ids"][start:stop])


@pytest.mark.parametrize(
    ("name", "start"), [("python_override", "tide()"), ("python_renderer", "")]
)
def test_the_code_builds_the_prompt(tmp_path, name, start):
    found = shown(verifier_with(name, tmp_path), [{"messages": CHAT, "tools": TOOLS}])
    assert found == (start + PROMPT, "At two.<|im_end|>")


@pytest.mark.parametrize("make", [copy_of, verifier_with])
@pytest.mark.parametrize("name", ["python_override", "python_renderer"])
def test_untrusted_code_is_refused_and_never_run(tmp_path, name, make):
    model = make(name, tmp_path)
    with (model / MODULE).open("a") as file:
        file.write(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert TRUST in run(*preparing(model, [{"messages": CHAT}]), status=1).stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "start"), [("python_override", "TIDE()tide()"), ("python_renderer", "[{")]
)
def test_a_given_template_goes_through_code_that_runs_one(tmp_path, name, start):
    (tmp_path / "given.jinja").write_text(SHOUTING)
    rows, flags = (
        [{"messages": CHAT, "tools": TOOLS}],
        ("--chat-template", tmp_path / "given.jinja"),
    )
    assert shown(verifier_with(name, tmp_path), rows, *flags)[0].startswith(start)


UNUSUAL = """
from transformers import PreTrainedTokenizerFast
from .chat_format import header

class CodeRendered(PreTrainedTokenizerFast):
    def apply_chat_template(self, messages, add_generation_prompt=False, mood="calm"):
        messages.insert(0, {"role": "system", "content": mood})
        text = "".join(header(m.pop("role")) + m["content"] + "<|im_end|>" for m in messages)
        text += header("assistant") * add_generation_prompt
        return self.encode(text, add_special_tokens=False)
"""


def test_code_may_edit_its_messages_give_ids_and_take_arguments(tmp_path):
    model = verifier_with("python_renderer", tmp_path)
    (model / MODULE).write_text(UNUSUAL)
    (model / "chat_format.py").write_text('def header(role):\n    return f"<|im_start|>{role}\\n"')
    assert "def header" in rendering_code(ModelFiles(str(model)))
    rows = [{"messages": CHAT, "chat_template_kwargs": {"mood": "wry"}}]
    refused = run(*preparing(model, rows, TRUST, "--template-arg", "mod=dry"), status=2)
    assert "never reads mod" in refused.stderr
    found = shown(model, rows, "--template-arg", "mood=dry")
    assert found == ("<|im_start|>system\nwry<|im_end|>" + PROMPT, "At two.<|im_end|>")


def test_ids_that_hold_more_than_the_text_are_what_counts(tmp_path):
    model = verifier_with("python_renderer", tmp_path)
    code = (model / MODULE).read_text()
    (model / MODULE).write_text(code.replace("self.encode(text", 'self.encode("<|im_end|>" + text'))
    assert shown(model, [{"messages": CHAT}]) == ("<|im_end|>" + PROMPT, "At two.<|im_end|>")


def test_changed_code_is_another_template(tmp_path):
    model = verifier_with("python_renderer", tmp_path)
    command = preparing(model, [{"messages": CHAT}], TRUST)
    run(*command)
    (model / MODULE).write_text((model / MODULE).read_text().replace("assistant\\n", "assistant:"))
    assert "template.code has changed" in run(*command, status=1).stderr
    extract = ("extract", tmp_path / "prepared", "--out", tmp_path / "cache", TRUST)
    assert "another chat template" in run(*extract, status=1).stderr


def test_data_that_the_release_rendered_with_the_jinja_alone_is_still_extracted(tmp_path):
    released, model = HERE.parents[1] / "released/version1", tmp_path / "model"
    shutil.copytree(released / "verifier", model)
    shutil.copy(HERE / "python_override" / MODULE, model)
    settings = json.loads((model / "tokenizer_config.json").read_text())
    settings["auto_map"] = {"AutoTokenizer": [None, "tokenization_plain.CodeRendered"]}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    run("extract", released / "prepared", "--model", model, "--out", tmp_path / "cache")


@pytest.mark.parametrize("name", ["python_override", "python_renderer"])
def test_every_later_stage_builds_its_prompts_with_the_code(tmp_path, name):
    model, cache, trained = verifier_with(name, tmp_path), tmp_path / "cache", tmp_path / "run"
    run(*preparing(model, tiny.conversations(12), TRUST))
    assert "assistant" in run("inspect", tmp_path / "prepared", "--sample", 0).stdout
    run("extract", tmp_path / "prepared", "--out", cache, TRUST)
    run("train", cache, "--out", trained, "--epochs", 1)
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"messages": CHAT[:1], "tools": TOOLS}])
    evaluate = ("eval", trained, "--prompts", prompts, "--max-new-tokens", 6)
    regenerate = ("regenerate", prompts, "--model", model, "--max-new-tokens", 6)
    regenerate += ("--out", tmp_path / "answers.jsonl")
    for command in evaluate, regenerate:
        assert TRUST in run(*command, status=1).stderr
    assert summary(*evaluate, TRUST)["prompts"] == 1
    assert summary(*regenerate, TRUST)["kept"] == 1
