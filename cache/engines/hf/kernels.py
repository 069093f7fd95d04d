"""Fast kernels: attention over one sample or many, and stand-ins for a model's modules."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

from ....core.devices import has_native_bfloat16
from ....verifier.structure import measure_norm

# Queries go in blocks, so that no mask or score matrix grows with the square of the length.
_QUERIES_PER_BLOCK = 512
_SCORES_PER_BLOCK = 1 << 26
# On a short sample the CPU's kernel computes the masked half too, which small blocks leave out.
_SHORT_ON_PER_CPU = 1024
_QUERIES_PER_SMALL_BLOCK = 96

# torch 2.11 takes grouped keys without being told, and has no such argument.
_GROUPED: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)

Kernel = Callable[[Tensor], Tensor]
Speedups = dict[nn.Module, Kernel]

# A second copy of the weights in oneDNN's own layout saves reordering them for each batch.
_MOST_BYTES_REPACKED = 2 << 30
_ROWS_EXPECTED = 1024


@dataclass(frozen=True)
class MaskSpec:
    """Which keys a query sees. It stands in for the mask that transformers would build."""

    rule: Callable[..., Tensor]
    """The model's own mask function, of batch, head, query position and key position."""
    window: int | None
    """The size of a sliding window or of a chunk."""
    rule_device: torch.device

    def is_plain(self, length: int) -> bool:
        return self.window is None or length <= self.window

    def first_key(self, query: int) -> int:
        return 0 if self.window is None else max(0, query - self.window + 1)

    def mask(self, queries: range, keys: range) -> Tensor:
        query, key = (
            torch.arange(span.start, span.stop, device=self.rule_device) for span in (queries, keys)
        )
        return self.rule(0, 0, query[:, None], key[None, :])


@dataclass(frozen=True)
class Scoring:
    mask_spec: MaskSpec
    scale: float
    soft_cap: float | None
    sinks: Tensor | None

    @property
    def is_standard(self) -> bool:
        return self.soft_cap is None and self.sinks is None


def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """Keys cover a sample from its start, and queries its last tokens. All are [1, heads, T, D]."""
    if not query.is_cpu or not scoring.is_standard:
        # With a mask or in float32, CUDA's memory-saving kernels don't take grouped keys.
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    length = key.shape[2]
    size = _QUERIES_PER_BLOCK
    if query.is_cpu and length <= _SHORT_ON_PER_CPU:
        size = _QUERIES_PER_SMALL_BLOCK
    elif query.shape[2] == length and scoring.is_standard and scoring.mask_spec.is_plain(length):
        return _fused(query, key, value, scoring, None)
    blocks = list(_blocks(query, key, value, scoring, size))
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=2)


def attend_many(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float
) -> Tensor:
    """FlashAttention over [T, heads, D]. `bounds` has the samples' edges in queries and in keys."""
    output = varlen_attn(
        query,
        key,
        value,
        bounds[0],
        bounds[1],
        min(longest, len(query)),
        longest,
        scale=scale,
        window_size=(-1, 0),  # Causal, with each sample's last query aligned to its last key.
        **_GROUPED,
    )
    assert isinstance(output, Tensor)
    return output


def _blocks(
    query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, size: int
) -> Iterator[Tensor]:
    heads, length = query.shape[1], key.shape[2]
    kernel = _fused
    if not scoring.is_standard:
        kernel, size = _explicit, max(1, min(size, _SCORES_PER_BLOCK // (heads * length)))
    start = length - query.shape[2]
    for block in query.split(size, dim=2):
        stop = start + block.shape[2]
        first = scoring.mask_spec.first_key(start)
        mask = scoring.mask_spec.mask(range(start, stop), range(first, stop)).to(query.device)
        yield kernel(block, key[:, :, first:stop], value[:, :, first:stop], scoring, mask)
        start = stop


def _fused(
    query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, mask: Tensor | None
) -> Tensor:
    return functional.scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        is_causal=mask is None,
        scale=scoring.scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )


def _explicit(
    query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, mask: Tensor | None
) -> Tensor:
    assert mask is not None
    scores = (query @ key.mT).float() * scoring.scale
    if scoring.soft_cap is not None:
        scores = torch.tanh(scores / scoring.soft_cap) * scoring.soft_cap
    scores.masked_fill_(~mask, -torch.inf)
    if scoring.sinks is not None:
        sinks = scoring.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks], dim=-1)
    return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value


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
    if repack:
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS_EXPECTED)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _onednn_takes(dtype: torch.dtype) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (is_x86 and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")):
        return False
    native = dtype == torch.bfloat16 and has_native_bfloat16(torch.device("cpu"))
    return native or dtype == torch.float32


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
