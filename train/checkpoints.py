"""A run's checkpoints. The two newest are kept, so that one can stand in for the other."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import safetensors.torch
from torch import Tensor

from ..core.console import warn
from ..core.errors import DamageError
from ..core.store import Store
from .run import Files, tensor_bytes

_KEPT = 2
_RECORD = re.compile(r"checkpoints/step-(\d+)\.json")


class Checkpoint(NamedTuple):
    step: int
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]


def record_name(step: int) -> str:
    return f"checkpoints/step-{step:08}.json"


def saved_steps(store: Store) -> list[int]:
    """Newest first."""
    records = (_RECORD.fullmatch(name) for name in store.glob("checkpoints/step-*.json"))
    return sorted((int(record[1]) for record in records if record), reverse=True)


def save(store: Store, checkpoint: Checkpoint) -> None:
    step = checkpoint.step
    parts: Mapping[str, Mapping[str, Tensor]] = {
        "weights": checkpoint.weights,
        "optimizer": checkpoint.optimizer,
    }
    files = {_part_name(step, part): tensor_bytes(tensors) for part, tensors in parts.items()}
    Files.commit(store, record_name(step), files)

    # Any later ones are damaged, or the run would have resumed from them.
    kept = [saved for saved in saved_steps(store) if saved <= step][:_KEPT]
    stems = tuple(record_name(saved).removesuffix("json") for saved in kept)
    for name in store.glob("checkpoints/step-*"):  # A record sorts before its tensors.
        if not name.startswith(stems):
            store.delete(name)


def newest(store: Store, *, with_optimizer: bool) -> Checkpoint | None:
    """The newest one that is whole."""
    for step in saved_steps(store):
        try:
            optimizer = _load(store, step, "optimizer") if with_optimizer else {}
            return Checkpoint(step, _load(store, step, "weights"), optimizer)
        except DamageError as error:
            warn(f"{error.cause} Passing over the checkpoint of step {step}.")
    return None


def _load(store: Store, step: int, part: str) -> dict[str, Tensor]:
    data = Files.at(store, record_name(step)).read(store, _part_name(step, part))
    return safetensors.torch.load(data)


def _part_name(step: int, part: str) -> str:
    return f"{record_name(step).removesuffix('json')}{part}.safetensors"
