"""Writes and checks checkpoints on all ranks together. Each handles only its share of the bytes."""

import hashlib
import warnings
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path

import xxhash
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter
from torch.distributed.checkpoint.state_dict_saver import save as save_distributed

from ...core.console import warn
from ...core.errors import DamageError, DraftcacheError
from ...core.records import CheckedFile
from ...core.store import Store, write_error
from ..distributed import Ranks
from ..schedule import Schedule
from . import checkpoints
from .checkpoints import Checkpoint, CheckpointRecord, Part, record_name

BYTES_PER_FILE = 1 << 30  # A file is built in memory.


def save(
    store: Store,
    schedule: Schedule,
    step: int,
    parts: Mapping[Part, Mapping[str, Tensor]],
    held_out_loss: float | None,
    ranks: Ranks,
) -> None:
    """Tensors that several ranks give are written by one. With no parts, only the score is new."""
    assert store.folder
    checksums = {} if parts else Checkpoint.at(store, record_name(step)).record.checksums
    for part, tensors in parts.items():
        folder = f"checkpoints/step-{step:08}-of-{schedule.steps:08}/{part}"
        _write(store.folder / folder, tensors, ranks)
        ours = store.glob(f"{folder}/shard-{ranks.rank + 1:05}-*")
        for some in ranks.gather({name: _checksum(store.folder / name) for name in ours}):
            checksums |= some
    with ranks.all_or_none():
        if ranks.is_main:
            record = CheckpointRecord(checksums=checksums, held_out_loss=held_out_loss)
            store.write(record_name(step), record.to_bytes())
            checkpoints.prune(store, schedule)


def discard_damaged(store: Store, schedule: Schedule, ranks: Ranks, *, even_all: bool) -> None:
    """Reads every byte. It also clears away what a killed save left."""
    damage, files = dict[str, str](), list[tuple[str, CheckedFile]]()
    for name in checkpoints.record_names(store):
        try:
            record = Checkpoint.at(store, name).record
            files += ((name, record.file(each)) for each in record.checksums)
        except DamageError as error:
            damage[name] = error.cause
    ours = [(name, file.damage(store)) for name, file in files[ranks.rank :: ranks.world_size]]
    damage |= {name: cause for some in ranks.gather(ours) for name, cause in some if cause}
    lost = [name for name in map(record_name, checkpoints.saved_steps(store)) if name in damage]
    sound = (each for each in checkpoints.saved(store) if each.name not in damage)
    if lost and not even_all and not any(each.can_resume(schedule) for each in sound):
        raise DamageError(
            f"No checkpoint can be resumed: {damage[lost[0]]}",
            "Restore it from a copy, or add --overwrite to train again from the start.",
        )
    with ranks.all_or_none():
        if ranks.is_main:
            for name, cause in damage.items():
                warn(f"{cause} The checkpoint of step {checkpoints.step_of(name):,} is discarded.")
                store.delete(name)
            checkpoints.delete_uncommitted(store)


def _write(folder: Path, tensors: Mapping[str, Tensor], ranks: Ranks) -> None:
    """As safetensors: torch's default format is a pickle."""
    sizes = {name: tensor.nbytes for name, tensor in tensors.items()}
    sizes = {name: size for some in ranks.gather(sizes) for name, size in some.items()}
    starts = accumulate(sizes.values(), initial=0)
    files = {name: 1 + start // BYTES_PER_FILE for name, start in zip(sizes, starts, strict=False)}
    writer = HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    try:
        with ranks.talking(), warnings.catch_warnings(action="ignore", category=UserWarning):
            detached = {name: tensor.detach() for name, tensor in tensors.items()}
            save_distributed(detached, storage_writer=writer, no_dist=ranks.world_size == 1)
    except CheckpointException as failures:
        error, _ = next(iter(failures.failures.values()))
        if isinstance(error, OSError):
            raise write_error(folder, error) from None
        raise DraftcacheError(
            f"Could not write {folder}: {error!r}.",
            "Run the same command to go on from the checkpoint before.",
        ) from error


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
