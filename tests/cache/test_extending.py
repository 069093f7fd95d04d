"""An engine, a codec and a cache format each need one row of one table, and nothing else."""

import json

import msgspec
import pytest
import torch

from draftcache import cache as api
from draftcache.cache.codecs import CODECS, CodecEntry
from draftcache.cache.codecs.sizes import Size
from draftcache.cache.engines import ENGINES, EngineEntry
from draftcache.cache.exports import CACHE_FORMATS
from support import tiny
from support.caches import files_of, states_of
from support.commands import run, summary


@pytest.fixture(autouse=True)
def _rows(monkeypatch):
    run("--help")  # The commands may have been loaded before the rows were added.
    codec = CodecEntry("support.toy_cache:ToyCodec", lambda s: Size(s.slots * s.hidden), noise=0.06)
    monkeypatch.setitem(ENGINES, "toy", EngineEntry("support.toy_cache:ToyEngine"))
    monkeypatch.setitem(CODECS, "toy", codec)
    monkeypatch.setitem(CACHE_FORMATS, "toy", "support.toy_cache:ToyFormat")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, tiny_verifier):
    folder = tmp_path_factory.mktemp("few")
    source = tiny.write_jsonl(folder / "chats.jsonl", tiny.conversations(6))
    run("prepare", source, "--model", tiny_verifier, "--out", folder / "prepared", "--workers", 1)
    return folder / "prepared"


class Python:
    def extract(self, prepared, out, **options):
        return msgspec.to_builtins(api.extract(prepared, out, api.ExtractOptions(**options)))

    def recode(self, cache, out, codec):
        api.recode(cache, out, api.RecodeOptions(codec=codec))

    def export(self, cache, out, format):
        return msgspec.to_builtins(api.export_cache(cache, out, format))

    def reports(self, cache, export):
        return map(
            msgspec.to_builtins, (api.inspect_cache(cache), api.inspect_cache_export(export))
        )

    def damage(self, cache, export):
        return api.verify_cache(cache, deep=True).damage + api.verify_cache_export(export)


class CommandLine:
    def extract(self, prepared, out, dry_run=False, **options):
        flags = [f"--{name}={value}" for name, value in options.items()]
        return summary("extract", prepared, "--out", out, *flags, *["--dry-run"] * dry_run)

    def recode(self, cache, out, codec):
        run("recode", cache, "--out", out, "--codec", codec)

    def export(self, cache, out, format):
        return summary("export", cache, "--out", out, "--format", format)

    def reports(self, cache, export):
        assert "by the toy engine" in run("inspect", cache).stdout
        assert "exported for toy" in run("inspect", export).stdout
        return summary("inspect", cache), summary("inspect", export)

    def damage(self, cache, export):
        return summary("verify", cache, "--deep")["damage"] + summary("verify", export)["damage"]


@pytest.mark.parametrize("user", [Python(), CommandLine()], ids=lambda user: type(user).__name__)
def test_the_toys_go_through_every_stage(user, prepared, tiny_cache, tmp_path):
    cache, raw, recoded, export = (tmp_path / name for name in ("a", "b", "c", "d"))
    planned = user.extract(prepared, cache, engine="toy", codec="toy", dry_run=True)
    assert not cache.exists()
    made = user.extract(prepared, cache, engine="toy", codec="toy")
    assert made["bytes"] == pytest.approx(planned["estimated_bytes"]["toy"], rel=0.1)

    opened, exact = api.open_cache(cache), api.open_cache(tiny_cache)
    found, expected = (states_of(each.packed(range(6))).float() for each in (opened, exact))
    assert 0.01 < ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).mean() < 0.04

    user.extract(prepared, raw, engine="toy")
    user.recode(raw, recoded, "toy")
    assert files_of(recoded) == files_of(cache)
    user.recode(cache, tmp_path / "back", "raw")
    assert torch.equal(states_of(api.open_cache(tmp_path / "back")[5]), states_of(opened[5]))

    assert user.export(cache, export, "toy")["settings"] == ["layers=[2, 4, 5]"]
    whole = files_of(export)
    assert json.loads(whole["toy/3.txt"]) == {"id": "chat-3", "taps": opened[3].taps.tolist()}
    (export / "toy/3.txt").write_text("{}")
    user.export(cache, export, "toy")
    assert files_of(export) == whole

    of_cache, of_export = user.reports(cache, export)
    assert (of_cache["engine"], of_cache["codec"], of_export["format"]) == ("toy",) * 3
    assert 0.01 < of_cache["codec_error"]["final"] < 0.04
    assert user.damage(cache, export) == []


@pytest.mark.parametrize("command", ["extract", "recode", "export"])
def test_the_help_offers_them(command):
    assert "|toy]" in run(command, "--help").stdout
