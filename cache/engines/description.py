"""The facts about a verifier that need none of its weights."""

from pathlib import Path
from typing import Any

import torch

from ...core.devices import name_of
from ...core.errors import DraftcacheError
from ...core.manifest import fingerprint
from ...prep.checkpoint import fingerprint_folder, weight_files
from ...prep.model_loading import explained, load_skeleton
from ..verifier import VerifierInfo
from .anatomy import anatomy_of, measure_logit_transform
from .checkpoint import find_file

_CONFIG_FILES = ("config.json", "generation_config.json")


def describe(
    model: str, revision: str | None, trust_remote_code: bool
) -> tuple[VerifierInfo, dict[str, bytes]]:
    if Path(model).is_absolute() and not Path(model).is_dir():
        raise DraftcacheError(
            f"The model folder {model} does not exist.", "If it has moved, give it with --model."
        )
    skeleton = load_skeleton(model, revision, trust_remote_code)
    with explained(model):
        paths = {name: find_file(model, revision, name) for name in _CONFIG_FILES}
        weights = _fingerprint(model, paths["config.json"])
    config = skeleton.config
    text = config.get_text_config(decoder=True)
    logit_scale, soft_cap = measure_logit_transform(skeleton)
    info = VerifierInfo(
        model=model,
        revision=revision,
        weights=weights,
        model_type=config.model_type,
        dtype=_activation_dtype(config),
        num_layers=len(anatomy_of(skeleton).blocks),
        hidden_size=text.hidden_size,
        vocab_size=text.vocab_size,
        logit_scale=logit_scale,
        soft_cap=soft_cap,
        rope_limit=_rope_limit(text),
    )
    return info, {name: path.read_bytes() for name, path in paths.items() if path}


def _fingerprint(model: str, config: Path | None) -> str:
    folder = Path(model)
    if not folder.is_dir():
        # The hub's cache keeps each snapshot in a folder named after its commit.
        return fingerprint(config and config.parent.name)
    if not weight_files(folder):
        raise DraftcacheError(
            f"{model} holds no weights.", "Give --model a folder with the whole model, or a hub id."
        )
    return fingerprint_folder(folder)


def _activation_dtype(config: Any) -> str:
    dtype = config.dtype or config.get_text_config(decoder=True).dtype
    quantised = getattr(config, "quantization_config", None) is not None
    if dtype in (torch.bfloat16, torch.float16, torch.float32):
        return name_of(dtype)
    return "bfloat16" if quantised else "float32"


def _rope_limit(config: Any) -> int | None:
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in parameters.values() if isinstance(each, dict)]
    limits = []
    for rope in by_layer_type or [parameters]:
        if rope.get("rope_type") == "longrope":
            limits.append(rope["original_max_position_embeddings"])
        elif "dynamic" in rope.get("rope_type", ""):
            limits.append(config.max_position_embeddings)
    return min(limits, default=None)
