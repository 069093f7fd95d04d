"""The command that starts each server with a verifier and its drafter."""

import json

from ...verifier.info import VerifierInfo

VLLM, SGLANG = "vLLM", "SGLang"
NEEDS_V2_RUNNER = (
    "vLLM serves this drafter only with its V2 model runner, the only one from 0.35 on."
)


def vllm_command(verifier: VerifierInfo, folder: str, method: str, tokens: int) -> list[str]:
    speculation = json.dumps({"method": method, "model": folder, "num_speculative_tokens": tokens})
    return ["vllm", "serve", verifier.model, *_pin(verifier), "--speculative-config", speculation]


def sglang_command(verifier: VerifierInfo, folder: str, *flags: str) -> list[str]:
    return [
        *("python", "-m", "sglang.launch_server", f"--model-path={verifier.model}"),
        *_pin(verifier),
        f"--speculative-draft-model-path={folder}",
        *flags,
    ]


def _pin(verifier: VerifierInfo) -> list[str]:
    return [f"--revision={verifier.revision}"] if verifier.revision else []
