"""Small caches and runs, and what they hold."""

import json
import shlex
from pathlib import Path

from draftcache.core.store import Store
from draftcache.train.run.folder import Run

from . import tiny
from .commands import run


def weights(folder):
    return Run(Store(folder)).drafter()[0].tensors


def cache_of(folder, rows, verifier, *flags, prepare=()):
    folder.mkdir()
    chats, prepared = tiny.write_jsonl(folder / "chats.jsonl", rows), folder / "prepared"
    run("prepare", chats, "--model", verifier, "--out", prepared, "--workers", 1, *prepare)
    run("extract", prepared, "--out", folder / "cache", *flags)
    return folder / "cache"


def rewind(folder):
    """As if it had been killed before its newest checkpoint."""
    max(Path(folder).glob("checkpoints/*.json")).unlink()


def command_of(output):
    """The one that made it, in a copy of a release's stored outputs."""
    return shlex.split(json.loads(Path("commands.json").read_text())[output])
