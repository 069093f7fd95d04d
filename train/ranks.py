"""The processes that train together under torchrun, or the one that trains alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ..core.errors import DraftcacheError


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device

    @property
    def leads(self) -> bool:
        """The first rank alone writes and speaks."""
        return self.rank == 0

    def replicate(self, module: nn.Module) -> nn.Module:
        if self.count == 1:
            return module
        return DistributedDataParallel(module, gradient_as_bucket_view=True)

    def sum(self, *tensors: Tensor) -> list[Tensor]:
        if self.count > 1:
            for tensor in tensors:
                distributed.all_reduce(tensor)
        return list(tensors)

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """The others run the block once the leader has, and stop if it failed there."""
        failed = torch.zeros((), device=self.device)
        if not self.leads:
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
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks(0, 1, device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    ours = not distributed.is_initialized()
    if ours:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), device)
    finally:
        if ours:
            distributed.destroy_process_group()
