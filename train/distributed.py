"""The processes that train together under torchrun, or the one that trains alone."""

import gc
import importlib
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed
from torch.optim import Optimizer

from ..core.errors import DraftcacheError, UsageError
from ..core.exhaustion import is_out_of_memory

Value = TypeVar("Value")

_LONGEST_WAIT = timedelta(hours=1)  # The main rank alone writes and checks files of gigabytes.


class RankLost(DraftcacheError):
    """Nothing more can be done together, not even saving."""


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        """The first rank alone keeps the run's records, and speaks."""
        return self.rank == 0

    def sum(self, *tensors: Tensor) -> list[Tensor]:
        """In place."""
        if self.world_size > 1:
            with self.talking():
                for work in [distributed.all_reduce(each, async_op=True) for each in tensors]:
                    work.wait()
        return list(tensors)

    def most(self, *values: int) -> list[int]:
        """Each one's largest over the ranks."""
        if self.world_size == 1:
            return list(values)
        with self.talking():
            tensor = torch.tensor(values, dtype=torch.int64, device=self.device)
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
            return tensor.tolist()

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.world_size
        if self.world_size > 1:
            with self.talking():
                distributed.all_gather_object(values, value)
        return values

    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        with self.talking():
            for tensor in tensors if self.world_size > 1 else ():
                distributed.broadcast(tensor.detach(), 0)

    def shard_optimizer(
        self, kind: type[Optimizer], weights: list[Any], settings: dict[str, Any]
    ) -> tuple[Optimizer, Optimizer]:
        """One that updates all the weights on all ranks, and within it the one for our share."""
        if self.world_size == 1:
            return (alone := kind(weights, **settings)), alone
        from torch.distributed.optim import ZeroRedundancyOptimizer

        sharded: Any = ZeroRedundancyOptimizer(weights, kind, **settings)
        return sharded, sharded.optim

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """The ranks meet after the block. If it failed on one of them, it fails on all."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        if self.most(failure is not None) == [0]:
            return
        causes = self.gather(str(getattr(failure, "cause", failure or "")))
        rank, cause = next(((n, cause) for n, cause in enumerate(causes) if cause), (0, ""))
        raise failure or DraftcacheError(f"Rank {rank} failed: {cause}", "See its message.")

    @contextmanager
    def talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self.world_size == 1 or is_out_of_memory(error):
                raise
            raise RankLost(
                f"Rank {self.rank} has lost the others: {str(error).splitlines()[0]}",
                "Run the same command to go on from the last checkpoint.",
            ) from error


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
        # Imported later, they would hold the group forever in their default arguments. Gloo's
        # threads would then outlive Python, and at times abort a rank that had finished.
        with warnings.catch_warnings(action="ignore"):
            for name in ("nn", "optim"):
                importlib.import_module(f"torch.distributed.{name}")
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=_LONGEST_WAIT)
    yield Ranks(distributed.get_rank(), distributed.get_world_size(), device)
    # Not after an error: it would wait for the other ranks, and the error would go unseen.
    if ours:
        gc.collect()  # The optimizer must let go first: freeing the group from there can deadlock.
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
