"""Copies to and from a GPU that leave it free to keep computing."""

from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


class Download:
    """Starts now, and `result` waits for it."""

    def __init__(self, tensor: Tensor) -> None:
        self._done = None
        if not tensor.is_cuda:
            self._copy = tensor.cpu()
            return
        self._copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        stream = _copy_stream(tensor.device)
        stream.wait_stream(torch.cuda.current_stream(tensor.device))
        with torch.cuda.stream(stream):
            self._copy.copy_(tensor, non_blocking=True)
        tensor.record_stream(stream)
        self._done = stream.record_event()

    def result(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._copy


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
