"""What `extract --ray` settles without Ray. tests/interop runs it on real clusters."""

import sys

import click
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from draftcache.cache.cluster.resources import Resources, plan_resources
from draftcache.cache.cluster.worker import _check_same_verifier
from draftcache.cache.format.records import SetAside
from draftcache.cache.options import ExtractOptions
from draftcache.cache.reader import open_cache
from draftcache.cache.writing.compute import FailureBudget, TooManyFailures
from draftcache.cli.flags import flags_of
from draftcache.core.errors import DraftcacheError
from support.commands import run

HEAD, EIGHT, FOUR = {"CPU": 4.0}, {"CPU": 96.0, "GPU": 8.0}, {"CPU": 16.0, "GPU": 4.0}


@pytest.mark.parametrize(
    ("nodes", "settings", "resources"),
    [
        ([HEAD, EIGHT, EIGHT], {}, Resources(workers=16, gpus=1, cpus=8, room=16)),
        ([EIGHT, FOUR], {}, Resources(12, 1, 4, 12)),
        ([EIGHT, FOUR], {"ray_gpus": 3}, Resources(3, 3, 16, 3)),
        ([EIGHT, FOUR], {"ray_gpus": 8}, Resources(1, 8, 64, 1)),
        ([EIGHT], {"ray_workers": 20}, Resources(20, 1, 8, 8)),
        (
            [EIGHT],
            {"engine": "vllm", "engine_args": {"tensor_parallel_size": 4}},
            Resources(2, 4, 32, 2),
        ),
        ([FOUR, FOUR], {"device": "cpu"}, Resources(2, 0, 16, 2)),
        ([{"CPU": 0.0}, HEAD, {"CPU": 9.0}], {}, Resources(3, 0, 4, 3)),
        ([HEAD, HEAD], {"ray_workers": 3}, Resources(3, 0, 2, 4)),
        ([HEAD], {"ray_workers": 6}, Resources(6, 0, 1, 4)),
    ],
)
def test_workers_fill_the_cluster(nodes, settings, resources):
    assert plan_resources(nodes, ExtractOptions(ray="auto", **settings)) == resources


@pytest.mark.parametrize(
    ("nodes", "settings"),
    [([FOUR, FOUR], {"ray_gpus": 8}), ([HEAD], {"device": "cuda"}), ([{"memory": 1e9}], {})],
)
def test_a_cluster_that_cannot_hold_one_worker_is_refused(nodes, settings):
    with pytest.raises(DraftcacheError, match="no room"):
        plan_resources(nodes, ExtractOptions(ray="auto", **settings))


@pytest.mark.parametrize(
    ("flags", "address"),
    [
        ([], None),
        (["--ray"], "auto"),
        (["--ray", "--codec", "q8"], "auto"),
        (["--ray", "head:6379"], "head:6379"),
    ],
)
def test_the_address_may_be_left_out(flags, address):
    given = []
    command = click.command("extract")(
        flags_of(ExtractOptions)(lambda options: given.append(options))
    )
    assert CliRunner().invoke(command, flags).exit_code == 0
    assert given[0].ray == address


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--ray"], 1, "ray extra"),
        (["--ray", "--device", "cuda:1"], 2, "hands out the GPUs itself"),
        (["--ray", "--device", "cpu", "--ray-gpus", 2], 2, "does nothing with --device cpu"),
        (["--ray-workers", 2], 2, "without --ray"),
    ],
)
def test_mistakes_are_explained(flags, status, words, tiny_prepared, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert words in run("extract", tiny_prepared, "--out", tmp_path, *flags, status=status).stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "words"),
    [({"weights": "other"}, "is not the model"), ({"model": "/no/such/model"}, "does not exist")],
)
def test_a_worker_refuses_another_model_at_the_same_path(change, words, tiny_cache):
    manifest = open_cache(tiny_cache).manifest
    _check_same_verifier(manifest, False)
    with pytest.raises(DraftcacheError, match=words):
        _check_same_verifier(
            replace(manifest, verifier=replace(manifest.verifier, **change)), False
        )


def test_shards_that_ran_side_by_side_share_one_failure_budget():
    budget = FailureBudget(20)
    failed = [SetAside(row, f"sample-{row}", "NaN") for row in range(3)]
    assert budget.tolerance >= len(failed)  # Each of the two was started with this.
    budget.charge(0, 10, failed)
    with pytest.raises(TooManyFailures, match="sample-2"):
        budget.charge(0, 10, failed)
