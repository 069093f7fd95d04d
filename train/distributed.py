"""The processes that train together under torchrun, or the one that trains alone."""

import gc
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ..core.errors import DraftcacheError, UsageError

_LONGEST_WAIT = timedelta(hours=1)  # The main rank alone writes and checks files of many gigabytes.


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        """The first rank alone writes and speaks."""
        return self.rank == 0

    def replicate(self, module: nn.Module) -> nn.Module:
        if self.world_size == 1:
            return module
        return DistributedDataParallel(module, gradient_as_bucket_view=True)

    def sum(self, *tensors: Tensor) -> list[Tensor]:
        if self.world_size > 1:
            for tensor in tensors:
                distributed.all_reduce(tensor)
        return list(tensors)

    def check_agree(self, value: int, cause: str) -> None:
        values = torch.zeros(self.world_size, dtype=torch.int64, device=self.device)
        values[self.rank] = value
        if (self.sum(values)[0] != value).any():
            raise DraftcacheError(cause, "Give --out a folder that all machines share.")

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """The others run the block once the main one has, and stop if it failed there."""
        failed = torch.zeros((), device=self.device)
        if not self.is_main:
            if self.sum(failed)[0]:
                raise DraftcacheError("Rank 0 could not start the run.", "See its message.")
            yield
            return
        try:
            yield
        except Exception:
            self.sum(failed + 1)
            raise
        self.sum(failed)


@contextmanager
def join_ranks(device: torch.device) -> Iterator[Ranks]:
    together = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if device.type == "cuda":
        if together:
            device = _own_gpu(device)
        elif device.index is None:
            # The current GPU is each thread's own, and threads read batches.
            device = torch.device("cuda", torch.cuda.current_device())
        torch.cuda.set_device(device)
    if not together:
        yield Ranks(0, 1, device)
        return
    ours = not distributed.is_initialized()
    if ours:
        # Imported later, as DDP does, it would hold the group forever in its default arguments.
        # Gloo's threads would then outlive Python, and at times abort a rank that had finished.
        importlib.import_module("torch.distributed.nn")
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=_LONGEST_WAIT)
    yield Ranks(distributed.get_rank(), distributed.get_world_size(), device)
    # Not after an error: it would wait for the other ranks, and the error would go unseen.
    if ours:
        gc.collect()  # DDP must let go first: freeing the group from there can deadlock.
        distributed.destroy_process_group()


def _own_gpu(asked: torch.device) -> torch.device:
    if asked.index is not None:
        raise UsageError(
            f"--device {asked} would put all ranks on one GPU.",
            "Leave it out, and choose GPUs with CUDA_VISIBLE_DEVICES.",
        )
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise UsageError(
            f"There are more ranks on this machine than its {count} GPUs.",
            "Lower --nproc-per-node.",
        )
    return torch.device("cuda", index)
