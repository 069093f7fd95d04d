"""The embedding, head and final norm as real values, from a loaded model or from its files."""

import torch
from torch import Tensor, nn

from ...core.devices import dtype_named
from ..verifier import VerifierInfo, VerifierWeights
from .anatomy import Model, anatomy_of, measure_norm, unsupported


@torch.no_grad()
def weights_of_model(model: Model, info: VerifierInfo) -> VerifierWeights:
    head = model.get_output_embeddings()
    return _assemble(
        info,
        model.get_input_embeddings().weight,
        head.weight,
        head.bias,
        anatomy_of(model).final_norm,
    )


def _assemble(
    info: VerifierInfo, embedding: Tensor, head: Tensor, bias: Tensor | None, final_norm: nn.Module
) -> VerifierWeights:
    if not embedding.shape[1] == head.shape[1] == info.hidden_size:
        raise unsupported(final_norm, "its embedding or head is not as wide as its blocks")
    tied = head is embedding
    embedding = _as_saved(embedding, info)
    head = embedding if tied else _as_saved(head, info)
    norm = measure_norm(final_norm, info.hidden_size)
    return VerifierWeights(
        embedding=embedding,
        head=embedding if torch.equal(head, embedding) else head,
        head_bias=None if bias is None else _as_saved(bias, info),
        norm_weight=norm.weight,
        norm_bias=norm.bias,
        norm_eps=norm.eps,
        norm_kind=norm.kind,
        logit_scale=info.logit_scale,
        soft_cap=info.soft_cap,
    )


def _as_saved(tensor: Tensor, info: VerifierInfo) -> Tensor:
    """Back in the checkpoint's dtype, where computing in float32 has only widened it."""
    return tensor.detach().to("cpu", dtype_named(info.dtype))
