"""How vLLM is started: its arguments, its environment, and how long it is waited for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch

from ....core.devices import compute_dtype, name_of, pick_device
from ....core.errors import DraftcacheError, UsageError
from ....verifier.info import VerifierInfo
from ..base import EngineSettings, refuse_arguments
from ..child_process import ChildProcess

_WORKER = Path(__file__).with_name("worker.py")
_TIMEOUTS = {"timeout": 600.0, "start_timeout": 3600.0}
_RESERVED = (
    *("model", "revision", "hf_overrides", "hf_config_path", "trust_remote_code"),
    *("speculative_config", "kv_transfer_config"),
)


@dataclass(frozen=True, kw_only=True)
class VllmLaunch:
    message: dict[str, Any]
    environment: dict[str, str]
    timeout: float
    """Seconds for one round of samples."""
    start_timeout: float

    @classmethod
    def of(cls, info: VerifierInfo, layers: Sequence[int], settings: EngineSettings) -> Self:
        given = dict(settings.engine_args)
        timeouts = {name: given.pop(name, default) for name, default in _TIMEOUTS.items()}
        _check(given, timeouts)
        device = pick_device(settings.device)
        message = {
            "device": device.type,
            # vLLM's last stream is the last block's output, before the final norm.
            "streams": [*layers, info.num_layers],
            "patience": timeouts["timeout"] / 4,
            "arguments": _arguments(info, settings, device) | given,
        }
        return cls(message=message, environment=_environment(device, given), **timeouts)

    def start(self) -> ChildProcess:
        return ChildProcess(_WORKER, self.message, self.environment, self.start_timeout)


def _check(arguments: Mapping[str, Any], timeouts: Mapping[str, Any]) -> None:
    refuse_arguments(arguments, _RESERVED)
    for name, seconds in timeouts.items():
        if not (isinstance(seconds, int | float) and 0 < seconds < 1e9):
            raise UsageError(f"--engine-arg {name} can't be {seconds!r}.", "Give it in seconds.")
    if not find_spec("vllm"):
        raise DraftcacheError(
            "--engine vllm needs the package vllm, which is not installed.",
            "Install draftcache's vllm extra: pip install '.[vllm]' in its checkout.",
        )


def _arguments(
    info: VerifierInfo, settings: EngineSettings, device: torch.device
) -> dict[str, Any]:
    dtype = compute_dtype(
        device, info.dtype, stored=settings.stored_dtype, asked=settings.compute_dtype
    )
    arguments = {
        "model": info.model,
        "revision": info.revision,
        "tokenizer_revision": info.revision,
        "trust_remote_code": settings.trust_remote_code,
        "dtype": name_of(dtype),
        "max_model_len": -1,  # The model's own, or as much of it as fits.
        "max_logprobs": -1,  # The head check compares whole distributions.
        "language_model_only": True,
        "generation_config": "vllm",
    }
    if settings.batch_tokens:
        arguments["max_num_batched_tokens"] = settings.batch_tokens
    return arguments


def _environment(device: torch.device, arguments: Mapping[str, Any]) -> dict[str, str]:
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING"}
    if arguments.get("distributed_executor_backend") != "ray" and "nnodes" not in arguments:
        defaults["VLLM_HOST_IP"] = "127.0.0.1"
    # With the scheduler in the worker's own process, batches don't depend on timing.
    environment = defaults | dict(os.environ) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    if device.index is not None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        chosen = visible.split(",")[device.index] if visible else str(device.index)
        environment["CUDA_VISIBLE_DEVICES"] = chosen
    return environment
