"""How an engine's process is started, and how long it is waited for."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch

from ....core.devices import compute_dtype, name_of, pick_device
from ....core.errors import DraftcacheError, UsageError
from ....verifier.info import VerifierInfo
from ..base import EngineSettings, refuse_arguments
from .process import ChildProcess

_TIMEOUTS = {"timeout": 600.0, "start_timeout": 3600.0}


@dataclass(frozen=True, kw_only=True)
class Launch:
    device: torch.device
    dtype: str
    given: dict[str, Any]
    """The user's arguments for the engine itself."""
    timeout: float
    """Seconds for one round of samples."""
    start_timeout: float

    @classmethod
    def of(
        cls, package: str, reserved: Iterable[str], info: VerifierInfo, settings: EngineSettings
    ) -> Self:
        given = dict(settings.engine_args)
        timeouts = {name: given.pop(name, default) for name, default in _TIMEOUTS.items()}
        refuse_arguments(given, reserved)
        for name, seconds in timeouts.items():
            if not (isinstance(seconds, int | float) and 0 < seconds < 1e9):
                raise UsageError(
                    f"--engine-arg {name} can't be {seconds!r}.", "Give it in seconds."
                )
        if not find_spec(package):
            raise DraftcacheError(
                f"--engine {package} needs the package {package}, which is not installed.",
                f"Install the {package} extra: pip install '.[{package}]' in the checkout.",
            )
        device = pick_device(settings.device)
        dtype = compute_dtype(
            device, info.dtype, stored=settings.stored_dtype, asked=settings.compute_dtype
        )
        return cls(device=device, dtype=name_of(dtype), given=given, **timeouts)

    def start(
        self, worker: Path, setup: Mapping[str, Any], environment: Mapping[str, str]
    ) -> ChildProcess:
        if self.device.index is not None:
            visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), self.device.index
            chosen = visible.split(",")[index] if visible else str(index)
            environment = {**environment, "CUDA_VISIBLE_DEVICES": chosen}
        setup = {**setup, "device": self.device.type, "patience": self.timeout / 4}
        return ChildProcess(worker, setup, environment, self.start_timeout)
