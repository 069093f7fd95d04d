import pytest

from draftcache.cache import ExtractOptions, extract
from support.caches import CODECS, FakeEngine


@pytest.fixture
def fake_engine(monkeypatch):
    return FakeEngine().install(monkeypatch)


@pytest.fixture(scope="session")
def fake_caches(tmp_path_factory, tiny_prepared):
    """By codec: the fake engine's states for `tiny_prepared`, with --shard-tokens 500."""
    folders = {codec: tmp_path_factory.mktemp(codec) for codec in CODECS}
    with pytest.MonkeyPatch.context() as monkeypatch:
        FakeEngine().install(monkeypatch)
        for codec, folder in folders.items():
            extract(tiny_prepared, folder, ExtractOptions(codec=codec, shard_tokens=500))
    return folders
