"""What vLLM and SGLang can't do, as far as that is known without starting them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.errors import UsageError
from ...verifier.info import VerifierInfo
from ...verifier.servers import SGLANG, VLLM, algorithms, counts_like_deepseek

_HIDE_THEIR_TAPS = ("mimo_v2", "mimo_v2_flash", "inkling_mm_model")  # They pass them by keyword.
_NO_LAST_STREAM = "shows no stream after the last block"
_FINAL_OUT_OF_VLLMS_REACH = {
    "deepseek_v32": _NO_LAST_STREAM,
    "glm_moe_dsa": _NO_LAST_STREAM,
    "deepseek_v4": "shows the mean of the residual streams, which is not what the head reads,",
}


def check_vllm(verifier: VerifierInfo, layers: Sequence[int], arguments: Mapping[str, Any]) -> None:
    kind = verifier.model_type
    _check_server(VLLM, verifier, bool(algorithms(VLLM, kind)))
    if kind in _FINAL_OUT_OF_VLLMS_REACH:
        raise UsageError(
            f"vLLM {_FINAL_OUT_OF_VLLMS_REACH[kind]} in a {kind} verifier.",
            f"Use --engine {'sglang' if sglang_convention(kind) else 'torch'}.",
        )
    _refuse_above_one(VLLM, arguments, ["pipeline_parallel_size"], "tensor_parallel_size")


def check_sglang(
    verifier: VerifierInfo, layers: Sequence[int], arguments: Mapping[str, Any]
) -> None:
    _check_server(SGLANG, verifier, bool(sglang_convention(verifier.model_type)))
    if layers[0] == 0:
        raise UsageError(
            "SGLang can't give tap 0.", "Leave it out of --layers, or use --engine torch."
        )
    _refuse_above_one(SGLANG, arguments, ["pp_size", "dp_size", "nnodes"], "tp_size")


def sglang_convention(model_type: str) -> str | None:
    """The algorithm under whose numbering it gives the right taps, where a hook can see them."""
    if model_type in _HIDE_THEIR_TAPS:
        return None
    wanted = ("DFLASH",) if counts_like_deepseek(model_type) else ("EAGLE3", "DFLASH")
    return next((each for each in wanted if each in algorithms(SGLANG, model_type)), None)


def _check_server(server: str, verifier: VerifierInfo, can_tap: bool) -> None:
    if verifier.adapted:
        raise UsageError(
            f"{verifier.model} is a LoRA adapter, which {server} would not apply here.",
            "Use --engine torch, or merge it into its base and give that with --model.",
        )
    if not can_tap:
        raise UsageError(
            f"{server} can't tap a {verifier.model_type} verifier.", "Use --engine torch."
        )


def _refuse_above_one(
    server: str, arguments: Mapping[str, Any], names: Sequence[str], instead: str
) -> None:
    for name in names:
        if arguments.get(name, 1) != 1:
            raise UsageError(
                f"States can't be taken from {server} with {name} above 1.",
                f"Use --engine-arg {instead} for one copy, and --ray or --part for more copies.",
            )
