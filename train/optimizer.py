"""Muon for the matrices and AdamW for the rest, under one learning-rate schedule."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .options import Hyperparameters

_WARM_UP_SHARE = 0.03
_DECAY_SHARE = 0.6
_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.01
_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def rate_factor(step: int, steps: int) -> float:
    """For the update numbered `step`, from 1: up, level, then down in a line toward zero."""
    return min(step / (_WARM_UP_SHARE * steps), (steps + 1 - step) / (_DECAY_SHARE * steps), 1.0)


class Muon(torch.optim.Optimizer):
    """torch's own always orthogonalises in bfloat16, which most CPUs can only emulate."""

    def __init__(self, matrices: Iterable[Tensor], dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in group["params"]:
            if not self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
            momentum = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
            direction = _orthogonalised(matrix.grad.lerp(momentum, _MOMENTUM), self._dtype)
            # This gives the update AdamW's usual size, so that one rate serves both.
            size = 0.2 * max(matrix.shape) ** 0.5
            matrix.mul_(1 - group["lr"] * _WEIGHT_DECAY).add_(direction, alpha=-group["lr"] * size)


def _orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T, dtype).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x: Tensor = (matrix / matrix.norm().clamp(min=1e-12)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Optimizer:
    def __init__(
        self,
        weights: Mapping[str, nn.Parameter],
        hyperparameters: Hyperparameters,
        dtype: torch.dtype,
    ) -> None:
        matrices: list[Tensor] = []
        others: list[Tensor] = []
        for name, weight in weights.items():
            hidden = weight.ndim == 2 and not name.startswith("lm_head")
            (matrices if hidden and hyperparameters.optimizer == "muon" else others).append(weight)
        adamw = torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
        self._parts: dict[str, torch.optim.Optimizer] = {"adamw": adamw}
        if matrices:
            self._parts["muon"] = Muon(matrices, dtype)

    def step(self, rate: float) -> None:
        for part in self._parts.values():
            part.param_groups[0]["lr"] = rate
            part.step()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{index}/{key}": tensor
            for name, part in self._parts.items()
            for index, entries in part.state_dict()["state"].items()
            for key, tensor in entries.items()
        }

    def made(self, state: Mapping[str, Tensor]) -> bool:
        """Whether that is the state of an optimizer of this kind."""
        return {path.partition("/")[0] for path in state} == self._parts.keys()

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        states: dict[str, dict[int, Any]] = {name: {} for name in self._parts}
        for path, tensor in tensors.items():
            name, index, key = path.split("/")
            states[name].setdefault(int(index), {})[key] = tensor
        for name, part in self._parts.items():
            part.load_state_dict(part.state_dict() | {"state": states[name]})
