"""The embedding, head and final norm as real values, from a loaded model or from its files."""

import torch
from torch import Tensor, nn

from ...core.devices import dtype_named
from ...prep.model_loading import Model, explained, load_skeleton
from ..verifier import VerifierInfo, VerifierWeights
from .anatomy import anatomy_of, measure_norm, unsupported
from .checkpoint import Checkpoint

_PLAIN = (torch.bfloat16, torch.float16, torch.float32)


@torch.no_grad()
def weights_of_model(model: Model, info: VerifierInfo, trust_remote_code: bool) -> VerifierWeights:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    norm = anatomy_of(model).final_norm
    if not _is_plain(embedding) or any(
        each.is_meta for each in (*norm.parameters(), *head.parameters())
    ):
        return weights_of_checkpoint(info, trust_remote_code)
    if _is_plain(head):
        return _assemble(info, embedding.weight, head.weight, head.bias, norm)
    return _assemble(info, embedding.weight, *_measure_linear(head, embedding.weight), norm)


@torch.no_grad()
def weights_of_checkpoint(info: VerifierInfo, trust_remote_code: bool) -> VerifierWeights:
    """Reads these few tensors, and none of the blocks'."""
    skeleton = load_skeleton(info.model, info.revision, trust_remote_code)
    embedding, head = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    norm = anatomy_of(skeleton).final_norm
    names = {module: name for name, module in skeleton.named_modules()}
    quantisation = getattr(skeleton.config, "quantization_config", None) or {}
    with explained(info.model):
        checkpoint = Checkpoint(info.model, info.revision, quantisation.get("weight_block_size"))

        def read(module: nn.Module, parameter: str) -> Tensor:
            return checkpoint.read(f"{names[module]}.{parameter}", getattr(module, parameter).shape)

        norm.load_state_dict({name: read(norm, name) for name in norm.state_dict()}, assign=True)
        rows = read(embedding, "weight")
        return _assemble(
            info,
            rows,
            rows if head.weight is embedding.weight else read(head, "weight"),
            None if head.bias is None else read(head, "bias"),
            norm,
        )


def _is_plain(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    scaled = any("_scale" in name and "weight" in name for name in module.state_dict())
    if type(weight) is not nn.Parameter or scaled:
        return False
    return weight.dtype in _PLAIN and not weight.is_meta


def _measure_linear(head: nn.Module, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """A quantised layer's real matrix and bias, from what it does to unit vectors."""
    units = torch.eye(like.shape[1], dtype=like.dtype, device=like.device)
    columns = torch.cat([head(some[None])[0].float().cpu() for some in units.split(256)])
    bias = getattr(head, "bias", None)
    return (columns if bias is None else columns - bias.float().cpu()).T.contiguous(), bias


def _assemble(
    info: VerifierInfo, embedding: Tensor, head: Tensor, bias: Tensor | None, final_norm: nn.Module
) -> VerifierWeights:
    if not embedding.shape[1] == head.shape[1] == info.hidden_size:
        raise unsupported(info.model, "its embedding or head is not as wide as its blocks")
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
