"""One tiny pipeline that all tests share. Copy an output before changing it."""

import pytest

from . import tiny
from .commands import run


@pytest.fixture(scope="session")
def tiny_verifier(tmp_path_factory):
    return tiny.save_verifier(tmp_path_factory.mktemp("verifier"))


@pytest.fixture(scope="session")
def tiny_chats(tmp_path_factory):
    return tiny.write_jsonl(
        tmp_path_factory.mktemp("chats") / "chats.jsonl", tiny.conversations(40)
    )


@pytest.fixture(scope="session")
def tiny_prepared(tmp_path_factory, tiny_verifier, tiny_chats):
    out = tmp_path_factory.mktemp("prepared")
    run("prepare", tiny_chats, "--model", tiny_verifier, "--out", out, "--workers", 1)
    return out


@pytest.fixture(scope="session")
def tiny_cache(tmp_path_factory, tiny_prepared):
    """Taps 2, 4 and 5, stored in float32 across several shards."""
    out = tmp_path_factory.mktemp("cache")
    run("extract", tiny_prepared, "--out", out, "--dtype", "float32", "--shard-tokens", 1000)
    return out
