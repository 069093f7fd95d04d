"""Real SGLang, on a CPU. `make test-sglang` builds its environment, and runs these with no network
but loopback, because one of its ports listens on every interface."""

import socket

import pytest

from support.environments import SGLANG_PYTHON


@pytest.fixture(scope="session", autouse=True)
def sglang(tmp_path_factory):
    if not SGLANG_PYTHON.exists() or [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("Run these with `make test-sglang`")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGLANG_CACHE_DIR", str(tmp_path_factory.mktemp("sglang")))
        patch.setenv("TORCHDYNAMO_DISABLE", "1")
        yield
