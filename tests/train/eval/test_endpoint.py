"""`eval --endpoint` against a mocked transport. tests/interop has the real servers."""

import json

import httpx
import pytest

from support import tiny
from support.commands import run, summary
from support.pretend_server import Pretend


@pytest.fixture
def server(tiny_verifier, monkeypatch):
    return Pretend(tiny_verifier).install(monkeypatch)


@pytest.fixture
def flags(tmp_path):
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", [{"prompt": "tea"}, {"prompt": "bird"}])
    return "--endpoint", "http://127.0.0.1:1/v1", "--prompts", prompts


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_the_servers_counts_are_reported(server, flags, kind):
    server.kind = kind
    found = summary("eval", *flags)
    assert (
        found["acceptance_length"] == found["served"]["acceptance_length"] == pytest.approx(5 / 3)
    )
    assert found["acceptance_by_position"] == pytest.approx([1 / 3, 1 / 3])
    assert (found["rounds"], found["generated_tokens"], found["matches_verifier"]) == (6, 12, None)


def test_with_a_drafter_both_are_given_for_the_same_prompts(server, flags, tiny_cache, tmp_path):
    run("train", tiny_cache, "--out", tmp_path / "run", "--max-steps", 1)
    result = run("eval", tmp_path / "run", *flags[:2], "--max-new-tokens", 6, "--json")
    found = json.loads(result.stdout)
    assert found["matches_verifier"] is True
    assert found["prompts"] == found["served"]["prompts"] == len(server.asked) - 1  # A warm-up.
    assert "The server drafts 2 tokens a round, and this 3" in result.stderr
    assert "The server has" not in result.stderr
    assert "Acceptance length in the server: 1.67" in result.stderr


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_server_that_is_not_speculating_is_named(server, flags, kind):
    server.kind, server.speculates = kind, False
    assert "is not speculating" in run("eval", *flags, status=1).stderr
    assert len(server.asked) <= 2


def test_other_traffic_is_named(server, flags):
    server.strangers = 1
    assert "Other traffic" in run("eval", *flags, status=1).stderr


@pytest.mark.parametrize(
    ("response", "said"),
    [
        (httpx.Response(200, text="<html>"), "not vLLM's or SGLang's"),
        (httpx.Response(200, json={"data": [{"id": "a", "owned_by": "b"}]}), "neither vLLM nor"),
        (httpx.Response(401, json={"error": "Unauthorized"}), "OPENAI_API_KEY"),
        (httpx.Response(404), "Check that --endpoint"),
    ],
)
def test_anything_else_at_that_address_is_explained(server, flags, response, said):
    server.answer = lambda _: response
    assert said in run("eval", *flags, status=1).stderr


def test_a_server_alone_needs_prompts_and_takes_no_drafters_options(server, flags):
    assert "--prompts" in run("eval", *flags[:2], status=2).stderr
    assert "no effect on a server" in run("eval", *flags, "--draft-tokens", 2, status=2).stderr
