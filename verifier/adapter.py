"""A LoRA adapter as the verifier: its base, with the adapter merged in."""

import warnings
from typing import Any

import torch

from ..core.errors import DraftcacheError, import_extra
from .files import ADAPTER_CONFIG, ModelFiles

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WHOLE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_PROBE_TOKENS = 8


def adapter_files(model: ModelFiles) -> list[str]:
    """Empty unless it is an adapter. One that can't be applied for certain is refused."""
    if not (config := model.json(ADAPTER_CONFIG)):
        return []
    if any(map(model.has, _WHOLE_WEIGHTS)):
        raise DraftcacheError(
            f"{model.name} holds both whole weights and an adapter, which may be merged already.",
            f"If it is, remove {ADAPTER_CONFIG}. If not, give the adapter a folder of its own.",
        )
    if config.get("peft_type") != "LORA":
        raise DraftcacheError(
            f"{model.name} is a {config.get('peft_type')} adapter, and only LoRA is supported.",
            "Merge it into its base, and give that with --model.",
        )
    return [ADAPTER_CONFIG, next(filter(model.has, _WEIGHTS), _WEIGHTS[0])]


@torch.no_grad()
def merged(base: Any, adapter: ModelFiles) -> Any:
    adapter_files(adapter)
    peft = import_extra("peft", "lora")
    with warnings.catch_warnings():  # peft would go on with the untrained matrices.
        warnings.filterwarnings("error", message="Found missing adapter keys")
        adapted = peft.PeftModel.from_pretrained(base, adapter.name, revision=adapter.revision)
    probe = torch.arange(_PROBE_TOKENS, device=base.get_input_embeddings().weight.device)[None]
    before = adapted.eval()(input_ids=probe).logits
    whole = adapted.merge_and_unload()
    errors = (whole(input_ids=probe).logits - before).float().norm(dim=-1)
    tolerance = 1e-3 if before.dtype == torch.float32 else 0.1
    if not (errors / before.float().norm(dim=-1).clamp(min=1e-12)).median() <= tolerance:
        raise DraftcacheError(
            f"Merging {adapter.name} into its base changes what it computes. That happens with a "
            "quantised base, and with an adapter on a head that is tied to the embedding.",
            "Make the model that you will serve, and give that with --model.",
        )
    return whole
