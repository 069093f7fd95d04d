"""A proxy setting that the HTTP libraries can't use. All addresses are the test's own server."""

import os
import sys

import huggingface_hub
import pytest
from huggingface_hub import constants

from support.chat_server import ChatServer
from support.commands import run
from support.rows import write


@pytest.fixture(params=[("socks5", "pip install socksio"), ("socks", "can't be used")])
def proxied(request, monkeypatch, tmp_path):
    scheme, words = request.param
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.chdir(tmp_path)
    with ChatServer() as server:
        monkeypatch.setenv("ALL_PROXY", server.url.replace("http", scheme, 1))
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        huggingface_hub.close_session()  # It read the environment when it was opened.
        yield server.url, words
        huggingface_hub.close_session()


@pytest.mark.parametrize(
    "command",
    [
        "regenerate draftcache:sample --model m --endpoint URL --out a.jsonl",
        "reproduce recipe.toml --out a.jsonl",
        "select some/data --out a.jsonl",
        "prepare draftcache:sample --model some/model --out prepared",
    ],
)
def test_an_unusable_proxy_is_named(command, proxied, monkeypatch, tmp_path):
    url, words = proxied
    monkeypatch.setattr("draftcache.core.endpoint._is_loopback", lambda host: False)
    write(
        tmp_path / "recipe.toml",
        'version = 1\nsources = [{dataset = "draftcache:sample"}]\n'
        f'mapping = {{location = "{url}/m.bin", sha256 = "{"0" * 64}"}}\n',
    )
    assert words in run(*command.replace("URL", url).split(), status=1).stderr


def test_a_server_on_this_machine_needs_no_proxy(proxied):
    flags = "--model", "m", "--endpoint", proxied[0], "--limit", 1, "--out", "a.jsonl"
    run("regenerate", "draftcache:sample", *flags)
