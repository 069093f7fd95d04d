"""The command that starts each server with a verifier and its drafter."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ...verifier.files import decoder_config
from ...verifier.info import VerifierInfo

_CONTEXT_KEYS = (
    *("max_sequence_length", "seq_length", "max_seq_len", "model_max_length"),
    "max_position_embeddings",
)
NEEDS_V2_RUNNER = (
    "vLLM serves this drafter only with its V2 model runner, the only one from 0.35 on."
)


def vllm_command(verifier: VerifierInfo, folder: str, method: str, tokens: int) -> list[str]:
    speculation = json.dumps({"method": method, "model": folder, "num_speculative_tokens": tokens})
    return ["vllm", "serve", verifier.model, *_pin(verifier), "--speculative-config", speculation]


def sglang_command(
    verifier: VerifierInfo, folder: str, flags: Sequence[str], *, outgrown: bool
) -> list[str]:
    return [
        *(("env", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1") if outgrown else ()),
        *("python", "-m", "sglang.launch_server", f"--model-path={verifier.model}"),
        *_pin(verifier),
        f"--speculative-draft-model-path={folder}",
        *flags,
    ]


def is_outgrown(drafter_config: Mapping[str, Any], verifier_config: Mapping[str, Any]) -> bool:
    """Whether SGLang reckons the drafter's context the shorter, which it refuses by default."""
    ours = drafter_config["max_position_embeddings"]
    return _context(decoder_config(verifier_config), ours) > _context(drafter_config, ours)


def needs_own_code(verifier_config: Mapping[str, Any]) -> bool:
    """Many a model still ships code that transformers has since taken in."""
    if not verifier_config.get("auto_map"):
        return False
    from transformers import CONFIG_MAPPING

    return str(verifier_config.get("model_type")) not in CONFIG_MAPPING


def _context(config: Mapping[str, Any], if_absent: int) -> float:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    is_counted = "original_max_position_embeddings" in rope or rope.get("rope_type") == "llama3"
    factor = 1 if is_counted else rope.get("factor") or 1
    return float(factor * next(filter(None, map(config.get, _CONTEXT_KEYS)), if_absent))


def _pin(verifier: VerifierInfo) -> list[str]:
    return [f"--revision={verifier.revision}"] if verifier.revision else []
