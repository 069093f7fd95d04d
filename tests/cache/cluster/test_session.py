"""A local Ray stays off the network or is refused. A stand-in loses each private switch in turn."""

import os
from types import SimpleNamespace

import pytest

from draftcache.cache.cluster.session import session
from draftcache.core import DraftcacheError


class StandInRay:
    __version__ = "9.0"

    def __init__(self):
        self.events = []
        self._private = SimpleNamespace(
            ray_constants=SimpleNamespace(ENABLE_RAY_CLUSTER=True),
            services=SimpleNamespace(start_api_server=lambda: self.events.append("api server")),
            utils=SimpleNamespace(read_ray_address=lambda: None),
        )
        self.util = SimpleNamespace(get_node_ip_address=self.address)

    def address(self):
        return "192.0.2.1" if self._private.ray_constants.ENABLE_RAY_CLUSTER else "127.0.0.1"

    def is_initialized(self):
        return False

    def init(self, address, **_):
        self.events.append((self.address(), os.environ["RAY_USAGE_STATS_ENABLED"]))
        self._private.services.start_api_server()

    def shutdown(self):
        self.events.append("shutdown")


@pytest.fixture
def ray(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    return StandInRay()


def test_the_switches_hold_while_it_starts_and_are_then_put_back(ray):
    before = dict(os.environ)
    with session(ray, "auto"):
        assert ray.events == [("127.0.0.1", "0")]
    assert dict(os.environ) == before
    ray.init("local")
    assert ray.events[-2:] == [("192.0.2.1", "1"), "api server"]


@pytest.mark.parametrize(
    ("lose", "words"),
    [
        (lambda ray: delattr(ray._private, "ray_constants"), "no ray_constants"),
        (lambda ray: delattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER"), "ENABLE_RAY"),
        (lambda ray: delattr(ray._private.services, "start_api_server"), "start_api_server"),
        (lambda ray: setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1"), "ignores"),
        (lambda ray: delattr(ray._private, "utils"), "whether a cluster is running"),
    ],
)
def test_a_ray_that_has_lost_a_switch_is_never_started(ray, lose, words):
    lose(ray)
    with pytest.raises(DraftcacheError, match=words), session(ray, "auto"):
        pass
    assert set(ray.events) <= {"shutdown"}


def test_a_ray_that_goes_round_the_switch_is_stopped_before_any_work(ray):
    ray.init = lambda *_, **__: None
    with pytest.raises(DraftcacheError, match="API server in another way"), session(ray, "local"):
        pytest.fail("it was used")
    assert ray.events == ["shutdown"]
