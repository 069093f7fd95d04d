"""Faster stand-ins for a model's modules: oneDNN's products on a CPU, and fused norms on a GPU."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from ....core.devices import has_native_bfloat16
from ....verifier.structure import measure_norm

Kernel = Callable[[Tensor], Tensor]
Speedups = dict[nn.Module, Kernel]

# A second copy of the weights in oneDNN's own layout saves reordering them for each batch.
_MOST_BYTES_REPACKED = 2 << 30
_ROWS_EXPECTED = 1024


def find_speedups(blocks: nn.Module) -> Speedups:
    repack = sum(each.nbytes for each in blocks.parameters()) <= _MOST_BYTES_REPACKED
    found = {
        module: _onednn_linear(module, repack) or _fused_norm(module) for module in blocks.modules()
    }
    return {module: kernel for module, kernel in found.items() if kernel}


@contextmanager
def applied(speedups: Speedups) -> Iterator[None]:
    # On several GPUs, accelerate has already given each module a `forward` of its own.
    before = {module: vars(module).get("forward") for module in speedups}
    for module, kernel in speedups.items():
        vars(module)["forward"] = kernel
    try:
        yield
    finally:
        for module, forward in before.items():
            del vars(module)["forward"]
            if forward:
                vars(module)["forward"] = forward


def _onednn_linear(module: nn.Module, repack: bool) -> Kernel | None:
    """torch gives float32 products to MKL, which is much slower than oneDNN on AMD's CPUs."""
    if type(module) is not nn.Linear or type(module.weight) is not nn.Parameter:
        return None
    weight, bias = module.weight.detach(), module.bias
    if not (weight.is_cpu and _onednn_takes(weight.dtype)):
        return None
    return _onednn_product(weight, bias, repack)


def _onednn_product(weight: Tensor, bias: Tensor | None, repack: bool) -> Kernel:
    """torch has no public name for these two operators."""
    if repack:
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS_EXPECTED)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def _onednn_takes(dtype: torch.dtype) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    native = dtype == torch.bfloat16 and has_native_bfloat16(torch.device("cpu"))
    if not (is_x86 and (native or dtype == torch.float32)):
        return False
    identity = torch.eye(16, dtype=dtype)
    try:
        return torch.equal(_onednn_product(identity, None, repack=True)(identity), identity)
    except (AttributeError, RuntimeError):  # They have gone or changed, so `nn.Linear` stays.
        return False


def _fused_norm(module: nn.Module) -> Kernel | None:
    """transformers spells RMSNorm as six passes over the states, where CUDA needs one."""
    own = getattr(module, "weight", None)
    if not (type(module).__name__.endswith("RMSNorm") and own is not None and own.is_cuda):
        return None
    return fuse_norm(module, own)


@torch.no_grad()
def fuse_norm(module: nn.Module, own: Tensor) -> Kernel | None:
    """None unless the module is a plain RMSNorm whose factor its dtype holds exactly."""
    takes_a_gate = len(inspect.signature(type(module).forward).parameters) != 2
    if own.ndim != 1 or takes_a_gate:
        return None
    norm = measure_norm(module, len(own))
    weight = norm.weight.to(own)
    if norm.kind != "rms" or norm.bias is not None or not torch.equal(weight, own):
        return None
    fused = partial(functional.rms_norm, normalized_shape=own.shape, weight=own, eps=norm.eps)
    ramp = torch.linspace(0.1, 4, len(own)).to(own)[None, None]  # Exposes norms over groups.
    return fused if torch.allclose(fused(ramp), module(ramp), rtol=0.03) else None
