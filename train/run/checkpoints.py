"""A run's checkpoints: finding them, reading them, and which are worth keeping."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import PurePosixPath
from typing import Literal, NamedTuple, Self

import safetensors.torch
from torch import Tensor

from ...core.errors import DamageError
from ...core.records import Checksums
from ...core.store import Store
from ..schedule import Schedule
from .manifest import EARLIER_RECORDS, STEP_RECORDS, TENSOR_FILES

Part = Literal["weights", "optimizer"]

_NEWEST_KEPT = 2  # So that one can stand in for the other.


class CheckpointRecord(Checksums, frozen=True, kw_only=True):
    held_out_loss: float | None = None


class Checkpoint(NamedTuple):
    store: Store
    name: str
    record: CheckpointRecord

    @classmethod
    def at(cls, store: Store, name: str) -> Self:
        return cls(store, name, CheckpointRecord.at(store, name))

    @property
    def step(self) -> int:
        return step_of(self.name)

    def files(self, part: Part) -> dict[str, str]:
        """With their checksums."""
        return {name: digest for name, digest in self.record.checksums.items() if part in name}

    def can_resume(self, schedule: Schedule) -> bool:
        needs_no_optimizer = self.step in (schedule.steps, schedule.warm_up_from)
        return needs_no_optimizer or bool(self.files("optimizer"))

    def weights(self) -> dict[str, Tensor]:
        """Checked as they are read."""
        files = (self.record.read(self.store, name) for name in self.files("weights"))
        return {name: each for data in files for name, each in safetensors.torch.load(data).items()}

    @contextmanager
    def opened(self, part: Part) -> Iterator[tuple[list[str], Callable[[str], Tensor]]]:
        """The tensors' names, and a way to read one at a time. Check the files first."""
        assert self.store.folder
        with ExitStack() as stack:
            paths = (self.store.folder / name for name in self.files(part))
            files = [stack.enter_context(safetensors.safe_open(path, "pt")) for path in paths]
            holders = {name: file for file in files for name in file.keys()}  # noqa: SIM118
            yield list(holders), lambda name: holders[name].get_tensor(name)

    def write_weights_only(self, name: str) -> None:
        checksums, loss = self.files("weights"), self.record.held_out_loss
        self.store.write(name, CheckpointRecord(checksums=checksums, held_out_loss=loss).to_bytes())


def record_name(step: int) -> str:
    return f"checkpoints/step-{step:08}.json"


def earlier_record_name(step: int, steps: int) -> str:
    """For the end or the best of the run as it was before an extension."""
    return f"checkpoints/earlier-{step:08}-of-{steps:08}.json"


def step_of(record: str) -> int:
    return int(PurePosixPath(record).stem.split("-")[1])


def saved_steps(store: Store) -> list[int]:
    """Newest first."""
    return sorted(map(step_of, store.glob(STEP_RECORDS)), reverse=True)


def record_names(store: Store) -> list[str]:
    """Newest first, and then those from before an extension."""
    return store.glob(EARLIER_RECORDS, STEP_RECORDS)[::-1]


def saved(store: Store, *, earlier_too: bool = False) -> list[Checkpoint]:
    """In that order. Those whose records are damaged are passed over."""
    found = []
    for name in record_names(store) if earlier_too else map(record_name, saved_steps(store)):
        with suppress(DamageError):
            found.append(Checkpoint.at(store, name))
    return found


def to_resume(store: Store, schedule: Schedule) -> Checkpoint | None:
    return next((each for each in saved(store) if each.can_resume(schedule)), None)


def best_of(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    scored = [each for each in checkpoints if each.record.held_out_loss is not None]
    return min(scored, key=lambda each: each.record.held_out_loss or 0.0, default=None)


def prune(store: Store, schedule: Schedule) -> None:
    """Keeps the newest, the one before the decay, and the weights of the best."""
    found = saved(store)
    resumable = [each.step for each in found if each.can_resume(schedule)]
    whole, best = {*resumable[:_NEWEST_KEPT], schedule.last_before_decay}, best_of(found)
    for checkpoint in (each for each in found if each.step not in whole):
        if checkpoint is not best:
            store.delete(checkpoint.name)
        elif checkpoint.files("optimizer"):
            checkpoint.write_weights_only(checkpoint.name)
    delete_uncommitted(store)


def delete_uncommitted(store: Store) -> None:
    committed = {name for each in saved(store, earlier_too=True) for name in each.record.checksums}
    for name in set(store.glob(*TENSOR_FILES)) - committed:
        store.delete(name)
    assert store.folder
    for pattern in ("checkpoints/step-*-of-*/*/", "checkpoints/step-*-of-*/"):
        for folder in list(store.folder.glob(pattern)):
            with suppress(OSError):  # It is not empty.
                folder.rmdir()
