"""The process that holds vLLM. It is run as a script, and speaks lines of JSON over a socket."""

import fcntl
import json
import shutil
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

_SECONDS_BETWEEN_LOOKS = 0.002


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.setblocking(True)
    requests, replies = channel.makefile("r"), channel.makefile("w")
    setup = json.loads(requests.readline())
    try:
        llm = _start(setup)
        _send(replies, {"longest": llm.llm_engine.model_config.max_model_len - 1})
        for line in requests:
            _send(replies, {"outputs": _run(llm, json.loads(line), setup["patience"])})
    except Exception as error:
        _send(replies, {"error": f"{type(error).__name__}: {error}"})
    finally:
        with suppress(OSError):
            requests.read()  # The parent may be reading files until it hangs up, or is killed.
        shutil.rmtree(setup["folder"], ignore_errors=True)


def _send(replies: TextIO, message: dict[str, Any]) -> None:
    print(json.dumps(message), file=replies, flush=True)


def _start(setup: dict[str, Any]) -> Any:
    from vllm import LLM
    from vllm.config import KVTransferConfig
    from vllm.platforms import current_platform

    if current_platform.device_type != setup["device"]:
        raise ValueError(f"it is built for {current_platform.device_type}, not {setup['device']}")
    connector = {"kv_connector": "ExampleHiddenStatesConnector"}
    if setup["device"] == "cpu":
        connector = {
            "kv_connector": "CpuHiddenStatesConnector",
            "kv_connector_module_path": "draftcache.cache.engines.vllm.cpu_connector",
        }
    taps = {"eagle_aux_hidden_state_layer_ids": setup["streams"]}
    return LLM(
        speculative_config={
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": {"hf_config": taps},
        },
        kv_transfer_config=KVTransferConfig(
            kv_role="kv_producer",
            kv_connector_extra_config={"shared_storage_path": setup["folder"]},
            **connector,
        ),
        **setup["arguments"],
    )


def _run(llm: Any, request: dict[str, Any], patience: float) -> list[dict[str, Any]]:
    from vllm import SamplingParams

    if request["forget"]:
        _step_until(llm, llm.reset_prefix_cache, patience)
    logprobs = -1 if request["logprobs"] else None
    outputs = llm.generate(
        [{"prompt_token_ids": tokens} for tokens in request["prompts"]],
        SamplingParams(max_tokens=1, temperature=0, logprobs=logprobs, detokenize=False),
        use_tqdm=False,
    )
    paths = [(output.kv_transfer_params or {}).get("hidden_states_path") for output in outputs]
    _step_until(llm, lambda: all(_is_settled(path) for path in paths if path), patience)
    return [
        {"path": path if path and _is_settled(path) else None, "logprobs": _logprobs(output)}
        for path, output in zip(paths, outputs, strict=True)
    ]


def _step_until(llm: Any, done: Callable[[], bool], patience: float) -> None:
    """The connector saves a request, and frees its blocks, in steps after the one that ends it."""
    deadline = time.monotonic() + patience
    while not done() and time.monotonic() < deadline:
        llm.llm_engine.step()
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _is_settled(path: str) -> bool:
    """Whether the writer has let go of its lock, with the file written or not."""
    try:
        with Path(f"{path}.lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except FileNotFoundError:
        return Path(path).exists()
    return True


def _logprobs(output: Any) -> list[float] | None:
    steps = output.outputs[0].logprobs
    return [entry.logprob for _, entry in sorted(steps[0].items())] if steps else None


if __name__ == "__main__":
    main()
