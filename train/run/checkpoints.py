"""A run's checkpoints. The two newest are kept, so that one can stand in for the other."""

from collections.abc import Container, Mapping
from typing import NamedTuple

import safetensors.torch
from torch import Tensor

from ...core.console import warn
from ...core.errors import DamageError
from ...core.records import Checksums, damage_in
from ...core.store import Store
from .manifest import CHECKPOINT_FILES

_KEPT = 2


class Checkpoint(NamedTuple):
    step: int
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    """Empty after a run's last step."""


def record_name(step: int) -> str:
    return f"checkpoints/step-{step:08}.json"


def saved_steps(store: Store) -> list[int]:
    """Newest first."""
    return sorted(map(_step_of, store.glob(CHECKPOINT_FILES[0])), reverse=True)


def save(store: Store, checkpoint: Checkpoint) -> None:
    step = checkpoint.step
    parts = {"weights": checkpoint.weights, "optimizer": checkpoint.optimizer}
    files = {_part_name(step, part): tensor_bytes(each) for part, each in parts.items() if each}
    Checksums.commit(store, record_name(step), files)
    _keep_only(store, saved_steps(store)[:_KEPT])


def discard_damaged(store: Store, *, even_all: bool) -> None:
    damage = {step: damage_in(store, record_name(step)) for step in saved_steps(store)}
    sound = [step for step, faults in damage.items() if not faults]
    if damage and not sound and not even_all:
        raise DamageError(
            f"No checkpoint can be resumed: {damage[max(damage)][0]}",
            "Restore it from a copy, or add --overwrite to train again from the start.",
        )
    for step, faults in damage.items():
        if faults:
            warn(f"{faults[0]} The checkpoint of step {step:,} is discarded.")
    _keep_only(store, sound)


def newest(store: Store, *, with_optimizer: bool) -> Checkpoint | None:
    """The newest one that is whole."""
    for step in saved_steps(store):
        try:
            optimizer = _load(store, step, "optimizer") if with_optimizer else {}
            return Checkpoint(step, _load(store, step, "weights"), optimizer)
        except DamageError as error:
            warn(f"{error.cause} Passing over the checkpoint of step {step:,}.")
    return None


def tensor_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    # Cloned, because safetensors refuses tensors that share memory, as a tied head does.
    copies = {
        name: each.detach().to("cpu", copy=True).contiguous() for name, each in tensors.items()
    }
    return safetensors.torch.save(copies)


def _keep_only(store: Store, steps: Container[int]) -> None:
    for name in store.glob(*CHECKPOINT_FILES):
        if _step_of(name) not in steps:
            store.delete(name)


def _load(store: Store, step: int, part: str) -> dict[str, Tensor]:
    files, name = Checksums.at(store, record_name(step)), _part_name(step, part)
    return safetensors.torch.load(files.read(store, name)) if name in files.checksums else {}


def _part_name(step: int, part: str) -> str:
    return f"{record_name(step).removesuffix('json')}{part}.safetensors"


def _step_of(name: str) -> int:
    return int(name.removeprefix("checkpoints/step-").partition(".")[0])
