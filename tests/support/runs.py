"""Small caches and runs, and what they hold."""

import json
import shlex
from pathlib import Path

from draftcache.core.store import Store
from draftcache.train.options import Hyperparameters
from draftcache.train.run.folder import Run

from . import tiny
from .commands import run


def weights(folder):
    return Run(Store(folder)).drafter()[0].tensors


def hyperparameters(**changes):
    usual = {"loss": "kl", "train_head": False, "draft_vocab": None, "epochs": 3, "max_steps": None}
    usual |= {"batch_tokens": 400, "batches_a_step": 1, "accumulate": 1, "optimizer": "muon"}
    usual |= {"learning_rate": 1e-3, "held_out": 0.0, "seed": 0, "precision": "float32"}
    return Hyperparameters(**usual | changes)


def cache_of(folder, rows, verifier, *flags, prepare=()):
    folder.mkdir()
    chats, prepared = tiny.write_jsonl(folder / "chats.jsonl", rows), folder / "prepared"
    run("prepare", chats, "--model", verifier, "--out", prepared, "--workers", 1, *prepare)
    run("extract", prepared, "--out", folder / "cache", *flags)
    return folder / "cache"


def rewind(folder):
    """As if it had been killed before its newest checkpoint."""
    max(Path(folder).glob("checkpoints/step-*.json")).unlink()


def command_of(output):
    """The one that made it, in a copy of a release's stored outputs."""
    return shlex.split(json.loads(Path("commands.json").read_text())[output])


def tensor_file(folder, step, part):
    (file,) = Path(folder).glob(f"checkpoints/step-{step:08}-of-*/{part}/*")
    return file
